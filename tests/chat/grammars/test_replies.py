import json
import random

import jsonschema
import llguidance
import pytest

from llamaserve.chat.grammars.replies import chat_constraint
from llamaserve.chat.parsing.parser import ReplyShape
from llamaserve.chat.rendering.tool_prompt import write_calls
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Grammar
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall
from tests.support.replies import FORMAT, parse_pieces

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
    "additionalProperties": False,
}
PLAN = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c/]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "mode": {"anyOf": [{"enum": ["bus", "bus stop", 3]}, {"type": "null"}]},
        "name": {"type": "string", "minLength": 1, "maxLength": 3},
        "stops": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        "tree": {"$ref": "#/$defs/tree"},
        "when": {"$ref": "#/properties/days"},
    },
    "required": ["days", "name"],
    "$defs": {"tree": TREE},
}
TOOLS = (Tool("plan", "", PLAN), Tool("plan_nothing", "", {}))
GOOD = {"code": "a/", "days": 2, "mode": "bus", "name": "Ås", "stops": [True], "tree": {"kids": [{}]}, "when": 9}
NOTATIONS = ["Hermes", "Qwen XML", "GLM", "Gemma 4", "LFM"]
BYTES = llguidance.LLTokenizer("byte")


def matcher(format, tools=TOOLS, lead="", **options):
    request = ChatRequest(tools=tools, **{"messages": (), "tool_choice": "required", **options})
    grammar = chat_constraint(request, FORMAT[format], lead).grammar
    schemas = [{"name": name, "json_schema": schema} for name, schema in grammar.schemas.items()]
    compiled = llguidance.LLMatcher(
        BYTES, json.dumps({"grammars": [{"lark_grammar": grammar.lark}, *schemas]}), log_level=0
    )
    assert not compiled.is_error(), compiled.get_error()
    return compiled


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def written(format, *calls):
    calls = [ToolCall("1", name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    return write_calls(FORMAT[format], calls)


def wander(matcher, rng):
    """A random text of the grammar."""
    text = bytearray()
    while not matcher.is_accepting():
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        token = rng.choice([byte for byte in allowed if byte < 128] or allowed)
        assert matcher.consume_token(token)
        text.append(token)
    return text.decode()


@pytest.mark.parametrize("format", FORMAT)
def test_accepts_calls_that_fit(format):
    assert accepts(matcher(format), written(format, ("plan", GOOD), ("plan_nothing", {})))


@pytest.mark.parametrize("format", FORMAT)
def test_all_that_it_allows_parses_to_a_call_that_fits(format):
    start, rng = matcher(format, required_tool="plan"), random.Random(0)
    for _ in range(10):
        text = wander(start.deep_copy(), rng)
        parsed = parse_pieces(ReplyShape(format=FORMAT[format], tools={"plan": PLAN}, grammar=Grammar()), [text])
        assert (parsed.text, len(parsed.calls)) == ("", 1), text
        jsonschema.validate(parsed.calls[0][1], PLAN)


@pytest.mark.parametrize("format", NOTATIONS)
def test_refuses_arguments_that_do_not_fit(format):
    grammar = matcher(format)
    changes = [{"days": 10}, {"code": "ad"}, {"mode": "car"}, {"stops": []}, {"tree": {"kids": 1}}, {"when": 0}]
    for arguments in [{"name": "a"}, GOOD | {"zone": 1}, *(GOOD | change for change in changes)]:
        assert not accepts(grammar, written(format, ("plan", arguments))), arguments


@pytest.mark.parametrize("format", NOTATIONS)
def test_an_argument_without_a_schema_takes_any_value(format):
    grammar = matcher(format, (Tool("set", "", {"required": ["value"]}),))
    for value in ("free\ntext", 1.5, None, [{"a": [True]}]):
        assert accepts(grammar, written(format, ("set", {"value": value}))), value


def test_a_named_tool_is_called_once():
    grammar, call = matcher("Hermes", required_tool="plan_nothing"), ("plan_nothing", {})
    assert accepts(grammar, written("Hermes", call))
    assert not accepts(grammar, written("Hermes", call, call))
    assert not accepts(grammar, written("Hermes", ("plan", GOOD)))


def test_parallel_calls_can_be_turned_off():
    assert not accepts(matcher("Hermes", most_calls=1), written("Hermes", ("plan", GOOD), ("plan", GOOD)))


@pytest.mark.parametrize("format", FORMAT)
def test_keys_may_come_in_any_order_but_only_once(format):
    grammar, backwards = matcher(format), dict(reversed(GOOD.items()))
    assert accepts(grammar, written(format, ("plan", backwards)))
    assert not accepts(grammar, written(format, ("plan", backwards)).replace("when", "days"))


@pytest.mark.parametrize(("strict", "allowed"), [(False, True), (True, False)])
def test_an_undeclared_key_may_follow_the_required_ones_of_a_tool_that_is_not_strict(strict, allowed):
    grammar = matcher("Mistral", (Tool("plan", "", PLAN, strict),), tool_choice="auto")
    assert accepts(grammar, written("Mistral", ("plan", GOOD | {"zone": 1}))) is allowed
    assert not accepts(grammar, written("Mistral", ("plan", {"properties": GOOD} | GOOD)))


@pytest.mark.parametrize("format", ["Qwen XML", "Gemma 4"])
def test_a_string_without_quotes_follows_its_format(format):
    grammar = matcher(format, (Tool("set", "", {"properties": {"day": {"type": "string", "format": "date"}}}),))
    assert accepts(grammar, written(format, ("set", {"day": "2031-02-28"})))
    assert not accepts(grammar, written(format, ("set", {"day": "2031-02-31"})))


def notices(parameters, strict=False, **options):
    request = ChatRequest(messages=(), tools=(Tool("set", "", parameters, strict),), **options)
    return " ".join(notice.message for notice in chat_constraint(request, FORMAT["GLM"]).notices)


def test_a_reference_out_of_the_schema_is_named():
    assert "for the tool 'set', `$ref`" in notices({"properties": {"a": {"$ref": "other.json"}}})


def test_a_schema_that_multiplies_is_left_to_the_parser():
    levels = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)} | {"60": {"type": "null"}}
    assert "too intricate" in notices({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels})


def test_an_invalid_schema_is_refused_only_where_a_call_must_fit_it():
    invalid = {"properties": {"a": {"type": "str"}}}
    assert "not a valid schema" in notices(invalid)
    for options in ({"strict": True}, {"tool_choice": "required"}):
        with pytest.raises(InvalidRequest, match=r"'set' is not valid: at properties/a/type"):
            notices(invalid, **options)


@pytest.mark.parametrize(
    ("results", "guard", "allowed"), [("aaa", None, False), ("aab", None, True), ("aaa", False, True)]
)
def test_a_call_that_keeps_getting_one_result_gives_way_to_the_other_tools(results, guard, allowed):
    call = Message("assistant", calls=(ToolCall("1", "plan_nothing", "{}"),))
    messages = tuple(message for result in results for message in (call, Message("tool", result)))
    grammar = matcher("Hermes", messages=messages, loop_guard=guard)
    assert accepts(grammar, written("Hermes", ("plan_nothing", {}))) is allowed
    assert accepts(grammar, written("Hermes", ("plan", GOOD)))
