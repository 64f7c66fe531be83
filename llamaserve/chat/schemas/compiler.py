"""Asks llguidance what it can compile. This needs no model."""

import hashlib
import json
from threading import Lock

import llguidance
from cachetools import LRUCache, cached

from llamaserve.core.requests import JsonSchema

# With no free whitespace, keys and punctuation are forced and cost no steps, and a reply can't pad itself for ever.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_ANY_SPACING = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}


def styled(schema: JsonSchema, any_spacing: bool = False) -> JsonSchema:
    """Returns the schema with the options that tell llguidance how to space the JSON."""
    style = _ANY_SPACING if any_spacing else _STYLE
    return {**schema, "x-guidance": {**style, "json_allow_general_unicode_escapes": True}}


def compiles(schema: JsonSchema) -> bool:
    return _is_valid(json.dumps({"grammars": [{"json_schema": styled(schema)}]}))


def terminal_compiles(terminal: str) -> bool:
    return _is_valid(f"start: TEXT\nTEXT: {terminal}")


def matches_nothing(terminal: str) -> bool:
    """Returns whether a Lark terminal compiles, and no text at all can match it."""
    if not terminal_compiles(terminal):
        return False
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: TEXT\nTEXT: {terminal}", log_level=0)
    return not any(matcher.compute_logit_bias()[:255]) and not matcher.is_accepting()


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


@cached(LRUCache(4096), key=digest, lock=Lock())
def _is_valid(grammar: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar(grammar)
