import pytest

from llamaserve.chat.presets import apply_presets
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message

ASKED, OWN = Message("user", "Hi"), Message("developer", "Be long.")


def applied(keys, **fields):
    return apply_presets(ChatRequest(**{"messages": (ASKED,)} | fields), ModelSpec(name="m", **keys))


def test_the_system_prompt_is_for_conversations_without_one_and_examples_follow_it():
    keys = {"system": "Be brief.", "examples": (example := Message("assistant", "Arr."),)}
    assert applied(keys).messages == (Message("system", "Be brief."), example, ASKED)
    assert applied(keys, messages=(OWN, ASKED)).messages == (OWN, example, ASKED)


@pytest.mark.parametrize("blank", [Message("system"), Message("system", " \n"), Message("developer")])
def test_a_blank_system_message_does_not_replace_the_preset(blank):
    assert applied({"system": "Be brief."}, messages=(blank, ASKED)).messages == (Message("system", "Be brief."), ASKED)
    assert applied({"system": "Be brief."}, messages=(blank, OWN, ASKED)).messages == (OWN, ASKED)
    assert applied({}, messages=(blank, ASKED)).messages == (blank, ASKED)


@pytest.mark.parametrize(
    ("thinking", "field", "value"),
    [
        ("off", "template_variables", {"enable_thinking": False}),
        ("low", "reasoning_effort", "low"),
        (9, "reasoning_budget", 9),
    ],
)
def test_thinking_applies_only_to_a_request_that_says_nothing(thinking, field, value):
    assert getattr(applied({"thinking": thinking}), field) == value
    for said in ({"reasoning_effort": "high"}, {"reasoning_budget": 50}, {"template_variables": {"thinking": True}}):
        assert applied({"thinking": thinking}, **said) == applied({}, **said)


def test_the_request_wins_over_template_variables_in_any_spelling():
    keys = {"template_vars": {"a": 1, "b": 1, "enable_thinking": False}}
    assert applied(keys, template_variables={"b": 2}).template_variables == {"a": 1, "b": 2, "enable_thinking": False}
    assert applied(keys, reasoning_effort="high").template_variables == {"a": 1, "b": 1}
