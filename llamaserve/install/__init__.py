"""Chooses an engine for this machine, gets it, proves it and switches to it."""
