"""Chooses an engine for this machine, gets it, tests it and switches to it."""
