"""Asks the system for facts that it may not have."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def read(path: Path) -> str:
    """Returns a file's text without the space around it, or "" if it can't be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def output(*command: str) -> str:
    """Returns what a command prints, or "" if it is missing or fails."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, errors="replace", timeout=30
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and of those above it, in version 2 or version 1."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))
