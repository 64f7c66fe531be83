"""The grammar of one tool's arguments, in the notation of its format."""

import json
from dataclasses import dataclass, replace
from threading import Lock

from cachetools import LRUCache, cached

from llamaserve.chat.grammars.lark import Lark, either
from llamaserve.chat.grammars.tags import TaggedArguments
from llamaserve.chat.grammars.values import NoValue, Values
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.schemas.branches import branches, field
from llamaserve.chat.schemas.compiler import digest
from llamaserve.chat.schemas.enforceable import enforceable
from llamaserve.chat.schemas.normal_form import InvalidSchema, Node
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.requests import Tool

# The work that a schema may ask for, chosen by hand.
_BASE_STEPS = 5000
_STEPS_PER_CHARACTER = 30
_CACHED_CHARACTERS = 2**23  # an agent sends the same tools with every request


@dataclass(frozen=True)
class Arguments:
    lark: Lark
    rule: str  # the name of the rule, which starts after the character that opens the arguments
    may_be_empty: bool
    unenforced: str = ""  # what the grammar leaves unenforced, in words


def build_arguments_grammar(tool: Tool, format: CallFormat, is_optional: bool) -> Arguments:
    """Returns the grammar of a tool's arguments, or one for any arguments if its schema can't be used.

    `is_optional` says that the model need not call a tool. Then only a `strict` tool needs a valid schema.
    """
    text = json.dumps({"type": "object", **(tool.parameters or {"properties": {}})})
    try:
        return _build(text, format, is_optional, is_optional and not tool.strict)
    except InvalidSchema as error:
        if tool.strict or not is_optional:
            message = f"The schema of the tool {tool.name!r:.100} is not valid: {error.message}. Correct it."
            raise InvalidRequest(message, "tools") from None
        reason = "it is not a valid schema"
    except (LimitExceeded, RecursionError):
        reason = "it is too intricate for a grammar"
    except NoValue:
        reason = "no arguments fit it"
    anything = _build('{"type": "object"}', format, is_optional, True)
    return replace(anything, unenforced=f"all of it, since {reason}")


def _cached_size(arguments: Arguments) -> int:
    return sum(map(len, arguments.lark.rules.values())) + len(json.dumps(arguments.lark.schemas))


@cached(LRUCache(_CACHED_CHARACTERS, _cached_size), key=lambda text, *rest: (digest(text), *rest), lock=Lock())
def _build(text: str, format: CallFormat, is_optional: bool, allows_extra_keys: bool) -> Arguments:
    """Builds the grammar for a schema that is given as JSON text, which can serve as the cache's key."""
    relaxed = enforceable(json.loads(text))
    lark = Lark(_BASE_STEPS + _STEPS_PER_CHARACTER * len(text))
    root: Node = relaxed.schema
    shapes = [shape for shape in branches(root, root, lark.budget) if shape["type"] == "object"]
    if not shapes:
        raise NoValue
    notation = format.arguments or JSON
    if isinstance(notation, Tags):
        tags = TaggedArguments(lark, Values(lark, root, JSON, allows_extra_keys), notation, format.tail)
        options = [tags.rule(shape, is_optional) for shape in shapes]
    else:
        values = Values(lark, root, notation if notation.quote else JSON, allows_extra_keys)
        options = [values.after_opener(shape, notation) for shape in shapes]
    may_be_empty = any(not field(shape, "required", list) for shape in shapes)
    unenforced = quote_keywords(relaxed.unenforced | lark.unenforced)
    return Arguments(lark, lark.rule(either(options)), may_be_empty, unenforced)


def quote_keywords(keywords: frozenset[str]) -> str:
    return ", ".join(f"`{keyword}`" for keyword in sorted(keywords))
