"""What all of Ollama's requests to a model share: `options` and `keep_alive`."""

import math
import re

from pydantic import Field, PrivateAttr, field_validator

from llamaserve.api.fields.body import Body, ignored
from llamaserve.api.fields.generation import SamplerFields
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Notice
from llamaserve.core.requests import LoadHints
from llamaserve.core.units import parse_duration

_NO_TIME = re.compile(r"[\d.]+[nuµ]s")
_FOR_EVER = 1e9  # seconds


class Options(SamplerFields):
    max_tokens: int = Field(-1, ge=-2, description="Also `num_predict`. -1 and -2 set no limit.")
    num_ctx: int | None = Field(None, description="The least context that is wanted. A model on `auto` reloads for it.")

    def notices(self) -> tuple[Notice, ...]:
        return ()  # the body that holds these finds them

    def why_not(self, name: str) -> str:
        return super().why_not(name).replace("there is no such field", "this server has no such option for a request")


class ModelBody(Body):
    _unload_refusal: LlamaserveError | None = PrivateAttr(None)

    model: str = ""
    options: Options = Field(default_factory=Options)
    keep_alive: float | str | None = Field(
        None, description="How long the model stays loaded when unused, such as `10m`. 0 unloads it, and -1 keeps it."
    )

    @field_validator("keep_alive")
    @classmethod
    def _in_seconds(cls, given: float | str) -> float | None:
        if isinstance(given, str) and not (given := given.strip()):
            return None
        if isinstance(given, str):
            sign, time = (-1, given[1:]) if given[0] == "-" else (1, given)
            given = 0 if _NO_TIME.fullmatch(time) else sign * parse_duration(time[:100])
        return given if 0 <= given < _FOR_EVER else math.inf

    def forbid_unloading(self, refusal: LlamaserveError) -> None:
        self._unload_refusal = refusal

    def hints(self) -> LoadHints:
        assert not isinstance(self.keep_alive, str)
        keep_alive = None if self._unload_refusal else self.keep_alive
        return LoadHints(keep_alive, max(self.options.num_ctx or 0, 0) or None)

    def unloads(self) -> bool:
        """Whether a request with no input asks to unload the model. Raises if its client may not."""
        if self.keep_alive == 0 and self._unload_refusal:
            raise self._unload_refusal
        return self.keep_alive == 0

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices()
        if self.keep_alive is not None and self._unload_refusal:
            notices += (ignored("keep_alive", "this page's Origin may not manage models without --allow-origin"),)
        return notices

    def why_not(self, name: str) -> str:
        return (
            "it belongs in `options`" if name in {*Options.model_fields, *Options.synonyms} else super().why_not(name)
        )
