"""Runs a coding agent against the server. `agents.py` has the table of agents."""
