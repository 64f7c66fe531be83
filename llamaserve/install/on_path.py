"""The one line that makes `llamaserve` a command in every folder.

It puts only our launcher in a folder that is on the PATH already, so no profile is edited and no terminal restarted.
"""

import filecmp
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

_FOR_EVERYONE = Path("/usr/local/bin")


def how_to_get_on_path() -> str | None:
    """Returns the advice, which ends in a command, or None if `llamaserve` already runs this installation."""
    own, found = shutil.which("llamaserve", path=sysconfig.get_path("scripts")), shutil.which("llamaserve")
    if not own or (found and filecmp.cmp(own, found, shallow=False)):
        return None
    command = _copy_command(Path(own)) if sys.platform == "win32" else _link_command(Path(own))
    return f"To call `llamaserve` from any folder, run: {command}"


def _link_command(program: Path) -> str:
    on_path = set(map(Path, os.get_exec_path()))
    folder = next((each for each in (Path.home() / ".local/bin", Path.home() / "bin") if each in on_path), None)
    may_write = folder or os.access(_FOR_EVERYONE, os.W_OK)
    folder = folder or _FOR_EVERYONE
    steps = [["ln", "-sf", str(program), str(folder / "llamaserve")]]
    if not folder.exists():
        steps.insert(0, ["mkdir", "-p", str(folder)])
    return " && ".join(shlex.join(step if may_write else ["sudo", *step]) for step in steps)


def _copy_command(program: Path) -> str:
    """Windows puts this folder on each user's PATH. The launcher holds its Python's full path, so a copy works."""
    folder = Path(os.environ.get("LOCALAPPDATA", ""), "Microsoft", "WindowsApps")
    return f'copy "{program.with_suffix(".exe")}" "{folder}"'  # in both cmd and PowerShell
