"""Translates GBNF into llguidance's Lark, with llama.cpp's meaning: a rule may end wherever the next one can begin."""

import graphlib
import re
from collections.abc import Callable
from itertools import pairwise

from llamaserve.core.errors import InvalidRequest, LimitExceeded

# llguidance's time grows with the square of these, and other replies would wait for it.
_MAX_RULES = 1000
_MAX_REPEATS = 2000

_LEXEME = re.compile(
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
    """Returns the Lark grammar, or raises InvalidRequest. `token_named` finds the token that `<name>` stands for."""
    rules = _split_rules([lexeme for lexeme in _LEXEME.findall(gbnf) if lexeme])
    uses = {name: set(filter(_NAME.fullmatch, body)) for name, body in rules.items()}
    if "root" not in rules:
        raise _invalid("it has no rule named 'root'")
    # llguidance's lexer is greedy. So either the whole grammar is one terminal, or each character is one.
    has_tokens = any(lexeme[0] in "!<" for body in rules.values() for lexeme in body)
    prefix = "r" if has_tokens or _is_recursive(uses) else "R"
    names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_translate_body(body, names, token_named)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _split_rules(lexemes: list[str]) -> dict[str, list[str]]:
    """Returns the lexemes of each rule's body, by the rule's name."""
    starts = [index - 1 for index, lexeme in enumerate(lexemes) if lexeme == "::="]
    if starts[:1] != [0]:
        raise _invalid("it must begin with a rule's name and `::=`")
    _check_limit(len(starts), _MAX_RULES, "The grammar has {} rules")
    misplaced = [lexemes[start] for start in starts if not _NAME.fullmatch(lexemes[start])]
    if misplaced:
        raise _invalid(f"{misplaced[0]!r:.60} stands before `::=`, where a rule's name belongs")
    rules = {lexemes[start]: lexemes[start + 2 : end] for start, end in pairwise([*starts, len(lexemes)])}
    for body in rules.values():
        _check_limit(
            sum(lexeme[0] in "?*{" for lexeme in body), _MAX_REPEATS, "A rule has {} optional or repeated parts"
        )
    return rules


def _is_recursive(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _translate_body(lexemes: list[str], names: dict[str, str], token_named: Callable[[str], int | None]) -> str:
    """Translates one rule's body. `names` has each rule's name in Lark."""
    groups: list[list[str]] = [[]]  # those that are open
    for lexeme in [*lexemes, "|"]:
        group = groups[-1]
        is_empty = group[-1:] in ([], ["|"])
        if lexeme in "|)" and is_empty:
            group.append('""')
        if lexeme == "(":
            groups.append([])
        elif lexeme == ")" and len(groups) > 1:
            groups[-2].append(f"({' '.join(groups.pop())})")
        elif lexeme[0] in "?*+{" and not is_empty:
            group[-1] = _translate_repeat(group[-1], lexeme)
        elif lexeme == "|":
            group.append(lexeme)
        else:
            group.append(names.get(lexeme) or _translate_terminal(lexeme, token_named))
    if len(groups) > 1:
        raise _invalid("one of its parentheses is never closed")
    return " ".join(groups[0][:-1])


def _translate_repeat(part: str, lexeme: str) -> str:
    """Applies `?`, `*`, `+` or a count in braces to a part that is already Lark."""
    if lexeme in "?*+":
        return f"({part}{lexeme})"
    counts = _COUNTS.fullmatch("".join(lexeme.split()))
    if not counts:
        raise _invalid(f"{lexeme!r:.60} is no count, such as {{2}}, {{2,}} or {{2,5}}")
    least = int(counts["least"] or 0)
    if counts["comma"] and not counts["most"]:
        return f"({part}{{{least},}})"
    most = int(counts["most"] or least)
    if most < least:
        raise _invalid(f"{lexeme!r:.60} has its larger count first")
    return f"({part}{{{least},{most}}})" if most else '""'


def _translate_terminal(lexeme: str, token_named: Callable[[str], int | None]) -> str:
    """Translates a string, a character class, a dot or a token."""
    if _NAME.fullmatch(lexeme):
        raise _invalid(f"it has no rule named {lexeme!r:.60}")
    if lexeme == ".":
        return "/(?s:.)/"
    if len(lexeme) == 1 or lexeme[0] not in '"[!<':
        raise _invalid(f"{lexeme!r} is out of place, or is never closed")
    if lexeme[0] == '"':
        characters = [_one_of(_regex_range(each, each)) for each in _CHARACTER.findall(lexeme[1:-1])]
        return f"({' '.join(characters)})" if characters else '""'
    if lexeme[0] == "[":
        return _translate_class(lexeme[1:-1])
    name = lexeme.removeprefix("!")
    token = token_named(name)
    if token is None:
        raise _invalid(f"{name:.60} is not one of this model's tokens")
    return f"<[^{token}]>" if lexeme.startswith("!") else f"<[{token}]>"


def _translate_class(text: str) -> str:
    characters, body = _CHARACTER.findall(text.removeprefix("^")), ""
    while characters:
        is_range = characters[1:2] == ["-"] and len(characters) > 2
        body += _regex_range(characters[0], characters[2 if is_range else 0])
        del characters[: 3 if is_range else 1]
    if text.startswith("^"):
        return f"/[^{body}]/" if body else "/(?s:.)/"
    return _one_of(body) if text else '""'


def _one_of(ranges: str) -> str:
    """Returns a regular expression for a character in these ranges. With none, it matches nothing."""
    return f"/[{ranges}]/" if ranges else r"/[^\x{0}-\x{10ffff}]/"


def _regex_range(first: str, last: str) -> str:
    """Returns `first` to `last` as ranges for a regular expression's class, without the surrogates."""
    low, high = _code_point(first), _code_point(last)
    if low > high:
        raise _invalid(f"the range {f'{first}-{last}'!r} runs backwards")
    parts = ((max(low, start), min(high, end)) for start, end in _CODE_POINTS)
    return "".join(f"\\x{{{start:x}}}-\\x{{{end:x}}}" for start, end in parts if start <= end)


def _code_point(character: str) -> int:
    """Returns the code point of a plain character, or of an escape such as `\\n` or `\\u00e9`."""
    return int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character[1:], character[-1]))


def _check_limit(count: int, limit: int, finding: str) -> None:
    if count > limit:
        raise LimitExceeded(f"{finding.format(count)}, and the limit is {limit}. Make it simpler.", "grammar")


def _invalid(why: str) -> InvalidRequest:
    return InvalidRequest(f"The grammar is not valid GBNF: {why}.", "grammar")
