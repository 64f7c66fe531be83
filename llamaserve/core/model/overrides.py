"""Kept apart from `spec`, so that the command line can parse its flags without importing pydantic."""

from typing import NamedTuple


class Override(NamedTuple):
    """A catalog key that is given outside the catalog, as by `--set`."""

    key: str
    text: str
    source: str = "overrides"  # shown where a line of the catalog would be
