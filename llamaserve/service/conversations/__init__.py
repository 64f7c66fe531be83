"""What the service does for a conversation that goes on over many requests, or that outgrows its context."""
