"""Our calls to pip."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine.engine import pinned_version

PACKAGE = "llama-cpp-python"
PIP = (sys.executable, "-P", "-X", "utf8", "-m", "pip", "--disable-pip-version-check", "--no-input")
_LOOK_UP_SECONDS = 20  # in all, since pip's own time-out starts again for each address of a host
_RESUMES = 20  # of one download, after which it is given up
_NO_ROOM = re.compile(r"\[(Errno (28|122)|WinError 112)\]")
_LOST_CONNECTION = re.compile(
    r"incomplete-download|connection broken|timed out|Max retries exceeded|(408|429|5\d\d) (Client|Server) Error",
    re.IGNORECASE,
)


class InstallFailed(LlamaserveError):
    """One candidate can't be had. The next may work."""


class Postponed(InstallFailed):
    """The cause may pass, as a dropped connection or a full disk does, so the next set-up tries again."""


class IndexUnreachable(Postponed):
    """No prebuilt candidate can be had."""


def only_from(index: str) -> dict[str, str]:
    """Returns the variables that keep pip to one index, since every back end's wheel has the same name."""
    # A space overrides a value in pip's own settings.
    settings = {"PIP_INDEX_URL": index, "PIP_EXTRA_INDEX_URL": " ", "PIP_FIND_LINKS": " ", "PIP_NO_INDEX": "0"}
    plain_http = re.match(r"http://(?:[^/]*@)?([^/]+)", index)  # the user has named it, so it is trusted
    return settings | ({"PIP_TRUSTED_HOST": plain_http[1]} if plain_http else {})


def look_up(settings: Mapping[str, str], *options: str) -> list[str]:
    """Returns the addresses of the pinned engine's files that suit this machine."""
    command = [*PIP, "index", "versions", PACKAGE, "-vv", "--no-cache-dir", "--retries=0", "--timeout=5", *options]
    try:
        result = subprocess.run(
            command,
            env={**os.environ, **settings},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_LOOK_UP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise IndexUnreachable(f"The index can't be reached: it gave no answer in {_LOOK_UP_SECONDS} s.") from None
    links = re.findall(rf"Found link (\S+).*, version: {re.escape(pinned_version())}(?:\+\S+)?$", result.stdout, re.M)
    failure = re.search(r"Could not fetch URL (\S+): (?!4(?!08|29)\d\d )", result.stdout)
    if failure and not links:
        raise IndexUnreachable(f"The index can't be reached at {failure[1]}. Check the connection or the proxy.")
    return links


def install_into(folder: Path, *requirements: str, settings: Mapping[str, str] | None = None) -> None:
    """Installs wheels into a folder. pip's cache is off, since it can hand back another back end's wheel."""
    options = ["--no-deps", "--only-binary=:all:", "--no-cache-dir", "--no-user", "--retries=2"]
    options += [f"--resume-retries={_RESUMES}", "--target", str(folder)]
    # pip downloads and unpacks in the temporary folder, and the system's own may be a small one in RAM.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        result = subprocess.run(
            [*PIP, "install", *options, *requirements],
            env={**os.environ, **(settings or {}), "TMPDIR": scratch},
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    if not result.returncode:
        return
    failed = f"pip could not install {' and '.join(requirements)}"
    if _NO_ROOM.search(result.stderr):
        raise Postponed(f"{failed}: the disk of {folder.parent} is full. Free some room there.")
    if _LOST_CONNECTION.search(result.stderr):
        raise Postponed(f"{failed}: the download failed. Check the connection or the proxy.")
    reason = result.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
    raise InstallFailed(f"{failed}: {reason}")
