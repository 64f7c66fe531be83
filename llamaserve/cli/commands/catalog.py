"""`catalog`: prints which catalog is in use, or opens the user's own in an editor."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from llamaserve.cli.options import CatalogOption, report_folder_catalog, settings_from
from llamaserve.cli.terminal import console
from llamaserve.core.errors import CatalogError
from llamaserve.core.text import one_line

# Most systems have no program for .yaml files, so these are named.
_EDITORS = {"win32": ["notepad"], "darwin": ["open -W -t"]}.get(sys.platform, ["sensible-editor", "nano", "vi"])


def catalog(
    edit: Annotated[bool, typer.Option("--edit", help="Open your own catalog, and create it if need be.")] = False,
    catalog: CatalogOption = None,
) -> None:
    """Print the path of the catalog in use."""
    from llamaserve.registry.catalog.file import read_catalog
    from llamaserve.registry.catalog.places import catalog_places, choose_catalog, editable_catalog

    settings = settings_from(catalog=catalog)
    report_folder_catalog(settings)
    given = settings.catalog
    path = editable_catalog(given) if edit else choose_catalog(catalog_places(given))
    console.print(one_line(str(path)))
    if edit:
        _open_in_editor(path)
        read_catalog(path)  # names a mistake while it is fresh


def _open_in_editor(path: Path) -> None:
    own = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    editor = own or next((each for each in _EDITORS if shutil.which(each.split()[0])), _EDITORS[-1])
    try:
        words = [editor] if shutil.which(editor) else shlex.split(editor, posix=os.name != "nt")
        program = words[0].strip('"')
        subprocess.run([shutil.which(program) or program, *words[1:], path], check=False)
    except (OSError, ValueError, IndexError):
        raise CatalogError(f"The editor {editor!r} can't be started. Set EDITOR to yours, or open {path}.") from None
