"""Reads the text of the documents that users attach."""
