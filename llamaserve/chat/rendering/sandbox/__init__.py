"""Runs a stranger's Jinja within bounds. Jinja's own sandbox keeps it from Python; this one limits what it costs."""
