"""GBNF in llguidance's Lark, with llama.cpp's meaning: a rule may end wherever the next one can begin."""

import graphlib
import re
from collections.abc import Callable
from itertools import pairwise

from llamaserve.core.errors import InvalidRequest, LimitExceeded

# llguidance's time grows with the square of these, and other replies would wait for it.
MOST_RULES = 1000
MOST_REPEATS = 2000

_PIECE = re.compile(
    r"""(?sx) \s+ | \#[^\r\n]* | (
        ::= | [\w-]+ | "(?:\\.|[^"\\])*" | \[(?:\\.|[^\]\\])*\] | !?<[^>]+> | \{[\s\d,]*\} | .
    )"""
)
_CHARACTER = re.compile(r"(?s)\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_NAME = re.compile(r"[\w-]+")
_COUNTS = re.compile(r"\{(?=,?[0-9])(?P<least>[0-9]{0,9})(?:(?P<comma>,)(?P<most>[0-9]{0,9}))?\}")
_CODE_POINTS = (0, 0xD7FF), (0xE000, 0x10FFFF)  # text holds no surrogates, and llguidance refuses to name one


def to_lark(gbnf: str, token_named: Callable[[str], int | None]) -> str:
    rules = _rules([piece for piece in _PIECE.findall(gbnf) if piece])
    uses = {name: set(filter(_NAME.fullmatch, body)) for name, body in rules.items()}
    if "root" not in rules:
        raise _invalid("it has no rule named 'root'")
    # llguidance's lexer is greedy. So either the whole grammar is one terminal, or each character is one.
    has_tokens = any(piece[0] in "!<" for body in rules.values() for piece in body)
    prefix = "r" if has_tokens or _is_recursive(uses) else "R"
    names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_body(body, names, token_named)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(pieces: list[str]) -> dict[str, list[str]]:
    starts = [index - 1 for index, piece in enumerate(pieces) if piece == "::="]
    if starts[:1] != [0]:
        raise _invalid("it must begin with a rule's name and `::=`")
    _check(len(starts), MOST_RULES, "The grammar has {} rules")
    if misplaced := [pieces[start] for start in starts if not _NAME.fullmatch(pieces[start])]:
        raise _invalid(f"{misplaced[0]!r:.60} stands before `::=`, where a rule's name belongs")
    rules = {pieces[start]: pieces[start + 2 : end] for start, end in pairwise([*starts, len(pieces)])}
    for body in rules.values():
        _check(sum(piece[0] in "?*{" for piece in body), MOST_REPEATS, "A rule has {} optional or repeated parts")
    return rules


def _is_recursive(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _body(pieces: list[str], names: dict[str, str], token_named: Callable[[str], int | None]) -> str:
    groups: list[list[str]] = [[]]  # those that are open
    for piece in [*pieces, "|"]:
        group = groups[-1]
        is_empty = group[-1:] in ([], ["|"])
        if piece in "|)" and is_empty:
            group.append('""')
        if piece == "(":
            groups.append([])
        elif piece == ")" and len(groups) > 1:
            groups[-2].append(f"({' '.join(groups.pop())})")
        elif piece[0] in "?*+{" and not is_empty:
            group[-1] = _repeated(group[-1], piece)
        else:
            group.append(piece if piece == "|" else names.get(piece) or _translated(piece, token_named))
    if len(groups) > 1:
        raise _invalid("one of its parentheses is never closed")
    return " ".join(groups[0][:-1])


def _repeated(part: str, piece: str) -> str:
    if piece in "?*+":
        return f"({part}{piece})"
    if not (counts := _COUNTS.fullmatch("".join(piece.split()))):
        raise _invalid(f"{piece!r:.60} is no count, such as {{2}}, {{2,}} or {{2,5}}")
    least, most = int(counts["least"] or 0), counts["most"] if counts["comma"] else counts["least"]
    if most and int(most) < least:
        raise _invalid(f"{piece!r:.60} has its larger count first")
    return '""' if most and not int(most) else f"({part}{{{least},{most and int(most)}}})"


def _translated(piece: str, token_named: Callable[[str], int | None]) -> str:
    if _NAME.fullmatch(piece):
        raise _invalid(f"it has no rule named {piece!r:.60}")
    if piece == ".":
        return "/(?s:.)/"
    if len(piece) == 1 or piece[0] not in '"[!<':
        raise _invalid(f"{piece!r} is out of place, or is never closed")
    if piece[0] == '"':
        characters = [_one_of(_span(each, each)) for each in _CHARACTER.findall(piece[1:-1])]
        return f"({' '.join(characters)})" if characters else '""'
    if piece[0] == "[":
        return _class(piece[1:-1])
    name = piece.removeprefix("!")
    if (token := token_named(name)) is None:
        raise _invalid(f"{name:.60} is not one of this model's tokens")
    return f"<[{'^' * (name != piece)}{token}]>"


def _class(text: str) -> str:
    characters, body = _CHARACTER.findall(text.removeprefix("^")), ""
    while characters:
        is_range = characters[1:2] == ["-"] and len(characters) > 2
        body += _span(characters[0], characters[2 if is_range else 0])
        del characters[: 3 if is_range else 1]
    if text.startswith("^"):
        return f"/[^{body}]/" if body else "/(?s:.)/"
    return _one_of(body) if text else '""'


def _one_of(spans: str) -> str:
    return f"/[{spans}]/" if spans else r"/[^\x{0}-\x{10ffff}]/"


def _span(first: str, last: str) -> str:
    """For a regular expression's class: those of these characters that a text can hold."""
    low, high = _code(first), _code(last)
    if low > high:
        raise _invalid(f"the range {f'{first}-{last}'!r} runs backwards")
    parts = ((max(low, start), min(high, end)) for start, end in _CODE_POINTS)
    return "".join(f"\\x{{{start:x}}}" + f"-\\x{{{end:x}}}" * (start < end) for start, end in parts if start <= end)


def _code(character: str) -> int:
    return int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character[1:], character[-1]))


def _check(count: int, limit: int, finding: str) -> None:
    if count > limit:
        raise LimitExceeded(f"{finding.format(count)}, and the limit is {limit}. Make it simpler.", "grammar")


def _invalid(why: str) -> InvalidRequest:
    return InvalidRequest(f"The grammar is not valid GBNF: {why}.", "grammar")
