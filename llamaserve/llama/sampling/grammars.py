"""Writes a job's grammar in llguidance's terms."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.jobs import Grammar, ThinkingBlock

# With no free whitespace, keys and punctuation are forced and cost no steps, and a reply can't pad itself for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# llguidance's time grows with the square of these, and other replies would wait for it.
MOST_RULES = 1000
MOST_REPEATS = 2000
_REPEAT = re.compile(r"[?*{]")


def grammar_source(grammar: Grammar, thinking: ThinkingBlock | None) -> str:
    """The whole reply first, then the parts that it refers to by name."""
    options = '%llguidance {"no_forcing": true}\n' if grammar.any_split else ""
    parts: list[dict[str, Any]] = [
        {"lark_grammar": options + _reply(_literal(grammar.lead) if grammar.lead else "", thinking)},
        {"name": "whole_answer", "lark_grammar": _from_gbnf(grammar.gbnf) if grammar.gbnf else grammar.lark},
    ]
    for name, schema in grammar.schemas.items():
        _check_patterns(schema)
        parts.append({"name": name, "json_schema": {**schema, "x-guidance": _JSON_STYLE}})
    return json.dumps({"grammars": parts})


def _reply(lead: str, thinking: ThinkingBlock | None) -> str:
    if not thinking:
        return f"start: {lead} @whole_answer"
    block = "thought GAP?" if thinking.starts_inside else f"({_literal(thinking.opener)} thought GAP?)?"
    return f"""start: {block} {lead} @whole_answer
thought[lazy]: /(?s:.*)/ {_literal(thinking.closer)}
GAP: /\\n{{1,4}}| /"""


def _from_gbnf(gbnf: str) -> str:
    _check(gbnf.count("::="), MOST_RULES, "rules", "The grammar")
    for rule in gbnf.split("::="):
        _check_repeats(rule, "A rule of the grammar")
    try:
        return gbnf_to_lark(gbnf)
    except Exception as error:  # the converter raises plain exceptions of many types
        raise InvalidRequest(f"The grammar is not valid GBNF: {error}", "grammar") from None


def _check_patterns(node: object) -> None:
    if isinstance(node, Mapping):
        for key, value in node.items():
            _check_repeats(value if key == "pattern" and isinstance(value, str) else key, "A `pattern` of the schema")
            _check_patterns(value)
    elif isinstance(node, list | tuple):
        for item in node:
            _check_patterns(item)


def _check_repeats(text: str, subject: str) -> None:
    _check(len(_REPEAT.findall(text)), MOST_REPEATS, "optional or repeated parts", subject)


def _check(count: int, limit: int, what: str, subject: str) -> None:
    if count > limit:
        raise LimitExceeded(f"{subject} has {count} {what}, and the limit is {limit}. Make it simpler.")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
