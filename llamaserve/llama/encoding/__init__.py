"""Embeddings and rerank scores."""
