"""A picture in a prompt. It travels as the file that was sent, and becomes pixels only where they are needed."""

import re
import secrets
from dataclasses import dataclass, field

MEDIA_MARKER = "<__media__>"  # where a picture stands in a raw prompt, as in llama.cpp
MARK = re.compile("picture[0-9a-f]{24}")  # matches any `Picture.mark`
STAND_IN = "[left out: not text]"  # what a model reads in place of a picture or a file that it can't be given


@dataclass(frozen=True, slots=True)
class Picture:
    source: str = field(repr=False)  # base64 or a data URL
    # It stands for the picture in a message's text, and so passes through any template. No user can guess it.
    mark: str = field(default_factory=lambda: f"picture{secrets.token_hex(12)}")
    # These are filled in once the file has been read.
    size: tuple[int, int] = (0, 0)
    digest: bytes = b""  # of the pixels
