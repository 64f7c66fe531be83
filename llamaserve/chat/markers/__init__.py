"""Learns a model's markers from its template, and keeps those in a user's text from counting."""
