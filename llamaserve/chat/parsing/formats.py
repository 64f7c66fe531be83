"""How each family of models writes a tool call. The parser, the grammars and detection all read this table."""

from dataclasses import dataclass

from llamaserve.chat.parsing.patterns import call_suffix, first_step, is_tag, words


@dataclass(frozen=True)
class Keywords:
    """Arguments with bare keys, as in `(city="Oslo", days=2)`."""

    open: str
    assign: str
    comma: str
    close: str
    quote: str = ""  # surrounds strings, which then have no escapes; nested objects have bare keys too


JSON = Keywords("{", ":", ",", "}")


@dataclass(frozen=True)
class Tags:
    """Arguments as plain text between tags. A line break next to `$value` stands for just one."""

    argument: str  # a pattern with $key and $value
    also: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallFormat:
    """A call is a pattern with `$name` and `$arguments`, or with `$object`: one JSON object that holds both."""

    name: str
    calls: tuple[str, ...]  # the ways to spell one call, the usual one first
    arguments: Keywords | Tags | None = None  # None is JSON
    before: str = ""  # comes before the first call
    between: str = "\n"
    after: str = ""  # comes after the last call
    object: str = '{"name": "$name", "arguments": $arguments}'  # as a prompt spells it; keys are read in any order
    also: tuple[str, ...] = ()  # forms that are understood, but that a forced call never has

    @property
    def openers(self) -> set[str]:
        """Returns the texts that announce calls. A bare object has none, and counts only at the start of an answer."""
        return set(map(first_step, [self.before] if self.before else self.calls + self.also)) - {"$object"}

    @property
    def tail(self) -> str:
        """Returns the pattern that follows the arguments in the usual form of a call."""
        return call_suffix(self.calls[0])

    @property
    def closers(self) -> set[str]:
        return {word for word in words(f"{self.tail}\n{self.after}") if is_tag(word)}

    @property
    def markers(self) -> set[str]:
        """Returns every literal text in the format's patterns."""
        patterns = [*self.calls, *self.also, self.before, self.between, self.after]
        if isinstance(self.arguments, Tags):
            patterns += [self.arguments.argument, *self.arguments.also]
        elif self.arguments:
            patterns.append(self.arguments.quote)
        return {word for pattern in patterns for word in words(pattern)}


def _json_list_format(name: str, opener: str, closer: str = "", object: str = CallFormat.object) -> CallFormat:
    after = f"\n]\n{closer}".rstrip()
    return CallFormat(name, ("$object",), before=f"{opener}\n[\n", between=",\n", after=after, object=object)


def _key_value_tags(prefix: str = "", suffix: str = "") -> Tags:
    key, value = f"{prefix}arg_key{suffix}", f"{prefix}arg_value{suffix}"
    return Tags(f"<{key}>$key</{key}>\n<{value}>$value</{value}>")


def _invoke_format(name: str, section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    return CallFormat(
        name,
        (f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>',),
        Tags(f'<{prefix}parameter name="$key"{attribute}>$value</{prefix}parameter>'),
        before=f"<{section}>\n",
        after=f"\n</{section}>",
    )


def _deepseek_format(name: str, call: str) -> CallFormat:
    calls = (f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",)
    return CallFormat(name, calls, before="<｜tool▁calls▁begin｜>", after="\n<｜tool▁calls▁end｜>")


GENERIC = CallFormat("generic", ("<tool_call>\n$object\n</tool_call>",), also=("$object", "```json\n$object\n```"))

FORMATS = (
    CallFormat("Hermes", ("<tool_call>\n$object\n</tool_call>",), also=("$object",)),
    CallFormat(
        "Qwen XML",
        ("<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",),
        Tags("<parameter=$key>\n$value\n</parameter>"),
        also=("<function=$name>\n$arguments</function>\n</tool_call>",),
    ),
    CallFormat(
        "Llama 3",
        ("$object", "<|python_tag|>\n$object"),
        between=";\n",
        object='{"name": "$name", "parameters": $arguments}',
    ),
    _json_list_format("Mistral list", "[TOOL_CALLS]"),
    CallFormat("Mistral", ("[TOOL_CALLS]\t$name[ARGS]$arguments", "[TOOL_CALLS]\t$name[CALL_ID]$id[ARGS]$arguments")),
    CallFormat("GLM", ("<tool_call>\n$name\n$arguments</tool_call>",), _key_value_tags()),
    CallFormat("Gemma 4", ("<|tool_call>\tcall:$name$arguments<tool_call|>",), Keywords("{", ":", ",", "}", '<|"|>')),
    _deepseek_format("DeepSeek R1", "function<｜tool▁sep｜>$name\n```json\n$arguments\n```"),
    _deepseek_format("DeepSeek V3.1", "$name<｜tool▁sep｜>$arguments"),
    _invoke_format("DeepSeek V3.2", "｜DSML｜function_calls", "｜DSML｜", ' string="$is_string"'),
    _invoke_format("DeepSeek V4", "｜DSML｜tool_calls", "｜DSML｜", ' string="$is_string"'),
    _json_list_format("Granite 3", "<|tool_call|>"),
    CallFormat(
        "LFM",
        ("$name$arguments",),
        Keywords("(", "=", ", ", ")"),
        before="<|tool_call_start|>\t[",
        between=",\n",
        after="]\t<|tool_call_end|>",
    ),
    CallFormat(
        "harmony",
        (
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name<|message|>$arguments",
            "\nto=functions.$name<|channel|>commentary json<|message|>$arguments",
            "\nto=functions.$name<|channel|>commentary <|constrain|>\njson<|message|>$arguments",
        ),
        between="<|end|><|start|>assistant",
        also=tuple(
            f"{channel}to=functions.$name$header<|message|>$arguments"
            for channel in ("<|channel|>commentary ", "<|channel|>analysis ", "")
        ),
    ),
    CallFormat("Apertus", ('{"$name": $arguments}',), before="<|tools_prefix|>\t[", between=",\n", after="]"),
    _json_list_format("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list_format(
        "Command",
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        '{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
    ),
    _json_list_format("Command R", "Action:\n```json", "```", '{"tool_name": "$name", "parameters": $arguments}'),
    CallFormat("Functionary", ("<function=$name>$arguments</function>",)),
    CallFormat("GigaChat", ("<|function_call|>$object",)),
    CallFormat(
        "Hunyuan",
        ("<tool_call:opensource>$name<tool_sep:opensource>\n$arguments</tool_call:opensource>",),
        _key_value_tags(suffix=":opensource"),
        before="<tool_calls:opensource>\n",
        after="\n</tool_calls:opensource>",
    ),
    CallFormat(
        "K2 Horizon",
        ("<ifm|tool_call>$name\n$arguments</ifm|tool_call>",),
        _key_value_tags(prefix="ifm|"),
        before="<ifm|tool_calls>\n",
        after="\n</ifm|tool_calls>",
    ),
    CallFormat(
        "Kimi K2",
        ("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",),
        before="<|tool_calls_section_begin|>\n",
        after="\n<|tool_calls_section_end|>",
    ),
    CallFormat(
        "Kimi K3",
        ('<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',),
        Tags('<|open|>argument key="$key" type="$id"<|sep|>$value<|close|>argument<|sep|>'),
        before="<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    CallFormat(
        "MiniCPM",
        ('<function name="$name">\n$arguments</function>',),
        Tags('<param name="$key">$value</param>', also=('<param name="$key"><![CDATA[$value]]></param>',)),
    ),
    CallFormat("MiniMax M1", ("$object",), before="<tool_calls>\n", after="\n</tool_calls>"),
    _invoke_format("MiniMax M2", "minimax:tool_call"),
    CallFormat(
        "Muse",
        (
            '\nto=$id<|message|><atem:function_calls>\n<atem:invoke name="$name">\n'
            "$arguments</atem:invoke>\n</atem:function_calls>",
        ),
        Tags('<atem:parameter name="$key">$value</atem:parameter>'),
        between="<|eom|><|start|>assistant",
    ),
    _json_list_format("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    CallFormat(
        "Seed",
        ("<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",),
        Tags("<parameter=$key>$value</parameter>"),
    ),
    CallFormat(
        "Solar",
        ("<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",),
        before="<|tool_calls|>",
    ),
)
