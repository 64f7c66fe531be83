"""Fetches models from the Hugging Face Hub, keeps the list of them, and removes them."""
