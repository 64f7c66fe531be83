"""The fields that the embedding routes of every dialect share."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import TokenId
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import EmbedRequest, InputType

Truncate = Annotated[
    bool | None,
    Field(description="`true` cuts a long input, and `false` refuses it. Unset reads it whole, in windows."),
]
# Ours and Voyage's, then Cohere's and NVIDIA's.
InputTypeName = Annotated[
    Literal["query", "document", "search_query", "search_document", "passage"] | None,
    Field(description="Chooses the model's prefix for a query or for a document."),
]


def input_type(name: InputTypeName) -> InputType | None:
    if name is None:
        return None
    return "query" if name in ("query", "search_query") else "document"


class EmbeddingsBody(Body):
    model: str = ""
    input: str | Items[TokenId] | Items[str | Items[TokenId]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: InputTypeName = None
    truncate: Truncate = None

    def to_request(self) -> EmbedRequest:
        return EmbedRequest(
            model=self.model or None,
            inputs=self.inputs(),
            dimensions=self.dimensions,
            input_type=input_type(self.input_type),
            truncate=self.truncate,
            notices=self.notices(),
        )

    def inputs(self) -> Sequence[str | Sequence[int]]:
        if self.input == []:
            raise InvalidRequest("`input` is empty. Give a text or a list of texts.", "input")
        if isinstance(self.input, str):
            return [self.input]
        tokens = [item for item in self.input if isinstance(item, int)]
        return [tokens] if tokens else [item for item in self.input if not isinstance(item, int)]
