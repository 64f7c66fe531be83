"""The files that `--file` and /file attach. They are sent as they are, and the server reads them."""

import base64
from pathlib import Path
from typing import Any

from llamaserve.cli.chat.syntax import existing_files
from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.text import is_encoding

_LARGEST = 2**27  # bytes; four times the usual limit on a body. It also stops a device that has no end.


def check_encoding(name: str | None) -> None:
    if name and not is_encoding(name):
        raise InvalidRequest(f"There is no encoding named {name!r:.40}. Use a name such as windows-1252 or shift_jis.")


def file_part(written: str, encoding: str | None) -> Any:
    """Returns a file as a content part of an OpenAI message. Its path may be written as a shell takes it."""
    path = next(existing_files(written), Path(written))
    try:
        if path.is_dir():
            raise InvalidRequest(f"{path} is a folder. Attach the files in it, one by one.")
        with path.open("rb") as file:
            data = file.read(_LARGEST)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} can't be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) == _LARGEST:
        raise InvalidRequest(f"{path} is too large: the limit is {_LARGEST >> 20} MiB. Attach a part of it.")
    media_type = f"text/plain;charset={encoding}" if encoding else "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"filename": path.name, "file_data": url}}
