"""Conversation to prompt, and output text to events. Needs no model."""
