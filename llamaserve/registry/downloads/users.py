"""The former home of `ModelInUse`."""

from llamaserve.registry.downloads.removal import ModelInUse

__all__ = ["ModelInUse"]
