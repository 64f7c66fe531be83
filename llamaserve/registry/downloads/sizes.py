"""The former home of `download_size`."""

from llamaserve.registry.downloads.hub import download_size as weights_size

__all__ = ["weights_size"]
