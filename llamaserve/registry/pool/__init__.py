"""Loads models into worker processes, and unloads them."""
