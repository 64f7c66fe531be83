"""Comparing and searching runs of tokens."""

from collections.abc import Iterable

_STRIDE = 256


def common_prefix(first: list[int], second: list[int]) -> int:
    limit, length = min(len(first), len(second)), 0
    while length + _STRIDE <= limit and first[length : length + _STRIDE] == second[length : length + _STRIDE]:
        length += _STRIDE
    while length < limit and first[length] == second[length]:
        length += 1
    return length


def searchable(tokens: Iterable[int]) -> str:
    """One character a token, so that str's fast substring search finds runs of tokens."""
    return "".join(map(chr, tokens))
