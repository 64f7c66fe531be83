"""The grammar of tool calls, and the signs that one has begun."""

from collections.abc import Iterable, Mapping

from llamaserve.chat.grammars.arguments import Arguments
from llamaserve.chat.grammars.lark import BLANK, SPACE, Lark, either, exactly, expression, one_of, terminal
from llamaserve.chat.grammars.values import spellings
from llamaserve.chat.parsing.calls import ARGUMENT_KEYS, IDLE_KEYS, NAME_KEYS
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.parsing.patterns import GAP, first_step, is_tag, tail_of
from llamaserve.core.jobs import Grammar, Triggers

_COMMA = f'{SPACE} "," {SPACE}'
_CALL_FOLLOWS = r"(?:[ \t]*[\r\n\[{<]|[A-Za-z0-9_])"  # after a tag. A blank or punctuation means that it was quoted.


def _key(names: Iterable[str]) -> str:
    return f"{one_of(map(spellings, names))}{BLANK}:{BLANK}"


_IDLE = f'{_key(IDLE_KEYS)}(?:"[A-Za-z0-9_-]{{1,40}}"|0|[1-9][0-9]{{0,8}})'


def optional_calls(format: CallFormat, tools: Mapping[str, Arguments], most: int | None) -> Grammar:
    """One call, up to the end of its arguments. It applies wherever the model begins one."""
    lark = _lark_of(tools)
    call = _call(lark, format, format.calls + format.also, tools, closed=False)
    source = lark.source(f"({terminal(format.before)} {SPACE})? {call}")
    return Grammar(source, lark.schemas, is_calls=True, triggers=_triggers(format, tools, most))


def required_calls(format: CallFormat, tools: Mapping[str, Arguments], most: int | None) -> Grammar:
    lark = _lark_of(tools)
    call = _call(lark, format, format.calls, tools, closed=True)
    count = "*" if most is None else f"{{0,{most - 1}}}"
    more = "" if most == 1 else f"{SPACE} ({terminal(format.between)} {SPACE} {call} {SPACE}){count}"
    after = f"{SPACE} {terminal(format.after)}" if format.after else ""
    source = lark.source(f"{SPACE} {terminal(format.before)} {SPACE} {call} {more} {after}")
    return Grammar(source, lark.schemas, is_calls=True)


def _lark_of(tools: Mapping[str, Arguments]) -> Lark:
    lark = Lark()
    for arguments in tools.values():
        lark.include(arguments.lark)
    return lark


def _call(lark: Lark, format: CallFormat, patterns: Iterable[str], tools: Mapping[str, Arguments], closed: bool) -> str:
    """A `closed` call goes on through its closing tags."""
    notation = format.arguments or JSON
    opener = "<" if isinstance(notation, Tags) else notation.open
    options = []
    for pattern in patterns:
        if "$object" in pattern:
            head, tail = pattern.split("$object")
            rest = f'{SPACE} "{{" {SPACE} {_object(lark, tools, closed)}'
        else:
            head, after_name = pattern.split("$name")
            middle, tail = after_name.split("$arguments")
            tail = tail.removeprefix(first_step(tail)) if isinstance(notation, Tags) else tail
            to_arguments = f"/{expression(middle.rstrip(GAP) + GAP + opener)}/"
            rest = lark.rule(either(f"/{exactly(name)}/ {to_arguments} {each.rule}" for name, each in tools.items()))
            rest = f"{SPACE} {rest}" if head.endswith(GAP) else rest
        options.append(f"{terminal(head)} {rest} " + (f"{SPACE} {terminal(tail)}" if closed and tail else ""))
    return lark.rule(either(options))


def _object(lark: Lark, tools: Mapping[str, Arguments], closed: bool) -> str:
    """The name and the arguments in either order, from after the brace."""
    idle, name_key = f"(/{_IDLE}/ {_COMMA}){{0,2}}", f"/{_key(NAME_KEYS)}/"
    arguments_key = f'/{_key(ARGUMENT_KEYS)}/ "{{"'
    end = lark.rule(f'({_COMMA} /{_IDLE}/)? {SPACE} "}}"')
    to_arguments = lark.rule(f"{_COMMA} {idle} {arguments_key}")
    name_first, name_last = [], []
    for name, each in tools.items():
        spelled = f"/{spellings(name)}/"
        name_first.append(f"{spelled} {to_arguments} {each.rule} {end if closed else ''}")
        name_first += [f"{spelled} {end}"] * each.may_be_empty
        name_last.append(f"{each.rule} {_COMMA} {name_key} {spelled} {end if closed else ''}")
    orders = f"{name_key} {lark.rule(either(name_first))} | {arguments_key} {lark.rule(either(name_last))}"
    return f"{idle} {lark.rule(orders)}"


def _triggers(format: CallFormat, tools: Iterable[str], most: int | None) -> Triggers:
    names = one_of(map(exactly, tools))
    named = rf"{_key(NAME_KEYS)}[\"']{names}[\"']{BLANK}(?:\}}|,{BLANK}{_key(ARGUMENT_KEYS)})"
    slots = {"name": names, "object": rf"\{{{BLANK}(?:{_IDLE}{BLANK},{BLANK})*{named}"}

    def beginning(pattern: str) -> str:
        """After a tag, anything but prose. Ordinary text can look like the rest, up to a tool's name."""
        if is_tag(opener := first_step(pattern)):
            return exactly(opener) + _CALL_FOLLOWS
        head, slot, _ = pattern.strip(GAP).partition("$object" if "$object" in pattern else "$name")
        return expression(head + slot, **slots)

    patterns = format.calls + format.also
    anywhere = [beginning(format.before + each) for each in patterns if format.before or first_step(each) != "$object"]
    bare = [rf"\A\s*(?={slots['object']})"] * (not format.before and "$object" in patterns)
    first = [f"(?={one_of(anywhere)})"] * bool(anywhere)
    # A call's grammar ends with its arguments, so the closing tags come before the next call of a run.
    tails = one_of(expression(tail_of(each)) for each in patterns)
    closing = rf"[^<\[{{]{{0,60}}?(?:{tails}|<[^<>]{{1,40}}>)?\s*(?:{expression(format.between)})?\s*"
    another = one_of(r"\{" if each == "$object" and format.before else beginning(each) for each in patterns)
    return Triggers(first="|".join(first + bare), later="|".join([rf"\A{closing}(?={another})", *first]), most=most)
