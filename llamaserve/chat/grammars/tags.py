"""The grammar of arguments that are plain text between tags. It ends a value where `parsing/tags.py` does.

Every rule here starts after the `<` of a tag, since that is what shows the closing tag before it to be real.
"""

from llamaserve.chat.grammars.lark import ANY_TEXT, BLANK, SPACE, Lark, either, escape_regex, expression, one_of
from llamaserve.chat.grammars.values import BARE_KEY, MemberRule, Members, Values, has_limits, raw_string_terminal
from llamaserve.chat.parsing.formats import Tags
from llamaserve.chat.parsing.patterns import GAP, first_step, words
from llamaserve.core.requests import JsonSchema


class TaggedArguments:
    def __init__(self, lark: Lark, values: Values, tags: Tags, tail: str) -> None:
        self._lark = lark
        self._values = values
        self._tail = tail  # what follows the last argument
        head, closer = tags.argument.split("$value")
        self._head = head.removesuffix(GAP)
        self._padding = r"\n" if head.endswith(GAP) else ""
        self._closer = escape_regex(closer.lstrip(GAP))
        self._to_next_tag = f"{self._closer}{BLANK}<"

    def rule(self, shape: JsonSchema, may_break_off: bool) -> str:
        """Adds the rule for all arguments of one object schema, and returns a reference to it.

        With `may_break_off`, the call's own closing tags may stand in for the last value's.
        """
        members = self._values.members(shape)

        def from_a_tag(name: str) -> str:
            text = self._lark.recursive(
                [name], lambda own: self._free_text_rule(own, name, members, may_break_off), "::_"
            )
            options = [
                f"{self._opening_tag(member, branch, members)} {self._value_rule(member, branch, name, text)}"
                for member in members.each
                for branch in member.branches
            ]
            return either([*options, f"/{escape_regex(first_step(self._tail)[1:])}/ %if {members.may_end}"])

        identity = self._values.identity(shape), self._head, self._tail, may_break_off
        return f"{self._lark.recursive(identity, from_a_tag, '::_')}::0x0"

    def _opening_tag(self, member: MemberRule, branch: JsonSchema, members: Members) -> str:
        """Returns the terminal of the tag that opens an argument. An undeclared key may be any but a declared one."""
        if member.key is not None:
            return f"/{self._opening_tag_regex(escape_regex(member.key), branch)}/"
        taken = one_of(map(escape_regex, members.declared or [""]))
        return self._lark.terminal(
            f"/{self._opening_tag_regex(BARE_KEY, branch)}/ & ~/{self._opening_tag_regex(taken, branch)}/"
        )

    def _opening_tag_regex(self, key: str, branch: JsonSchema) -> str:
        return expression(self._head[1:], key=key, is_string=str(branch["type"] == "string").lower())

    def _value_rule(self, member: MemberRule, branch: JsonSchema, next_tag: str, text: str) -> str:
        """Returns the grammar of one argument's value and closing tag, which goes on to the rule `next_tag`."""
        onward = f"::{member.update} %if {member.condition}"
        padding = self._padding
        if branch["type"] != "string":
            return f"{self._non_string_rule(member, branch)} /{self._to_next_tag}/ {next_tag}{onward}"
        if "enum" in branch:
            padding = f"{padding}?" if padding else ""
            choices = one_of(map(escape_regex, branch["enum"]))
            return f"/{padding}{choices}{padding}{self._to_next_tag}/ {next_tag}{onward}"
        if not has_limits(branch):
            return f"{text}{onward}"
        limited = raw_string_terminal(self._lark, branch, self._closer)
        if padding:
            limited = f"/{padding}/ {limited}"
        return f"{self._lark.rule(f'{limited} /{padding}{self._to_next_tag}/', '[lazy]')} {next_tag}{onward}"

    def _non_string_rule(self, member: MemberRule, branch: JsonSchema) -> str:
        value = f"{self._values.any_of([branch])} {SPACE}"
        if any(other["type"] == "string" for other in member.branches):  # which a blank in front would make it
            return f"/{self._padding}/? {value}" if self._padding else value
        # An empty tag stands for null, or for an argument that is left out.
        may_be_empty = branch["type"] == "null" or not member.is_required
        return f"{SPACE} ({value})?" if may_be_empty else f"{SPACE} ({value})"

    def _free_text_rule(self, own: str, next_tag: str, members: Members, may_break_off: bool) -> str:
        """Returns the grammar of any string.

        It ends at its closing tag or, if that is missing, at the next argument.
        """

        def up_to(end: str) -> str:
            return self._lark.rule(f"/{ANY_TEXT}{end}/", "[lazy]")

        options = [f"{up_to(self._to_next_tag)} {next_tag}::_"]
        for member in members.each:
            if member.key is None:
                continue
            for branch in member.branches:
                opener = up_to("<" + self._opening_tag_regex(escape_regex(member.key), branch))
                options.append(f"{opener} {self._value_rule(member, branch, next_tag, own)}")
        if may_break_off:
            tail = expression(self._tail)
            # One closing tag may be part of the text, so it counts only at the very end of the reply.
            end = up_to(tail) if len(words(self._tail)) > 1 else f"/{ANY_TEXT}{tail}{BLANK}/"
            options.append(f"{end} %if {members.may_end}")
        return either(options)
