"""A local chat server on llama.cpp. `create_app` and `Settings` are the public API; all else is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamaserve.app import create_app
    from llamaserve.settings import Settings

__all__ = ["Settings", "create_app"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that a worker process does not carry the web stack.
    homes = {"create_app": "llamaserve.app", "Settings": "llamaserve.settings"}
    if name not in homes:
        raise AttributeError(f"module 'llamaserve' has no attribute {name!r}")
    return getattr(import_module(homes[name]), name)
