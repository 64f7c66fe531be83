"""Makes text from a user, a model or a file safe to pass on."""

import re

# Control characters other than tab and newline, lone surrogates, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with whatever a terminal would obey, such as ESC, escaped. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Returns printable text that can't start a line of its own in a log."""
    return printable(text).replace("\n", "\\n")


def join_surrogates(text: str) -> str:
    """Returns the text with each pair of UTF-16's halves as one character, and a lone half as U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
