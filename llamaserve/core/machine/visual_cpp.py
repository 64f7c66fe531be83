"""Looks for Microsoft's C++ runtime. Every prebuilt engine for Windows needs it, and Python brings only a part of it.

Set-up imports this before any library is installed, so it uses the standard library alone.
"""

import ctypes
import sys

_LIBRARIES = "msvcp140.dll", "vcomp140.dll"


def why_no_runtime() -> str | None:
    """Returns what to install if the runtime is missing, or None if it is there or this is not Windows."""
    missing = [name for name in _LIBRARIES if sys.platform == "win32" and not _loads(name)]
    if not missing:
        return None
    return (
        f"Windows lacks the Microsoft Visual C++ Redistributable ({' and '.join(missing)}), which the engine needs. "
        "Install it from https://aka.ms/vs/17/release/vc_redist.x64.exe, and run this again."
    )


def _loads(name: str) -> bool:
    try:
        ctypes.CDLL(name, winmode=0)  # it searches where the engine's bindings do
    except OSError:
        return False
    return True
