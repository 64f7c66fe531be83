"""Reads a GGUF and loads it onto devices, for real or as a dry load."""
