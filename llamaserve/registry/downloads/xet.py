"""Downloads a file through Xet, the Hub's transfer for those that are too large for HTTP.

The Hub's client would use a file of its own, which it can't resume and a kill leaves behind. It would then move the
result to a store that all repos share, and leave only a link for `rm` to delete.
"""

from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants
from huggingface_hub.utils import XetFileData, build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._runtime import is_xet_available
from huggingface_hub.utils._shared_blobs import sweep_shared_blob

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.units import format_size


def needs_xet(size: int) -> bool:
    return size > constants.MAX_HTTP_DOWNLOAD_SIZE


def append_from_xet(name: str, source: XetFileData | None, size: int, out: BinaryIO) -> None:
    """Writes the rest of a file of `size` bytes, from where `out` stands."""
    if not source or not is_xet_available():
        raise ModelUnavailable(
            f"{name} has {format_size(size)}, and the Hub sends so large a file only through Xet. That needs the "
            "package hf_xet, a Hub that offers it, and HF_HUB_DISABLE_XET unset. Or choose a quant that is in parts."
        )
    if out.tell() == size:
        return
    import hf_xet  # type: ignore[import-untyped]  # some platforms have none

    group = hf_xet.XetSession().new_download_stream_group(
        token_refresh_url=source.refresh_route, token_refresh_headers=build_hf_headers()
    )
    for chunk in group.download_stream(hf_xet.XetFileInfo(source.file_hash, size), start=out.tell() or None):
        out.write(chunk)


def sweep_shared_blobs(blobs: list[Path]) -> int:
    """Deletes those of the shared store's files that no repo links to any more, and returns the bytes freed."""
    return sum(sweep_shared_blob(blob, cache_dir=blob.parents[2]) for blob in blobs)
