import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.ollama.replies import OllamaChatBody
from llamaserve.api.openai.chat import ChatBody
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.chat.syntax import wants_thinking
from llamaserve.core.requests import ChatRequest

CONVERSATION = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}


@pytest.mark.parametrize("dialect", [ChatBody, MessagesBody, ResponsesBody])
@pytest.mark.parametrize("budget", ["reasoning_budget", "thinking_budget_tokens"])
def test_each_dialect_takes_the_same_fields(dialect, budget):
    fields = {"chat_template_kwargs": {"style": "terse"}, "enable_thinking": False, budget: 7}
    made = dialect.parse(CONVERSATION | fields).to_request()
    assert (made.template_variables, made.reasoning_budget) == ({"enable_thinking": False, "style": "terse"}, 7)


def test_ollamas_switch_may_be_a_string():
    off, low = (
        OllamaChatBody.parse({"think": word}).apply_thinking(ChatRequest(messages=())) for word in ("false", "low")
    )
    assert (off.template_variables, off.reasoning_effort) == ({"enable_thinking": False}, None)
    assert (low.template_variables, low.reasoning_effort) == ({}, "low")


@pytest.mark.parametrize("dialect", [ChatBody, MessagesBody, ResponsesBody])
@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, None),
        ({"thinking": "auto"}, None),
        ({"thinking": {"display": "omitted"}}, None),
        ({"thinking": "adaptive"}, True),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "adaptive"}, "reasoning_effort": "low"}, True),
        ({"thinking": {"type": "adaptive"}, "reasoning_effort": "none"}, False),
        ({"thinking": {"type": "adaptive"}, "enable_thinking": False}, False),
    ],
)
def test_adaptive_turns_thinking_on(dialect, fields, wanted):
    assert wants_thinking(dialect.parse(CONVERSATION | fields).to_request()) is wanted
