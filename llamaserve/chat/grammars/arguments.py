"""The grammar of one tool's arguments, in the notation of its format."""

import json
from dataclasses import dataclass
from threading import Lock

from cachetools import LRUCache, cached

from llamaserve.chat.grammars.lark import Lark, either
from llamaserve.chat.grammars.members import members_of
from llamaserve.chat.grammars.tags import TaggedArguments
from llamaserve.chat.grammars.values import NoValue, Values
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.schemas.branches import branches, field
from llamaserve.chat.schemas.compiler import digest
from llamaserve.chat.schemas.enforceable import enforceable
from llamaserve.chat.schemas.normal_form import InvalidSchema, Node
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.requests import Tool

_BASE_STEPS, _STEPS_A_CHARACTER = 5000, 30
_CACHED_CHARACTERS = 2**23  # an agent sends the same tools with every request


@dataclass(frozen=True)
class Arguments:
    lark: Lark
    rule: str  # from after the character that opens them
    may_be_empty: bool
    gap: str = ""  # what the grammar leaves unenforced, in words


def arguments_of(tool: Tool, format: CallFormat, is_optional: bool) -> Arguments:
    """An optional call is the model's own idea, and there only a `strict` tool needs a valid schema."""
    text = json.dumps({"type": "object", **(tool.parameters or {"properties": {}})})
    try:
        return _built(text, format, is_optional, is_optional and not tool.strict)
    except InvalidSchema as error:
        if tool.strict or not is_optional:
            message = f"The schema of the tool {tool.name!r:.100} is not valid: {error.message}. Correct it."
            raise InvalidRequest(message, "tools") from None
        return _unconstrained(format, is_optional, "all of it, since it is not a valid schema")
    except (LimitExceeded, RecursionError):
        return _unconstrained(format, is_optional, "all of it, since it is too intricate for a grammar")
    except NoValue:
        return _unconstrained(format, is_optional, "all of it, since no arguments fit it")


def _unconstrained(format: CallFormat, is_optional: bool, gap: str) -> Arguments:
    anything = _built('{"type": "object"}', format, is_optional, True)
    return Arguments(anything.lark, anything.rule, True, gap)


def _size(arguments: Arguments) -> int:
    return sum(map(len, arguments.lark.rules.values())) + len(json.dumps(arguments.lark.schemas))


@cached(LRUCache(_CACHED_CHARACTERS, _size), key=lambda text, *rest: (digest(text), *rest), lock=Lock())
def _built(text: str, format: CallFormat, is_optional: bool, is_open: bool) -> Arguments:
    relaxed, lark = enforceable(json.loads(text)), Lark(_BASE_STEPS + _STEPS_A_CHARACTER * len(text))
    root: Node = relaxed.schema
    shapes = [shape for shape in branches(root, root, lark.budget) if shape["type"] == "object"]
    if not shapes:
        raise NoValue
    notation = format.arguments or JSON
    if isinstance(notation, Tags):
        tags = TaggedArguments(lark, Values(lark, root, JSON, is_open), notation, format.tail)
        options = [tags.rule(shape, members_of(shape, root, lark, is_open), is_optional) for shape in shapes]
    else:
        values = Values(lark, root, notation if notation.quote else JSON, is_open)
        options = [values.after_opener(shape, notation) for shape in shapes]
    may_be_empty = any(not field(shape, "required", list) for shape in shapes)
    return Arguments(lark, lark.rule(either(options)), may_be_empty, in_words(relaxed.unenforced | lark.unenforced))


def in_words(keywords: frozenset[str]) -> str:
    return ", ".join(f"`{keyword}`" for keyword in sorted(keywords))
