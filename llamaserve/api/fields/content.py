"""The text and pictures of a message or a tool's result, in every dialect's spelling."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.core.pictures import STAND_IN, Picture
from llamaserve.core.requests import Message

Piece = str | Picture

NOT_READ = "This server reads text and pictures: audio, video and files are not supported"
PICTURE_TYPES = "image_url", "input_image", "image"
TEXT_TYPES = "text", "input_text", "output_text", "refusal", "tool_reference"


class PictureSource(Body):
    """OpenAI's `image_url`, and Anthropic's `source`."""

    synonyms: ClassVar[Mapping[str, str]] = {"data": "url"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"detail": ("auto", "high", "original")}
    harmless: ClassVar[Collection[str]] = ("media_type", "file_id")

    url: str = Field("", description="The file in base64, or a data URL.")

    def why_not(self, name: str) -> str:
        return "`image_tokens` in the catalog sets it" if name == "detail" else super().why_not(name)


class Part(Body):
    synonyms: ClassVar[Mapping[str, str]] = {"refusal": "text", "name": "text"}  # a tool_reference has a name

    type: str = "text"
    text: str = ""
    image_url: PictureSource | None = None

    @classmethod
    def spelled_out(cls, data: Json) -> Json:
        return {"type": data["type"], "image_url": picture_source(data)} if data.get("type") in PICTURE_TYPES else data

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.type in PICTURE_TYPES:
            if not (self.image_url and self.image_url.url):
                raise ValueError("This picture has no data. Send it in base64: this server stores no files")
        elif self.type not in TEXT_TYPES:
            raise ValueError(f"{NOT_READ}. Remove this part of type {self.type!r:.40}")
        elif not self.model_fields_set & {"type", "text"} or self.image_url:
            raise ValueError("This part has no `text`. If it is a picture, give it the type `image_url`")
        return self

    def piece(self) -> Piece:
        return Picture(self.image_url.url) if self.image_url else self.text


class ResultPart(Body):
    """An agent can't take a tool's result out of its history, so here what can't be read is no error."""

    # A tool_reference needs only its name: every tool is in the prompt already.
    synonyms: ClassVar[Mapping[str, str]] = {"tool_name": "text"}

    text: str | None = None
    image_url: PictureSource | None = None

    @classmethod
    def spelled_out(cls, data: Json) -> Json:
        if data.get("type") in PICTURE_TYPES:
            return {"image_url": picture_source(data)}
        return data if data.get("text") or data.get("tool_name") else {"text": text_inside(data)}

    def piece(self) -> Piece:
        if self.image_url:
            return Picture(self.image_url.url)
        return STAND_IN if self.text is None else self.text


ToolResult = str | Items[ResultPart]


def picture_source(part: Json) -> Json:
    source = next(filter(None, map(part.get, ("image_url", "source", "image", "data"))), None)
    return source if isinstance(source, dict) else {"url": source, "detail": part.get("detail")}


def text_inside(part: Json) -> str | None:
    """Returns the text of a part that holds only text, such as a plain document, and None for any other part."""
    match part:
        case {"text": str(text)} | {"source": {"type": "text", "data": str(text)}} | {"resource": {"text": str(text)}}:
            return text
        case {"source": {"content": str(text)}}:
            return text
        case {"source": {"content": list(blocks)}} | {"type": "search_result", "content": list(blocks)}:
            labels = [label for label in (part.get("title"), part.get("source")) if isinstance(label, str)]
            texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
            return "\n".join([*labels, *(text if isinstance(text, str) else STAND_IN for text in texts)])
    return None


def pieces_of(content: str | list[Part] | list[ResultPart]) -> list[Piece]:
    return [content] if isinstance(content, str) else [part.piece() for part in content]


def text_of(content: str | list[Part] | list[ResultPart]) -> str:
    """For reasoning, which holds no pictures."""
    return "\n".join(piece for piece in pieces_of(content) if isinstance(piece, str))


def with_content(message: Message, pieces: Iterable[Piece]) -> Message:
    """A line break parts two texts. A picture gets none, since the projector writes its own frame."""
    texts, pictures, follows_text = [], [], False
    for piece in pieces:
        if isinstance(piece, Picture):
            pictures.append(piece)
        texts.append(piece.mark if isinstance(piece, Picture) else "\n" * follows_text + piece)
        follows_text = isinstance(piece, str)
    return replace(message, content="".join(texts), pictures=tuple(pictures))
