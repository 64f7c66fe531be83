"""The grammar of a whole reply, and the warnings about what it can't enforce."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.chat.grammars.arguments import build_arguments_grammar, quote_keywords
from llamaserve.chat.grammars.calls import optional_calls, required_calls
from llamaserve.chat.parsing.formats import CallFormat
from llamaserve.chat.schemas.compiler import styled, terminal_compiles
from llamaserve.chat.schemas.enforceable import enforceable
from llamaserve.chat.schemas.normal_form import InvalidSchema
from llamaserve.chat.schemas.regexes import as_terminal, is_too_long
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Grammar
from llamaserve.core.requests import ChatRequest, Generation, JsonSchema, Message

_MAX_NAMED_TOOLS = 10  # in one warning
_LOOP_ROUNDS = 3  # equal calls with equal results that count as a loop; chosen by hand


@dataclass(frozen=True)
class Constraint:
    grammar: Grammar | None = None
    notices: tuple[Notice, ...] = ()
    checked_schema: JsonSchema | None = None  # the answer's, if the grammar alone does not make it fit


def answer_constraint(request: Generation, lead: str = "", written: str = "") -> Constraint:
    """Returns the constraint that a request's GBNF grammar, regex or schema puts on the answer.

    `lead` is a header that the model writes before its answer. `written` is the answer's start, if the client gave one.
    """
    if sum(each is not None for each in (request.gbnf or None, request.regex, request.schema)) > 1:
        raise InvalidRequest("A reply can follow only one grammar, regex or JSON schema. Send only one.", "grammar")
    if request.gbnf:
        return Constraint(Grammar(gbnf=request.gbnf, lead=lead, written=written))
    if request.regex is not None:
        whole = None if is_too_long(request.regex) else as_terminal(f"^{request.regex}$")
        if not whole or not terminal_compiles(whole):
            raise InvalidRequest("The regex is malformed, too long, or has look-around. Send a simpler one.", "regex")
        return Constraint(Grammar(f"start: {whole}", lead=lead, written=written))
    if request.schema is None:
        return Constraint()
    try:
        relaxed = enforceable(request.schema)
    except InvalidSchema as error:
        raise InvalidRequest(f"The schema is not valid: {error.message}. Correct it.", "response_format") from None
    written = re.sub(r"(?s)\A\s+|\A.*?```(?:json)?\s*", "", written)  # the value may stand in a code fence
    grammar = Grammar("start: @answer", {"answer": styled(relaxed.schema, bool(written))}, lead=lead, written=written)
    notices = _unenforced_notices({"the reply": quote_keywords(relaxed.unenforced)})
    needs_check = notices or written.startswith(("{", "["))
    return Constraint(grammar, notices, request.schema if needs_check else None)


def chat_constraint(request: ChatRequest, format: CallFormat, lead: str = "", written: str = "") -> Constraint:
    """Returns the constraint on a chat reply. With tools and a schema, it is either calls or an answer that fits."""
    answer = answer_constraint(request, lead, written)
    if not request.tools or request.tool_choice == "none" or (answer.grammar and written):
        return answer
    if answer.grammar and request.schema is None:
        message = 'A grammar leaves no room for tool calls. Drop it, or send `tool_choice: "none"`.'
        raise InvalidRequest(message, "grammar")
    is_optional = request.tool_choice == "auto"
    callable_tools = [tool for tool in request.tools if request.required_tool in (None, tool.name)]
    tools = {tool.name: build_arguments_grammar(tool, format, is_optional) for tool in callable_tools}
    notices = _unenforced_notices({f"the tool {name!r:.70}": arguments.unenforced for name, arguments in tools.items()})
    if is_optional and not answer.grammar:
        return Constraint(optional_calls(format, tools, request.most_calls), notices)
    # Such a reply can't be plain words, which is how a model would otherwise leave a loop.
    looping = _looping_tool(request.messages) if request.loop_guard is not False else None
    if looping and looping in tools and (is_optional or len(tools) > 1):
        del tools[looping]
        notices += (_loop_notice(looping),)
    if not tools:
        return replace(answer, notices=notices + answer.notices)
    calls = required_calls(format, tools, 1 if request.required_tool else request.most_calls)
    if not is_optional:
        return Constraint(calls, notices)
    # A model that has its result and starts on prose means to answer. Its second choice would be another call.
    has_result = bool(request.messages) and request.messages[-1].role == "tool"
    calls = replace(calls, answer=answer.grammar, prefers_answer=has_result)
    return Constraint(calls, notices + answer.notices, answer.checked_schema)


def _unenforced_notices(gaps: dict[str, str]) -> tuple[Notice, ...]:
    """Returns a warning that lists what is not enforced for each subject, or none if all is enforced."""
    named = [f"for {subject}, {gap}" for subject, gap in gaps.items() if gap]
    if not named:
        return ()
    more = f"; and more for {len(named) - _MAX_NAMED_TOOLS} other tools" if len(named) > _MAX_NAMED_TOOLS else ""
    message = (
        f"A grammar can't enforce these parts of a schema: {'; '.join(named[:_MAX_NAMED_TOOLS])}{more}. "
        "The finished value is checked, as far as it can be, and gets the warning `schema_mismatch` if it fails."
    )
    return (Notice("schema_not_enforced", message),)


def _looping_tool(messages: Sequence[Message]) -> str | None:
    """Returns the tool that the conversation's last turns keep calling with the same arguments and result, if any."""
    rounds = messages[-2 * _LOOP_ROUNDS :]
    if [(m.role, len(m.calls)) for m in rounds] != [("assistant", 1), ("tool", 0)] * _LOOP_ROUNDS:
        return None
    calls = {(m.calls[0].name, "".join(m.calls[0].arguments.split())) for m in rounds[::2]}
    results = {m.content for m in rounds[1::2]}
    return rounds[0].calls[0].name if len(calls) == 1 and len(results) == 1 else None


def _loop_notice(tool: str) -> Notice:
    return Notice(
        "call_loop",
        f"The model has called {tool!r:.70} {_LOOP_ROUNDS} times in a row with the same arguments and the same result, "
        "so this reply may not call it. If the repeats are wanted, set `loop_guard: false` in the request or the "
        "catalog.",
    )
