import logging
from pathlib import Path

log = logging.getLogger(__name__)

_warned: set[Path] = set()


def warn_unwritable(cache_dir: Path, reason: str) -> None:
    """Once for a folder, whichever cache meets it first."""
    if cache_dir not in _warned:
        _warned.add(cache_dir)
        log.warning(
            "The cache folder %s can't be written (%s), so models are served without its caches, which is slower. "
            "Make room there, check its permissions, or set LLAMASERVE_CACHE_DIR to another folder.",
            cache_dir,
            reason,
        )
