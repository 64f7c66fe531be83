"""Continuous batching, the prefix cache, speculation and the rules that end a reply. Start at `scheduler.py`.

This package has no native code, clock or threads. It reaches the model only through the protocols in `backend.py`.
"""
