"""What all of Ollama's requests to a model share: `options` and `keep_alive`."""

import math
import re

from pydantic import Field, PrivateAttr, field_validator

from llamaserve.api.fields.body import ModelField, ignored
from llamaserve.api.fields.generation import SamplerFields
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Notice
from llamaserve.core.requests import LoadHints
from llamaserve.core.units import parse_duration

_UNDER_A_MILLISECOND = re.compile(r"[\d.]+[nuµ]s")  # Go's units, which count as 0
_FOREVER_SECONDS = 1e9


class Options(SamplerFields):
    max_tokens: int = Field(-1, ge=-2, description="Also `num_predict`. -1 and -2 leave it to the catalog.")
    num_ctx: int | None = Field(None, description="The least context that is wanted. A model on `auto` reloads for it.")

    def why_ignored(self, name: str) -> str:
        why = super().why_ignored(name)
        return why.replace("there is no such field", "this server has no such option for a request")


class ModelBody(ModelField):
    _unload_refusal: LlamaserveError | None = PrivateAttr(None)

    options: Options = Field(default_factory=Options)
    keep_alive: float | str | None = Field(
        None, description="How long the model stays loaded when unused, such as `10m`. 0 unloads it, and -1 keeps it."
    )

    @field_validator("keep_alive")
    @classmethod
    def _to_seconds(cls, given: float | str) -> float | None:
        """Converts a duration to seconds. A negative or a huge one means for ever, and an empty one is absent."""
        if isinstance(given, str):
            text = given.strip()
            if not text:
                return None
            unsigned = text.removeprefix("-")
            seconds = 0 if _UNDER_A_MILLISECOND.fullmatch(unsigned) else parse_duration(unsigned[:100])
            given = -seconds if text.startswith("-") else seconds
        return given if 0 <= given < _FOREVER_SECONDS else math.inf

    def forbid_unloading(self, refusal: LlamaserveError) -> None:
        self._unload_refusal = refusal

    def hints(self) -> LoadHints:
        assert not isinstance(self.keep_alive, str)
        keep_alive = None if self._unload_refusal else self.keep_alive
        num_ctx = self.options.num_ctx
        return LoadHints(keep_alive, num_ctx if num_ctx and num_ctx > 0 else None, context_field="options.num_ctx")

    def unloads(self) -> bool:
        """Returns whether a request with no input asks to unload the model. Raises if its client may not."""
        if self.keep_alive == 0 and self._unload_refusal:
            raise self._unload_refusal
        return self.keep_alive == 0

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices()
        if self.keep_alive is not None and self._unload_refusal:
            notices += (ignored("keep_alive", "this page's Origin may not manage models without --allow-origin"),)
        return notices

    def why_ignored(self, name: str) -> str:
        is_option = name in Options.model_fields or name in Options.synonyms
        return "it belongs in `options`" if is_option else super().why_ignored(name)
