"""The zip archive of an Office file, its XML parts, and the relationships that lead from one part to another."""

import io
import posixpath
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO
from urllib.parse import unquote
from xml.etree.ElementTree import Element, iterparse

from llamaserve.core.errors import LimitExceeded

_MOST_UNPACKED = 2**28  # bytes. Office writes about 50 bytes of XML for each character.


class Package:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.archive = zipfile.ZipFile(io.BytesIO(data))
        self.left_out: Counter[str] = Counter()  # what its readers could not turn into text
        self._names = {name.lower(): name for name in self.archive.namelist()}  # parts' names ignore case
        size = sum(file.file_size for file in self.archive.infolist())  # zipfile reads no more than a file declares
        if size > _MOST_UNPACKED:
            raise LimitExceeded(
                f"is too large: it unpacks to {size >> 20:,} MiB, and the limit is {_MOST_UNPACKED >> 20} MiB. "
                "Attach a part of it."
            )

    def main_part(self) -> "Part | None":
        parts = Part(self, "").related("officeDocument")
        return next((part for part in parts if part.name.endswith(".xml")), None)

    def has(self, name: str) -> bool:
        return name.lower() in self._names

    def open(self, name: str) -> IO[bytes]:
        return self.archive.open(self._names[name.lower()])


@dataclass
class Part:
    package: Package
    name: str

    @cached_property
    def root(self) -> Element:
        for element in self.elements():  # noqa: B007  (the root ends last)
            pass
        return element

    def elements(self) -> Iterator[Element]:
        """Yields each element as it ends. Names lose their namespaces, which differ between versions of the format."""
        with self.package.open(self.name) as file:
            for _, element in iterparse(file):
                element.tag = _local_name(element.tag)
                element.attrib = {_local_name(name): value for name, value in element.attrib.items()}
                yield element

    def related(self, kind: str) -> list["Part"]:
        """Returns the parts that this one refers to with relationships of a kind, such as "comments"."""
        return [self.part(id) for id, each in self._relationships.items() if each.attrib["Type"].endswith(f"/{kind}")]

    def part(self, id: str) -> "Part":
        path = posixpath.join("/", posixpath.dirname(self.name), unquote(self.target(id)))
        return Part(self.package, posixpath.normpath(path).lstrip("/"))

    def target(self, id: str | None) -> str:
        """Returns what a relationship names, such as a link's address, or nothing if there is none by that id."""
        return self._relationships[id].attrib["Target"] if id and id in self._relationships else ""

    @cached_property
    def _relationships(self) -> dict[str, Element]:
        folder, file = posixpath.split(self.name)
        name = posixpath.join(folder, "_rels", f"{file}.rels")
        return {each.attrib["Id"]: each for each in Part(self.package, name).root} if self.package.has(name) else {}


def value(element: Element | None, path: str) -> str | None:
    """Returns the `val` attribute of the element at a path, which is how these formats hold most properties."""
    found = None if element is None else element.find(path)
    return None if found is None else found.get("val", "")


def is_on(element: Element | None, path: str) -> bool:
    return value(element, path) not in (None, "0", "false", "off")


def _local_name(name: str) -> str:
    return name.rpartition("}")[2]
