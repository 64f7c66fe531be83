"""Decides how to load a model. `planner` gathers the facts, and `fitter` makes the choices."""
