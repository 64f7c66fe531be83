"""Where a server's log goes: to a stream, or to a file that rotates. The first choice in a process stays."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from llamaserve.core.text import printable

_FILE_BYTES = 2**22  # then it is renamed to end in .1, in place of the one before


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, a line from a model's file can't pass for a record.
        return printable(super().format(record)).replace("\n", "\n    ")


def log_to(handler: logging.Handler, level: str) -> None:
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("llamaserve").setLevel(level.upper())
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # it warns of each write to a client that has just left


def log_to_file(path: Path, level: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    log_to(RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=1, encoding="utf-8"), level)
