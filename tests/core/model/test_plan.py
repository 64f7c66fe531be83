from dataclasses import dataclass
from pathlib import Path

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.model.spec import ModelSpec

FILES = ModelFiles.of(Path("m.gguf"))


@dataclass(frozen=True, kw_only=True)
class LaterOptions(LoadOptions):
    image_tokens: int | None = None  # a key that is marked AFFECTS_LOAD
    max_tokens: int | None = None  # one that is not


def test_a_marked_key_reaches_the_field_of_its_name_and_the_cache_key():
    def options(**keys):
        chosen = {"files": FILES, "context": 512, "kv_cache": "f16", "gpu_layers": 0}
        return LaterOptions.from_spec(ModelSpec(name="m", **keys), **chosen)

    made = options(image_tokens=64, max_tokens=9, context=4096)
    assert (made.image_tokens, made.max_tokens, made.context) == (64, None, 512)
    assert made.cache_key() != options().cache_key()
