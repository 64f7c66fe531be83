"""Lets a grammar take an object's keys in any order. A rule's parameter has a bit for each key written so far."""

from dataclasses import dataclass

from llamaserve.chat.grammars.lark import Lark
from llamaserve.chat.schemas.branches import branches, field
from llamaserve.chat.schemas.normal_form import Node
from llamaserve.core.requests import JsonSchema

_BITS = 64
_ALWAYS = "ge(_, 0x0)"  # llguidance refuses a rule whose conditions all ignore its parameter


@dataclass(frozen=True)
class MemberRule:
    key: str | None  # None stands for any key that is not declared
    branches: list[JsonSchema]
    is_required: bool
    condition: str  # under which it may come next
    update: str  # the parameter after it


@dataclass(frozen=True)
class Members:
    each: list[MemberRule]
    may_end: str  # the condition under which the object may close

    @property
    def declared(self) -> list[str]:
        return [member.key for member in self.each if member.key is not None]


def build_member_rules(shape: JsonSchema, root: Node, lark: Lark, allows_extra_keys: bool) -> Members:
    """Returns when each key of an object may come, and when the object may end.

    `allows_extra_keys` allows undeclared keys where the schema does not mention them. Small models invent such keys.
    """
    declared = field(shape, "properties", dict)
    others = shape.get("additionalProperties", allows_extra_keys or "properties" not in shape)
    if "patternProperties" in shape:
        others = True
    required = dict.fromkeys(field(shape, "required", list))
    schemas = {key: declared.get(key, shape.get("additionalProperties", True)) for key in [*required, *declared]}
    may_end = f"is_ones([0:{min(len(required), _BITS)}])" if required else _ALWAYS
    each = []
    for bit, (key, schema) in enumerate(schemas.items()):
        found = list(branches(schema, root, lark.budget))
        if found:
            each.append(MemberRule(key, found, key in required, *_condition_and_update(bit)))
    found = list(branches(others, root, lark.budget))
    if found:
        # In front of the declared keys, an undeclared one is nearly always a wrong name or a wrapper around them.
        after_declared = may_end if required or not each or "additionalProperties" in shape else "ne(_, 0x0)"
        each.append(MemberRule(None, found, False, after_declared, "_"))
    if len(required) > _BITS:
        lark.unenforced.add("required")
    return Members(each, may_end)


def _condition_and_update(bit: int) -> tuple[str, str]:
    return (f"bit_clear({bit})", f"set_bit({bit})") if bit < _BITS else (_ALWAYS, "_")
