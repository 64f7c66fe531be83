"""The chat in the terminal. Replies go to standard output and all else to standard error, so they can be piped."""
