"""Reads the YAML catalog, and adds the models from folders, the command line and `pull`."""
