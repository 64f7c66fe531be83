"""What the dialects share in a request's body."""
