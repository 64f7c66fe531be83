"""The grammar of tool calls, and the regexes by which the worker sees that one has begun."""

from collections.abc import Iterable, Mapping

from llamaserve.chat.grammars.arguments import Arguments
from llamaserve.chat.grammars.lark import BLANK, SPACE, Lark, either, escape_regex, expression, one_of, terminal
from llamaserve.chat.grammars.values import constant_regex
from llamaserve.chat.parsing.calls import ARGUMENT_KEYS, IGNORED_KEYS, NAME_KEYS
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.parsing.patterns import GAP, call_suffix, first_step, is_tag
from llamaserve.core.jobs import Grammar, Triggers

_COMMA = f'{SPACE} "," {SPACE}'
_CALL_FOLLOWS = r"(?:[ \t]*[\r\n\[{<]|[A-Za-z0-9_])"  # after a tag. A blank or punctuation means that it was quoted.


def _key_regex(names: Iterable[str]) -> str:
    return f"{one_of(map(constant_regex, names))}{BLANK}:{BLANK}"


_IGNORED_MEMBER = f'{_key_regex(IGNORED_KEYS)}(?:"[A-Za-z0-9_-]{{1,40}}"|0|[1-9][0-9]{{0,8}})'


def optional_calls(format: CallFormat, tools: Mapping[str, Arguments], most: int | None) -> Grammar:
    """Returns a lazy grammar: it holds one call, to the end of its arguments, wherever the model begins one."""
    lark = _merge_rules(tools)
    call = _call_rule(lark, format, format.calls + format.also, tools, closed=False)
    source = lark.source(f"({terminal(format.before)} {SPACE})? {call}")
    return Grammar(source, lark.schemas, is_calls=True, triggers=_triggers(format, tools, most))


def required_calls(format: CallFormat, tools: Mapping[str, Arguments], most: int | None) -> Grammar:
    """Returns the grammar of a reply that is nothing but calls: at least one, and at most `most`."""
    lark = _merge_rules(tools)
    call = _call_rule(lark, format, format.calls, tools, closed=True)
    count = "*" if most is None else f"{{0,{most - 1}}}"
    more = "" if most == 1 else f"{SPACE} ({terminal(format.between)} {SPACE} {call} {SPACE}){count}"
    after = f"{SPACE} {terminal(format.after)}" if format.after else ""
    source = lark.source(f"{SPACE} {terminal(format.before)} {SPACE} {call} {more} {after}")
    return Grammar(source, lark.schemas, is_calls=True)


def _merge_rules(tools: Mapping[str, Arguments]) -> Lark:
    lark = Lark()
    for arguments in tools.values():
        lark.rules |= arguments.lark.rules
        lark.schemas |= arguments.lark.schemas
    return lark


def _call_rule(
    lark: Lark, format: CallFormat, patterns: Iterable[str], tools: Mapping[str, Arguments], closed: bool
) -> str:
    """Adds the rule for one call of any tool, and returns its name. A `closed` call includes its closing tags."""
    notation = format.arguments or JSON
    opener = "<" if isinstance(notation, Tags) else notation.open
    options = []
    for pattern in patterns:
        if "$object" in pattern:
            head, tail = pattern.split("$object")
            rest = f'{SPACE} "{{" {SPACE} {_object_rule(lark, tools, closed)}'
        else:
            head, after_name = pattern.split("$name")
            middle, tail = after_name.split("$arguments")
            tail = tail.removeprefix(first_step(tail)) if isinstance(notation, Tags) else tail
            to_arguments = f"/{expression(middle.rstrip(GAP) + GAP + opener)}/"
            rest = lark.rule(
                either(f"/{escape_regex(name)}/ {to_arguments} {each.rule}" for name, each in tools.items())
            )
            rest = f"{SPACE} {rest}" if head.endswith(GAP) else rest
        options.append(f"{terminal(head)} {rest} " + (f"{SPACE} {terminal(tail)}" if closed and tail else ""))
    return lark.rule(either(options))


def _object_rule(lark: Lark, tools: Mapping[str, Arguments], closed: bool) -> str:
    """Returns the grammar of a call's JSON object, from after its brace. Name and arguments come in either order."""
    ignored = f"(/{_IGNORED_MEMBER}/ {_COMMA}){{0,2}}"
    name_key = f"/{_key_regex(NAME_KEYS)}/"
    arguments_key = f'/{_key_regex(ARGUMENT_KEYS)}/ "{{"'
    end = lark.rule(f'({_COMMA} /{_IGNORED_MEMBER}/)? {SPACE} "}}"')
    to_arguments = lark.rule(f"{_COMMA} {ignored} {arguments_key}")
    name_first, name_last = [], []
    for name, each in tools.items():
        quoted_name = f"/{constant_regex(name)}/"
        name_first.append(f"{quoted_name} {to_arguments} {each.rule} {end if closed else ''}")
        if each.may_be_empty:
            name_first.append(f"{quoted_name} {end}")
        name_last.append(f"{each.rule} {_COMMA} {name_key} {quoted_name} {end if closed else ''}")
    orders = f"{name_key} {lark.rule(either(name_first))} | {arguments_key} {lark.rule(either(name_last))}"
    return f"{ignored} {lark.rule(orders)}"


def _triggers(format: CallFormat, tools: Iterable[str], most: int | None) -> Triggers:
    """Returns the regexes that match where a reply's first call begins, and where each later one does."""
    names = one_of(map(escape_regex, tools))
    named = rf"{_key_regex(NAME_KEYS)}[\"']{names}[\"']{BLANK}(?:\}}|,{BLANK}{_key_regex(ARGUMENT_KEYS)})"
    slots = {"name": names, "object": rf"\{{{BLANK}(?:{_IGNORED_MEMBER}{BLANK},{BLANK})*{named}"}

    def start_regex(pattern: str) -> str:
        """Returns the regex of a call's start: its tag and then anything but prose, or else all up to a tool's name."""
        opener = first_step(pattern)
        if is_tag(opener):
            return escape_regex(opener) + _CALL_FOLLOWS
        head, slot, _ = pattern.strip(GAP).partition("$object" if "$object" in pattern else "$name")
        return expression(head + slot, **slots)

    patterns = format.calls + format.also
    anywhere = [
        start_regex(format.before + each) for each in patterns if format.before or first_step(each) != "$object"
    ]
    first = [f"(?={one_of(anywhere)})"] if anywhere else []
    has_bare_objects = not format.before and "$object" in patterns
    bare = [rf"\A\s*(?={slots['object']})"] if has_bare_objects else []  # only at the start of the answer
    # A call's grammar ends with its arguments, so the closing tags come before the next call of a run.
    tails = one_of(expression(call_suffix(each)) for each in patterns)
    closing = rf"[^<\[{{]{{0,60}}?(?:{tails}|<[^<>]{{1,40}}>)?\s*(?:{expression(format.between)})?\s*"
    another = one_of(r"\{" if each == "$object" and format.before else start_regex(each) for each in patterns)
    return Triggers(first="|".join(first + bare), later="|".join([rf"\A{closing}(?={another})", *first]), most=most)
