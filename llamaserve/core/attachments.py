"""A file in a message. It travels as it was sent, until the service puts its text in its place."""

import json
import re
import secrets
from dataclasses import dataclass, field

MARK = re.compile("attachment[0-9a-f]{24}")  # matches any `Attachment.mark`


@dataclass(frozen=True, slots=True)
class Attachment:
    source: str = field(repr=False)  # base64 or a data URL
    name: str = ""
    # It stands for the file in a message's text. No user can guess it.
    mark: str = field(default_factory=lambda: f"attachment{secrets.token_hex(12)}")


def as_prompt_text(name: str, text: str) -> str:
    """Returns a file as the model reads it: its name, and its text in a fence that nothing in it can close.

    The chat page writes the same form, in `request.js`.
    """
    fence = "`" * max(3, 1 + max(map(len, re.findall("`{3,}", text)), default=0))
    label = f"File: {json.dumps(name, ensure_ascii=False)}" if name else "File:"
    return "\n".join([label, fence, text.removesuffix("\n"), fence, ""])
