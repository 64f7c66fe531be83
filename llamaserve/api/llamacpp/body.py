"""What /completion and /infill share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from llamaserve.api.fields.body import Items
from llamaserve.api.fields.generation import GenerationBody
from llamaserve.core.requests import Generation


class NativeBody(GenerationBody):
    synonyms: ClassVar[Mapping[str, str]] = {**GenerationBody.synonyms, "logprobs": "n_probs"}

    max_tokens: int = Field(-1, ge=-2, description="Also `n_predict`. -1 and -2 set no limit.")
    n_probs: int = Field(0, ge=0, le=20)
    return_tokens: bool = Field(False, description="Give the reply's token ids, with its last chunk.")
    response_fields: Items[str] = Field([], description="The only fields to give. `a/b` is `b` inside `a`.")

    def generation(self) -> Generation:
        return replace(super().generation(), top_logprobs=self.n_probs or None)
