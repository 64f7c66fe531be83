"""Decides how to load a model: what fits where, and which rope settings apply."""
