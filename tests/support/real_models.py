"""Published models, fetched and converted as for a user, and kept between test runs."""

from pathlib import Path

from llamaserve.core.spec import ModelSpec
from llamaserve.registry.store import Store

CACHE = Path(__file__).parents[2] / "build" / "test-models"


def real_model(reference: str) -> Path:
    """The GGUF of "owner/repo[:QUANT]"."""
    return Store(CACHE).fetch(ModelSpec(name="real", hf=reference), lambda _stage, _done: None)
