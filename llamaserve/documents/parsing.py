"""The functions that `reader.py` runs in a child process. Each imports only the parser that it needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from llamaserve.core.errors import InvalidRequest, LlamaserveError, RanOutOfMemory
from llamaserve.documents.document import Document

MOST_MEMORY = 2**30  # chosen by hand. A small file can unpack to any size.
DAMAGED = "is damaged or cut short. Save it again, or attach its text."


def parse_pdf(data: bytes) -> Document:
    from llamaserve.documents.pdf import read_pdf

    with _parsing():
        return read_pdf(data)


def render_pdf(data: bytes, numbers: tuple[int, ...]) -> tuple[str, ...]:
    from llamaserve.documents.pdf import render_pages

    with _parsing():
        return render_pages(data, numbers)


def parse_zip(data: bytes) -> Document:
    from llamaserve.documents.office import read_office_file

    with _parsing():
        return read_office_file(data)


@contextmanager
def _parsing() -> Iterator[None]:
    """Caps the process's memory, and reports a parser's failure as a damaged file."""
    _cap_memory()
    try:
        yield
    except LlamaserveError:
        raise
    except MemoryError:
        raise RanOutOfMemory("The parser ran out of memory.") from None
    except Exception:  # each parser has errors of its own, and lets Python's through for what it does not expect
        raise InvalidRequest(DAMAGED) from None


def _cap_memory() -> None:
    """Makes larger allocations fail at once on Linux. The parent also watches the memory, on every system."""
    if sys.platform == "linux":
        import resource

        limit = psutil.Process().memory_info().data + MOST_MEMORY  # numpy reserves much on a machine with many cores
        with suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
