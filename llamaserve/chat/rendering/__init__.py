"""Runs a chat template on a conversation, whatever the template's quirks."""
