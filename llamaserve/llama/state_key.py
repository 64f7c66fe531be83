from dataclasses import replace
from pathlib import Path

import llama_cpp

from llamaserve.core.model.plan import LoadOptions


def state_key(options: LoadOptions) -> str:
    """Names all that a saved state depends on, so that one is never restored where it would mean something else.

    The options hold the KV type and rope, the context (which picks LongRoPE's factors) and the devices
    (which decide flash attention, and with it the layout of V).
    """
    file = options.path.stat()
    identity = (options.path.resolve(), file.st_size, file.st_mtime_ns, file.st_ino)
    return repr((identity, llama_cpp.__version__, llama_cpp.llama_print_system_info(), replace(options, path=Path())))
