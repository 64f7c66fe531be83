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


class EmbeddingFields(Body):
    model: str = ""
    dimensions: int | None = Field(None, ge=1)
    # The names are ours and Voyage's, then Cohere's and NVIDIA's.
    input_type: Literal["query", "document", "search_query", "search_document", "passage"] | None = Field(
        None, description="Chooses the model's prefix for a query or for a document."
    )
    truncate: Truncate = None

    def embed_request(self, inputs: Sequence[str | Sequence[int]]) -> EmbedRequest:
        input_type: InputType = "query" if self.input_type in ("query", "search_query") else "document"
        return EmbedRequest(
            model=self.model or None,
            inputs=inputs,
            dimensions=self.dimensions,
            input_type=input_type if self.input_type else None,
            truncate=self.truncate,
            notices=self.notices(),
        )


class EmbeddingsBody(EmbeddingFields):
    input: str | Items[TokenId] | Items[str | Items[TokenId]]
    encoding_format: Literal["float", "base64"] = "float"

    def to_request(self) -> EmbedRequest:
        if self.input == []:
            raise InvalidRequest("`input` is empty. Give a text or a list of texts.", "input")
        if isinstance(self.input, str):
            return self.embed_request([self.input])
        tokens = [item for item in self.input if isinstance(item, int)]  # a flat list of token ids is one input
        return self.embed_request([tokens] if tokens else [item for item in self.input if not isinstance(item, int)])
