"""What the dialects share in a reply."""
