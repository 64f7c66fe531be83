"""The prefix cache: slots, their checkpoints, and snapshots of conversations that have left the KV cache."""
