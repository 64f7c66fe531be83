"""The grammar of a whole reply."""

from llamaserve.chat.grammars.arguments import arguments_rule
from llamaserve.chat.grammars.lark import Lark, either, literal, spell
from llamaserve.chat.parsing.formats import CallFormat
from llamaserve.chat.parsing.patterns import fill
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Grammar
from llamaserve.core.requests import ChatRequest, Generation


def answer_grammar(request: Generation, lead: str = "") -> Grammar | None:
    if request.gbnf and request.schema is not None:
        raise InvalidRequest("A reply can't follow both a grammar and a JSON schema. Send only one.", "grammar")
    if request.gbnf:
        return Grammar(gbnf=request.gbnf, lead=lead)
    return None if request.schema is None else Grammar("start: @answer", {"answer": request.schema}, lead=lead)


def chat_grammar(request: ChatRequest, format: CallFormat, lead: str) -> Grammar | None:
    """With tools and a schema, a reply is either calls or an answer that fits the schema."""
    answer = answer_grammar(request, lead)
    required = request.tool_choice == "required"
    if not request.tools or request.tool_choice == "none" or not (required or answer):
        return answer
    if request.gbnf:
        raise InvalidRequest(
            'A grammar leaves no room for tool calls. Drop it, or send `tool_choice: "none"`.', "grammar"
        )
    lark = Lark()
    start = _calls(lark, request, format)
    if not required and request.schema is not None:
        start = f"{start} | {literal(lead)} {lark.schema(request.schema)}"
    return lark.grammar(start)


def _calls(lark: Lark, request: ChatRequest, format: CallFormat) -> str:
    spellings = [fill(call, object=format.object) for call in format.calls]
    options = []
    for tool in request.tools:
        if request.required_tool in (None, tool.name):
            arguments = {"$arguments": arguments_rule(lark, tool.parameters, format.arguments)}
            options += [spell(spelling, {"$name": tool.name}, arguments) for spelling in spellings]
    call = lark.rule(either(options))
    more = f"({spell(format.between)} {call})*" if request.parallel_calls and not request.required_tool else ""
    return f"{spell(format.before)} {call} {more} {spell(format.after)}"
