from pathlib import Path

import llama_cpp

from llamaserve.core.model.plan import LoadOptions


def state_key(options: LoadOptions, *, first_part_only: bool = False) -> str:
    """Names all that a saved state depends on, so that one is never restored where it would mean something else.

    The options hold the KV type and rope, the context (which picks LongRoPE's factors) and the devices
    (which decide flash attention, and with it the layout of V). Stored files are named after this text.
    """
    files = options.files
    parts = [(path.resolve(), *(version or ())) for path, version in zip(files.weights, files.versions, strict=True)]
    facts = *parts[: 1 if first_part_only else None], llama_cpp.__version__, llama_cpp.llama_print_system_info()
    return f"({', '.join(map(repr, facts))}, {options.cache_key(Path())})"
