"""The parts of the planner: what fits where, and which rope settings apply."""
