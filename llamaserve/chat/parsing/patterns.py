"""The pattern language in which `formats.py` describes tool calls.

A pattern is literal text with `$slots`. A line break stands for any whitespace, or none. So does a tab, but
where a prompt shows a call, it has the line breaks and leaves out the tabs.

    $name       one of the offered tools
    $arguments  the arguments, in the format's notation
    $object     a JSON object that holds the name and the arguments
    $key $value one tagged argument
    $is_string  `true` or `false`, beside a tagged argument
    $id         a word that means nothing to the client
    $header     more words of a harmony header, each after a blank or one of its markers
"""

import re
from collections.abc import Iterable

from llamaserve.chat.parsing.cursor import Cursor, Mismatch, Reading

GAP = "\n"
UNWRITTEN_GAP = "\t"
HEADER_SEPARATORS = (" ", "\n", "<|channel|>", "<|constrain|>")
HEADER_WORD = "[A-Za-z0-9_.=-]"

_STEP = re.compile(r"(\$[a-z_]+|\n|\t)")
_HEADER_WORD = re.compile(f"{HEADER_WORD}*")
_FREE_SLOTS = {"$id": re.compile(r"[\w-]*"), "$key": re.compile(r'[^<>"\n]*'), "$is_string": re.compile("[a-z]*")}


def steps(pattern: str) -> list[str]:
    """Splits a pattern into its literal texts, slots and gaps."""
    return [step for step in _STEP.split(pattern) if step]


def words(pattern: str) -> list[str]:
    """Returns a pattern's literal texts."""
    return [word for word in _STEP.split(pattern)[::2] if word]


def call_suffix(pattern: str) -> str:
    """Returns the part of a call's pattern that follows its arguments."""
    return pattern.rpartition("$object" if "$object" in pattern else "$arguments")[2]


def first_step(pattern: str) -> str:
    return steps(pattern.lstrip(GAP))[0]


def is_tag(text: str) -> bool:
    """Returns whether a text begins as markers do. Other openers, such as a code fence, are often ordinary text."""
    return text.startswith(("<", "["))


def fill(pattern: str, **slots: str) -> str:
    """Writes a pattern out, with the given texts in its slots."""
    return _STEP.sub(lambda step: slots.get(step[0][1:], step[0]), pattern.replace(UNWRITTEN_GAP, ""))


def match(cursor: Cursor, pattern: str, names: Iterable[str] = ()) -> Reading[dict[str, str]]:
    """Reads a pattern and returns what stood in its slots. `$name` is one of the names."""
    slots = {}
    for step in steps(pattern):
        if step in (GAP, UNWRITTEN_GAP):
            yield from cursor.skip_space()
        elif step == "$header":
            while (yield from cursor.take(*HEADER_SEPARATORS)):
                yield from cursor.run(_HEADER_WORD)
        elif step == "$name":
            slots["name"] = yield from cursor.expect(*names)
        elif step in _FREE_SLOTS:
            slots[step[1:]] = yield from cursor.run(_FREE_SLOTS[step])
        else:
            yield from cursor.expect(step)
    return slots


def attempt(cursor: Cursor, pattern: str, names: Iterable[str] = ()) -> Reading[dict[str, str] | None]:
    """Works like `match`, but takes nothing and returns None when the text differs."""
    start = cursor.position
    try:
        return (yield from match(cursor, pattern, names))
    except Mismatch:
        cursor.rewind(start)
        return None
