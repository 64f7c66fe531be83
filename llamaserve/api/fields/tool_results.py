"""What a tool returned. An agent can't take an image out of its history, so here one is no error."""

from collections.abc import Mapping
from typing import ClassVar

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.core.events import Notice

LEFT_OUT = Notice("ignored_content", "An image or file in a tool's result was left out: this server reads text only.")


class ResultPart(Body):
    # A tool_reference needs only its name: every tool is in the prompt already.
    synonyms: ClassVar[Mapping[str, str]] = {"tool_name": "text"}

    text: str | None = None

    @classmethod
    def spelled_out(cls, data: Json) -> Json:
        return data if data.get("text") or data.get("tool_name") else {"text": data.get("text")}  # see LEFT_OUT


ToolResult = str | Items[ResultPart]


def result_text(result: ToolResult) -> str:
    if isinstance(result, str):
        return result
    return "\n".join("[left out: not text]" if part.text is None else part.text for part in result)


def has_media(result: ToolResult) -> bool:
    return not isinstance(result, str) and any(part.text is None for part in result)
