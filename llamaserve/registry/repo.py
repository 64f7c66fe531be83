"""The names and addresses of models on the Hugging Face Hub, and the error for a Hub that is out of reach."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, quote, unquote

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.search_words import explain_ollama_name

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HOST = re.compile(r"^(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/", re.IGNORECASE)
_NAME = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(?:@(?P<revision>{_PART}))?(?::\s*(?P<file>\S.*\.(?i:gguf))|:\s*(?P<quant>[\w-]+))?/?",
    re.ASCII,
)
_PAGE = re.compile(
    rf"(?P<repo>{_PART}/{_PART})/(?:tree|blob|resolve)/(?P<revision>{_PART})(?:/(?P<file>\S.*\.(?i:gguf))|/(?P<rest>.*))?",
    re.ASCII,
)


class HubUnavailable(ModelUnavailable):
    """The Hub did not list the repo's files, and its cache does not settle the question."""


@dataclass(frozen=True, slots=True)
class RepoRef:
    """`owner/repo[@revision][:QUANT]`, with a GGUF's file name in place of the quant when one file is meant."""

    repo: str
    revision: str = "main"
    quant: str | None = None
    file: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a name, or the address of a repo's or a file's page. Raises ValueError for any other text."""
        address, _, query = _HOST.sub("", text.strip()).partition("#")[0].partition("?")
        address = unquote(address)
        if shown := parse_qs(query).get("show_file_info"):
            address = f"{'/'.join(address.split('/')[:2])}:{shown[0]}"
        match = _NAME.fullmatch(address) or _PAGE.fullmatch(address)
        if not match or not address.isprintable() or _HOST.match(address) or match["repo"].lower().endswith(".gguf"):
            expected = "expected owner/repo, owner/repo:QUANT or the address of a page on huggingface.co"
            raise ValueError(f"{expected}.{explain_ollama_name(text)}".removesuffix("."))
        parts = match.groupdict()
        # Large repos keep each quant in a folder of its name.
        folder = re.fullmatch(r"([\w-]+)/?", parts.get("rest") or "", re.ASCII)
        quant = (parts.get("quant") or (folder[1] if folder else "")).upper()
        return cls(
            parts["repo"], parts["revision"] or "main", None if quant in ("", "LATEST") else quant, parts["file"]
        )

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        choice = self.file or self.quant
        return f"{self.repo}{revision}:{quote(choice)}" if choice else f"{self.repo}{revision}"


def canonical_repo(text: str) -> str | None:
    """Returns the form of a repo's name that the list of pulled models uses, or None if the text names no repo."""
    try:
        return str(RepoRef.parse(text))
    except ValueError:
        return None


def names_the_hub(text: str) -> bool:
    return bool(_HOST.match(text.strip()))
