"""Published models for tests and benchmarks, fetched and converted as for a user, once a machine."""

from pathlib import Path

import platformdirs

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore

# Not the user's own cache, whose models their server would offer.
CACHE = platformdirs.user_cache_path("llamaserve-dev")


def real_files(reference: str) -> ModelFiles:
    """Those of "owner/repo[:QUANT]"."""
    return ModelStore(CACHE).fetch(ModelSpec(name="real", hf=reference), lambda _stage, _done: None)


def real_model(reference: str) -> Path:
    return real_files(reference).path
