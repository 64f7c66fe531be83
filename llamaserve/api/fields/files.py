"""A file in a message, in every dialect's form."""

from typing import Self

from pydantic import Field, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.core.attachments import Attachment, as_prompt_text

_FILE_TYPES = "file", "input_file", "document"


class FileSource(Body):
    """OpenAI's `file`, the fields of Responses' `input_file`, and Anthropic's `document` with its `source`."""

    synonyms = {"data": "file_data", "file_url": "file_data", "url": "file_data", "title": "filename"}
    unsupported = {"detail": ("auto", "high")}
    harmless = ("file_id", "media_type", "mediaType", "mime_type", "source_type", "prompt_cache_breakpoint")

    filename: str = Field("", description="The name that the model is told. The file's kind is read from its bytes.")
    file_data: str = Field("", description="The file in base64, or a data URL, which may name a text's `charset`.")
    text: str | None = Field(None, description="The file's text, in place of `file_data`.")
    context: str = Field("", description="What the model is told about the file.")

    @model_validator(mode="after")
    def _require_data(self) -> Self:
        if not self.file_data and self.text is None:
            raise ValueError("This file is empty, or has no data. Send it in base64: this server stores no files")
        return self

    def pieces(self) -> list[str | Attachment]:
        context = [self.context] if self.context else []
        if self.text is None:
            return [*context, Attachment(self.file_data, self.filename)]
        return [*context, as_prompt_text(self.filename, self.text) if self.filename else self.text]


def file_fields(part: Json) -> Json | None:
    """Returns the fields of a `Part` for a part that is a file, and None for any other part."""
    match part:
        case {"type": "document", "source": {"content": content}}:
            labels = [{"text": part[name]} for name in ("title", "context") if part.get(name)]
            fields: Json = {"blocks": [*labels, *(content if isinstance(content, list) else [{"text": content}])]}
        case {"type": "document", "source": dict(source)}:
            data = {"text": source.get("data")} if source.get("type") == "text" else source
            fields = {"file": data | {"title": part.get("title"), "context": part.get("context")}}
        case {"type": "file", "file": dict(file)}:
            fields = {"file": file}
        case {"type": kind} if kind in _FILE_TYPES:
            fields = {"file": part}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url.startswith("data:application/pdf"):
            fields = {"file": {"file_data": url}}  # as LiteLLM sends a PDF
        case {"type": "resource", "resource": {"blob": blob} as resource}:  # MCP's form
            fields = {"file": {"file_data": blob, "filename": resource.get("uri")}}
        case _:
            return None
    citations = part.get("citations")
    return {"type": "file", **fields, "citations.enabled": isinstance(citations, dict) and citations.get("enabled")}


def has_data(file: Json) -> bool:
    """Returns whether the JSON of a `FileSource` holds the file itself, and not only its id."""
    return any(file.get(name) for name in ("file_data", "data", "file_url", "url", "text"))
