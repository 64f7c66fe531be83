"""The text, pictures and files of a message or a tool's result, in every dialect's form.

Any other part is refused, unless a tool returned it. An agent can't take that out of its history, so a 400 would end
the whole conversation. It becomes a stand-in text.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.files import FileSource, file_fields, has_data
from llamaserve.core.attachments import Attachment
from llamaserve.core.events import Notice
from llamaserve.core.pictures import STAND_IN, Picture
from llamaserve.core.requests import ChatRequest, Message

Piece = str | Picture | Attachment
P = TypeVar("P", bound=Piece)

UNSUPPORTED_MEDIA = "This server reads text, pictures and documents: audio and video are not supported"
_PICTURE_TYPES = "image_url", "input_image", "image"
_TEXT_TYPES = "text", "input_text", "output_text", "refusal", "tool_reference"
_NOT_FILES = None, "thinking", "reasoning", "redacted_thinking", "tool_result"  # a dialect's own classes read these
_LEFT_OUT = Notice(
    "ignored_content",
    "A part of a tool's result was left out: this server reads text, and files that are sent as data.",
)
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
    # A tool_reference needs only its name, since every tool is in the prompt already.
    synonyms = {"refusal": "text", "name": "text", "tool_name": "text"}
    unsupported = {"citations.enabled": ()}

    type: str = "text"
    text: str = ""
    image_url: PictureSource | None = None
    file: FileSource | None = None
    blocks: "Items[Part]" = Field([], description="Those of a document whose `source` is of type `content`.")

    @classmethod
    def normalize(cls, data: Json) -> Json:
        file = file_fields(data)
        if file:
            return file
        is_picture = data.get("type") in _PICTURE_TYPES
        return {"type": data["type"], "image_url": _picture_source(data)} if is_picture else data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type in _PICTURE_TYPES:
            if not (self.image_url and self.image_url.url):
                raise ValueError("This picture has no data. Send it in base64: this server stores no files")
        elif self.type not in (*_TEXT_TYPES, "file"):
            raise ValueError(f"{UNSUPPORTED_MEDIA}. Remove this part of type {self.type!r:.40}")
        elif not self.model_fields_set & {"type", "text"} or self.image_url or (self.file and self.type != "file"):
            raise ValueError("This part has no `text`. Give a picture the type `image_url`, and a file the type `file`")
        return self

    def pieces(self) -> Sequence[Piece]:
        if self.type == "file":
            return self.file.pieces() if self.file else content_pieces(self.blocks)
        return [Picture(self.image_url.url) if self.image_url else self.text]


def _as_supported(part: object) -> object:
    """Returns a text, a picture or a file as it is, and any other part as its text or as the stand-in."""
    if not isinstance(part, dict) or part.get("type") in _TEXT_TYPES:
        return part
    file = file_fields(part)
    if file and "blocks" in file:
        return {"type": "document", "source": {"content": [_as_supported(block) for block in file["blocks"]]}}
    if file and has_data(file["file"]):
        return part
    if part.get("type") in _PICTURE_TYPES:
        source = _picture_source(part)
        if source.get("url") or source.get("data"):
            return part
    text = extract_text(part)
    return {"type": "text", "text": STAND_IN if text is None else text}


ToolResult = str | Items[Annotated[Part, BeforeValidator(_as_supported)]]


def stand_ins_after_results(is_result: Callable[[Json], bool]) -> BeforeValidator:
    """Returns a validator for a dialect's list of messages, where `is_result` recognises a tool's result.

    Few APIs take a file in a result, so agents also put it beside the result, or in a user message after it.
    The validator therefore replaces each part that can't be read, from a result up to the next reply.
    """

    def replace_file(part: object) -> object:
        return part if isinstance(part, dict) and part.get("type") in _NOT_FILES else _as_supported(part)

    def replace_files(messages: object) -> object:
        if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
            return messages  # validation will refuse it
        changed, follows_result = [], False
        for message in messages:
            follows_result = message.get("role") != "assistant" and (follows_result or is_result(message))
            if follows_result and isinstance(message.get("content"), list):
                message = message | {"content": [replace_file(part) for part in message["content"]]}
            changed.append(message)
        return changed

    return BeforeValidator(replace_files)


def add_file_notice(request: ChatRequest) -> ChatRequest:
    """Adds the warning that a file was left out, if a message has the stand-in for one."""
    if any(STAND_IN in message.content for message in request.messages if message.role != "assistant"):
        return replace(request, notices=(*request.notices, _LEFT_OUT))
    return request


def _picture_source(part: Json) -> Json:
    """Returns the JSON of a `PictureSource`, from whichever field of a picture's part holds it."""
    source = next(filter(None, map(part.get, ("image_url", "source", "image", "data"))), None)
    return source if isinstance(source, dict) else {"url": source, "detail": part.get("detail")}


def extract_text(part: Json) -> str | None:
    """Returns the text of a part that holds only text, such as a search result, and None for any other part."""
    match part:
        case {"text": str(text)} | {"source": {"type": "text", "data": str(text)}} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "search_result", "content": list(blocks)}:
            labels = [label for label in (part.get("title"), part.get("source")) if isinstance(label, str)]
            texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
            return "\n".join([*labels, *(text if isinstance(text, str) else STAND_IN for text in texts)])
    return None


def content_pieces(content: str | list[Part]) -> list[Piece]:
    return [content] if isinstance(content, str) else [piece for part in content for piece in part.pieces()]


def content_text(content: str | list[Part]) -> str:
    """Returns only the text of some content. It is for reasoning, which holds no pictures."""
    return "\n".join(piece for piece in content_pieces(content) if isinstance(piece, str))


def set_content(message: Message, pieces: Iterable[Piece]) -> Message:
    """Returns a copy of the message that holds the pieces, with a line break between two texts or files.

    A picture gets no line break, since the projector puts its own tokens around it.
    """
    texts, pictures, attachments, follows_text = [], [], [], False
    for piece in pieces:
        if isinstance(piece, Picture):
            pictures.append(piece)
            texts.append(piece.mark)
        elif isinstance(piece, Attachment):
            attachments.append(piece)
            texts.append("\n" * follows_text + piece.mark)
        else:
            texts.append("\n" * follows_text + piece)
        follows_text = not isinstance(piece, Picture)
    return replace(message, content="".join(texts), pictures=tuple(pictures), attachments=tuple(attachments))


def place_pictures(pieces: Sequence[P], images: Sequence[str]) -> list[P | str | Picture]:
    """Returns the pieces with a picture in place of each `[img]`. Spare pictures go first, and spare tags stay text."""
    waiting = deque(map(Picture, images))
    placed: list[P | str | Picture] = []
    for piece in pieces:
        if not isinstance(piece, str):
            placed.append(piece)
            continue
        first, *others = piece.split(_PICTURE_TAG, len(waiting))
        placed.append(first)
        for text in others:
            placed += waiting.popleft(), text
    return [*waiting, *placed]


def place_pictures_in_raw_prompt(prompt: str, images: Sequence[str]) -> list[str | Picture]:
    """Returns a raw prompt's pieces. There a tag may also name its picture, from `[img-0]`."""
    by_tag = {f"[img-{number}]": image for number, image in enumerate(images)}
    parts = _NUMBERED_PICTURE_TAG.split(prompt) if images else [prompt]
    named = by_tag.keys() & parts
    if not named:
        return place_pictures([prompt], images)
    pieces: list[str | Picture] = [Picture(by_tag[part]) if part in by_tag else part for part in parts]
    return place_pictures(pieces, [image for tag, image in by_tag.items() if tag not in named])
