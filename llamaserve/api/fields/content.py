"""The text and pictures of a message or a tool's result, in every dialect's form."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.core.pictures import STAND_IN, Picture
from llamaserve.core.requests import Message

Piece = str | Picture

UNSUPPORTED_MEDIA = "This server reads text and pictures: audio, video and files are not supported"
PICTURE_TYPES = "image_url", "input_image", "image"
TEXT_TYPES = "text", "input_text", "output_text", "refusal", "tool_reference"
_PICTURE_TAG = "[img]"  # Ollama's place for the next of a request's `images`
_NUMBERED_PICTURE_TAG = re.compile(r"(\[img-[0-9]+\])")


class PictureSource(Body):
    """OpenAI's `image_url`, and Anthropic's `source`."""

    synonyms = {"data": "url"}
    unsupported = {"detail": ("auto", "high", "original")}
    harmless = ("media_type", "file_id")

    url: str = Field("", description="The file in base64, or a data URL.")

    def why_ignored(self, name: str) -> str:
        return "`image_tokens` in the catalog sets it" if name == "detail" else super().why_ignored(name)


class Part(Body):
    synonyms = {"refusal": "text", "name": "text"}  # a tool_reference has a name

    type: str = "text"
    text: str = ""
    image_url: PictureSource | None = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        return {"type": data["type"], "image_url": picture_source(data)} if data.get("type") in PICTURE_TYPES else data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type in PICTURE_TYPES:
            if not (self.image_url and self.image_url.url):
                raise ValueError("This picture has no data. Send it in base64: this server stores no files")
        elif self.type not in TEXT_TYPES:
            raise ValueError(f"{UNSUPPORTED_MEDIA}. Remove this part of type {self.type!r:.40}")
        elif not self.model_fields_set & {"type", "text"} or self.image_url:
            raise ValueError("This part has no `text`. If it is a picture, give it the type `image_url`")
        return self

    def piece(self) -> Piece:
        return Picture(self.image_url.url) if self.image_url else self.text


class ResultPart(Body):
    """A part of a tool's result. An unsupported one is no error, since an agent can't take it out of its history."""

    # A tool_reference needs only its name: every tool is in the prompt already.
    synonyms = {"tool_name": "text"}

    text: str | None = None
    image_url: PictureSource | None = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        if data.get("type") in PICTURE_TYPES:
            return {"image_url": picture_source(data)}
        return data if data.get("text") or data.get("tool_name") else {"text": extract_text(data)}

    def piece(self) -> Piece:
        if self.image_url:
            return Picture(self.image_url.url)
        return STAND_IN if self.text is None else self.text


ToolResult = str | Items[ResultPart]


def picture_source(part: Json) -> Json:
    """Returns the JSON of a `PictureSource`, from whichever field of a picture's part holds it."""
    source = next(filter(None, map(part.get, ("image_url", "source", "image", "data"))), None)
    return source if isinstance(source, dict) else {"url": source, "detail": part.get("detail")}


def extract_text(part: Json) -> str | None:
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


def content_pieces(content: str | list[Part] | list[ResultPart]) -> list[Piece]:
    return [content] if isinstance(content, str) else [part.piece() for part in content]


def content_text(content: str | list[Part] | list[ResultPart]) -> str:
    """Returns only the text of some content. It is for reasoning, which holds no pictures."""
    return "\n".join(piece for piece in content_pieces(content) if isinstance(piece, str))


def set_content(message: Message, pieces: Iterable[Piece]) -> Message:
    """Returns a copy of the message that holds the pieces, with a line break between two texts.

    A picture gets no line break, since the projector puts its own tokens around it.
    """
    texts, pictures, follows_text = [], [], False
    for piece in pieces:
        if isinstance(piece, Picture):
            pictures.append(piece)
            texts.append(piece.mark)
        else:
            texts.append("\n" + piece if follows_text else piece)
        follows_text = isinstance(piece, str)
    return replace(message, content="".join(texts), pictures=tuple(pictures))


def place_pictures(pieces: Sequence[Piece], images: Sequence[str]) -> list[Piece]:
    """Returns the pieces with a picture in place of each `[img]`. Spare pictures go first, and spare tags stay text."""
    waiting = deque(map(Picture, images))
    placed: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, Picture):
            placed.append(piece)
            continue
        first, *others = piece.split(_PICTURE_TAG, len(waiting))
        placed.append(first)
        for text in others:
            placed += waiting.popleft(), text
    return [*waiting, *placed]


def place_pictures_in_raw_prompt(prompt: str, images: Sequence[str]) -> list[Piece]:
    """Returns a raw prompt's pieces. There a tag may also name its picture, from `[img-0]`."""
    by_tag = {f"[img-{number}]": image for number, image in enumerate(images)}
    parts = _NUMBERED_PICTURE_TAG.split(prompt) if images else [prompt]
    named = by_tag.keys() & parts
    if not named:
        return place_pictures([prompt], images)
    pieces = [Picture(by_tag[part]) if part in by_tag else part for part in parts]
    return place_pictures(pieces, [image for tag, image in by_tag.items() if tag not in named])
