"""What is known about a model: its catalog entry, its file's facts, its costs and its plan."""
