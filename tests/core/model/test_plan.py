from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions


@dataclass(frozen=True, kw_only=True)
class LaterOptions(LoadOptions):
    image_tokens: int = 0
    scales: list = field(default_factory=list)


def test_a_new_field_changes_the_cache_key_only_where_it_is_set():
    def key(kind, **keys):
        return kind(files=ModelFiles.of(Path("m.gguf")), context=512, **keys).cache_key(Path())

    assert key(LaterOptions) == key(LoadOptions)
    assert len({key(LaterOptions), key(LaterOptions, image_tokens=1), key(LaterOptions, scales=[1])}) == 3
