"""Which models exist, where their files are, what fits, and which are loaded."""
