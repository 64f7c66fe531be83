"""What all of Ollama's requests to a model share: `options` and `keep_alive`."""

import re

from pydantic import Field

from llamaserve.api.fields.body import Body, ignored
from llamaserve.api.fields.generation import SamplerFields
from llamaserve.core.events import Notice
from llamaserve.service.service import Service

_NO_TIME = re.compile(r"0+(\.0+)?(ns|us|ms|s|m|h)?")


class Options(SamplerFields):
    max_tokens: int = Field(-1, ge=-2, description="Also `num_predict`. -1 and -2 set no limit.")
    num_ctx: int | None = Field(None, description="Not applied: the catalog sets the context.")

    def notices(self) -> tuple[Notice, ...]:
        return ()  # the body that holds these finds them

    def why_not(self, name: str) -> str:
        return super().why_not(name).replace("there is no such field", "this server has no such option for a request")


class ModelBody(Body):
    model: str = ""
    options: Options = Field(default_factory=Options)
    keep_alive: float | str | None = Field(None, description="0, with no prompt, unloads the model.")

    def unloads(self) -> bool:
        return self.keep_alive == 0 or bool(_NO_TIME.fullmatch(str(self.keep_alive)))

    def why_not(self, name: str) -> str:
        return (
            "it belongs in `options`" if name in {*Options.model_fields, *Options.synonyms} else super().why_not(name)
        )

    async def all_notices(self, service: Service) -> tuple[Notice, ...]:
        notices = self.notices()
        if self.keep_alive is not None:
            notices += (ignored("keep_alive", "the catalog's `idle_unload` says how long a model stays loaded"),)
        if (
            self.options.num_ctx
            and (context := (await service.model(self.model or None)).context) != self.options.num_ctx
        ):
            actual = f"the model's context is {context} tokens. " if context else ""
            notices += (ignored("options.num_ctx", f"{actual}`context` in the catalog sets it"),)
        return notices
