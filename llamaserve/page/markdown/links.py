"""Links that open in a new tab, lead only to the web or to mail, and hide no text."""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_SCHEMES = ("http://", "https://", "mailto:")
# An address ends before the punctuation that follows it, and takes brackets only in pairs.
_ADDRESS = re.compile(r"(https?://(?:[.,:;!?'*]{0,9}(?:[\w#$%&+/=@~-]|\([\w.,%-]{0,99}\))){1,2000})")


def links_plugin(parser: MarkdownIt) -> None:
    # A line such as `[1]: https://...` stays text. As a definition it would vanish, and be copied into each `[1]`.
    parser.disable(["image", "reference"])
    parser.validateLink = lambda url: url.lower().startswith(_SCHEMES)  # type: ignore[method-assign]
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    parser.core.ruler.push("links", _finish_links)


def _finish_links(state: StateCore) -> None:
    for block in state.tokens:
        if block.children:
            block.children = list(_with_links(block.children))


def _with_links(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yields a block's tokens with each bare address as a link, and with each link's title after it as text."""
    opened = None  # the index of the link that is open
    for index, token in enumerate(tokens):
        if token.type == "link_open":
            opened = index
            yield _link_to(str(token.attrs["href"]))
        elif token.type == "link_close" and opened is not None:
            attributes = tokens[opened].attrs
            if not any(inside.content.strip() for inside in tokens[opened:index]):
                yield _text(str(attributes["href"]) or "[]()")
            yield token
            if "title" in attributes:
                yield _text(f" ({attributes['title']})")
            opened = None
        elif token.type == "text" and opened is None and "://" in token.content:
            for place, part in enumerate(_ADDRESS.split(token.content)):
                yield from (_link_to(part), _text(part), Token("link_close", "a", -1)) if place % 2 else [_text(part)]
        else:
            yield token


def _link_to(address: str) -> Token:
    return Token("link_open", "a", 1, attrs={"href": address, "target": "_blank", "rel": "noopener noreferrer"})


def _text(content: str) -> Token:
    return Token("text", "", 0, content=content)
