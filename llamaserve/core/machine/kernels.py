"""Where the library with our CPU kernels is, and how much memory it needs.

`install/kernels.py` builds the library, and `llama/kernels/` has its source and loads it.
"""

import functools
import hashlib
import sys
from pathlib import Path

from llamaserve.core.machine.cores import processor, usable_cores
from llamaserve.core.machine.engine import pinned_version, site_folder

SOURCES = Path(__file__).parents[2] / "llama" / "kernels"
# As in kernels.h, with room for the workspace's own fields.
_SHARED_BYTES = 16 * 2**20 + 1024
_THREAD_BYTES = 2 * 2**20


@functools.cache
def library_path() -> Path:
    """Returns where the library is, or would be. Another source, engine version or processor gives another name."""
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((sources, pinned_version(), processor())).encode()).hexdigest()[:16]
    suffix = ".dll" if sys.platform == "win32" else ".so"
    return site_folder() / "llamaserve-kernels" / f"kernels-{digest}{suffix}"


def find_library() -> Path | None:
    """Returns the library if it has been built. It gets its name only after it has agreed with the engine."""
    return library_path() if library_path().is_file() else None


def workspace_bytes() -> int:
    """Returns the most scratch memory that one context takes."""
    return _SHARED_BYTES + _THREAD_BYTES * usable_cores()
