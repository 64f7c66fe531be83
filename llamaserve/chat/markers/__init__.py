"""Learns a model's markers, such as `<|im_end|>`, from its template, and keeps those that a user types as text."""
