"""The catalog's models as the server sees them: their files, their state, and pulling and deleting them."""
