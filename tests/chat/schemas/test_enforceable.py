import json

import llguidance
import pytest

from llamaserve.chat.schemas.compiler import styled
from llamaserve.chat.schemas.enforceable import enforceable
from llamaserve.chat.schemas.normal_form import InvalidSchema
from llamaserve.chat.schemas.validation import mismatch

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": WHOLE}


PETS = {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tagged("a"), "b": tagged("b")}}
PAIR = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}


def allows(schema, value):
    source = json.dumps({"grammars": [{"json_schema": styled(schema)}]})
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (keyed(TEXT), {"a": 1}, {"a": "1"}),
        (keyed({"enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
        (keyed({"pattern": "^k[0-9]$"}), {"k1": 1}, {"k": 1}),
        (keyed({"maxLength": 2}), {"ab": 1}, {"abc": 1}),
        (keyed({"format": "date"}), {"2031-01-02": 1}, {"today": 1}),
        (PETS | {"discriminator": {"propertyName": "kind"}}, {"kind": "b"}, {"kind": "c"}),
        ({"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}, ["a", 1], ["a", 1, 2]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        (TEXT | {"nullable": True, "x-order": 1, "deprecated": True}, None, 1),
        (WHOLE | {"format": "int32"}, 1, 1.5),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        (PAIR | {"unevaluatedProperties": False}, {"a": 1}, {"c": 1}),
        (PAIR | {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        (PAIR | {"patternProperties": {"^a$": {"minimum": 1}}}, {"a": 1}, {"a": 0}),
        ({"$ref": "#word", "$defs": {"a": TEXT | {"$anchor": "word"}}}, "a", 1),
        ({"$ref": "#/components/a", "components": {"a": TEXT}}, "a", 1),
    ],
)
def test_what_can_be_enforced_is(schema, good, bad):
    result = enforceable(schema)
    assert (result.unenforced, allows(result.schema, good), allows(result.schema, bad)) == (set(), True, False)
    assert mismatch(json.dumps(good), schema) is None


@pytest.mark.parametrize(
    ("schema", "keyword", "refused", "caught"),
    [
        ({"type": "array", "items": WHOLE, "uniqueItems": True}, "uniqueItems", ["a"], [1, 1]),
        ({"type": "array", "items": WHOLE, "contains": {"const": 1}}, "contains", ["a"], [2]),
        (TEXT | {"pattern": r"^(?=.*\d)(?!a)[a-z\d]+$"}, "pattern", "B1", "b"),
        (TEXT | {"pattern": r"^(a|b)\1$"}, "pattern", 1, "ab"),
        (TEXT | {"pattern": "^" + "a?" * 3000 + "$"}, "pattern", 1, "b"),
        ({"oneOf": [WHOLE, {"type": "number", "minimum": 0}]}, "oneOf", "a", 1),
        (WHOLE | {"not": {"const": 3}}, "not", "a", 3),
        (PAIR | {"minProperties": 2}, "minProperties", {"a": "1"}, {"a": 1}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_rest_is_named_and_checked_afterwards(schema, keyword, refused, caught):
    result = enforceable(schema)
    assert (result.unenforced, allows(result.schema, refused), allows(result.schema, caught)) == (
        {keyword},
        False,
        True,
    )
    assert keyword in mismatch(json.dumps(caught), schema)


def test_an_unknown_format_costs_no_known_one():
    result = enforceable({"properties": {"a": TEXT | {"format": "colour"}, "b": TEXT | {"format": "date"}}})
    assert result.unenforced == {"format"} and not allows(result.schema, {"b": "soon"})


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "hiccup"}, "hiccup"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"properties": {"a": "string"}}, "properties/a"),
        ({"required": "a"}, "required"),
        (TEXT | {"pattern": "("}, "pattern"),
        ({"oneOf": [{"required": [[]]}, 3]}, "oneOf"),
    ],
)
def test_an_invalid_schema_is_refused_by_name(schema, named):
    with pytest.raises(InvalidSchema, match=named):
        enforceable(schema)


def test_a_pattern_that_backtracks_for_ever_is_stopped():
    assert "too long" in mismatch(json.dumps("a" * 200 + "!"), {"pattern": r"^(a|aa)+\1(?=b)$"})
