"""JSON Schema: what it says, how much of that a grammar can enforce, and whether a value fits."""
