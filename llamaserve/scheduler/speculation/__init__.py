"""Speculative decoding: drafts from n-gram lookup, a draft model or an MTP head."""
