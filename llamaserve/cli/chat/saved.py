"""Conversations on disk, for /save and /load."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import platformdirs
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.files import FileVersion, atomic_write, file_version

FORMAT = "llamaserve conversation"
VERSION = 1


class SavedMessage(BaseModel):
    role: Literal["user", "assistant"]
    content: str | list[dict[str, Any]]  # OpenAI's parts, where there are pictures or files


class SavedConversation(BaseModel):
    model: str
    system: str | None = None
    parameters: dict[str, Any] = {}
    messages: list[SavedMessage] = []


def resolve_name(name: str) -> Path:
    """Returns the file for a path or a name. Names go in the user's data folder, which outlives the cache."""
    if re.search(r"[/\\]|\.json$", name, re.IGNORECASE):
        return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (Path's raises for an unknown user)
    return _conversations_folder() / f"{name}.json"


def saved_names() -> list[str]:
    return sorted(path.stem for path in _conversations_folder().glob("*.json"))


def save(conversation: SavedConversation, path: Path, last_seen: FileVersion | None = None) -> FileVersion | None:
    """Writes the conversation, and returns the file's new version.

    A file that exists is replaced only if it is still at `last_seen`, so that no other chat's turns are lost.
    """
    text = json.dumps({"format": FORMAT, "version": VERSION, **conversation.model_dump()}, ensure_ascii=False, indent=1)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_conversations_folder() / ".lock"):
            _check_unchanged(path, last_seen)
            with atomic_write(path, 0o600) as file:
                file.write(text.encode(errors="backslashreplace"))  # a lone surrogate becomes JSON's escape for it
            return file_version(path)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} can't be written: {_cause(error)}. Save to another place.") from None


def _check_unchanged(path: Path, last_seen: FileVersion | None) -> None:
    if not os.path.lexists(path):
        return
    if not last_seen:
        raise InvalidRequest(f"{path} exists, and this conversation was not saved or loaded there. Use another name.")
    if file_version(path) != last_seen:
        raise InvalidRequest(f"{path} was changed by another chat or program. To keep both, /save under another name.")


def load(path: Path) -> SavedConversation:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} can't be read: {_cause(error)}.") from None
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InvalidRequest(f"{path} is not a conversation that /save wrote.")
    version = content.get("version")
    if version != VERSION:
        raise InvalidRequest(f"{path} has version {version!r:.20}, and this llamaserve reads {VERSION}. Upgrade it.")
    try:
        return SavedConversation.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequest(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _conversations_folder() -> Path:
    return platformdirs.user_data_path("llamaserve") / "conversations"


def _cause(error: OSError | ValueError) -> object:
    return error.strerror if isinstance(error, OSError) else error
