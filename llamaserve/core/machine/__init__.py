"""What this machine has: cores, RAM, GPUs and an installed engine. Nothing here loads the engine."""
