import pytest

from llamaserve.api.openai.chat import ChatBody
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.sampling import Sampling


def request(**fields):
    return ChatBody.parse({"messages": [{"role": "user", "content": "Hi"}], **fields}).to_request()


def test_only_the_sampling_fields_given_override_the_catalog():
    given = request(temperature="0.8", top_p=None, repetition_penalty=1.1).sampling
    merged = given.over(Sampling(temperature=0.1, top_p=0.5))
    assert (merged.temperature, merged.top_p, merged.repeat_penalty) == (0.8, 0.5, 1.1)


@pytest.mark.parametrize(
    ("fields", "effort", "budget", "variables"),
    [
        ({"reasoning": "auto"}, None, None, {}),
        ({"reasoning": "off"}, None, None, {"enable_thinking": False}),
        ({"reasoning_effort": "low", "reasoning_budget": 0}, "low", 0, {}),
        ({"thinking_budget_tokens": 9, "enable_thinking": True}, None, 9, {"enable_thinking": True}),
        ({"reasoning": {"effort": "high", "max_tokens": 7, "enabled": False}}, "high", 7, {"enable_thinking": False}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, None, {"enable_thinking": False}),
    ],
)
def test_reasoning_fields(fields, effort, budget, variables):
    made = request(**fields)
    assert (made.reasoning_effort, made.reasoning_budget, made.template_variables) == (effort, budget, variables)


def test_prediction_seed_and_loop_guard():
    made = request(prediction={"type": "content", "content": "draft"}, seed=0, loop_guard=False)
    assert (made.prediction, made.seed, made.loop_guard) == ("draft", 0, False)
    assert request(seed=-1).seed is None


def test_legacy_functions_are_refused_since_the_model_would_not_see_them():
    with pytest.raises(InvalidRequest, match="Send each in `tools`"):
        ChatBody.parse({"messages": [{"role": "user", "content": "Hi"}], "functions": [{"name": "weather"}]})
