"""Our own CPU kernels: their C source, the hook that puts them in a context, and their check against the engine's."""
