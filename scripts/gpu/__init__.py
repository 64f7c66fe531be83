"""`make test-gpu`: builds the engine for this machine's GPU, and tests and times offloading on it."""
