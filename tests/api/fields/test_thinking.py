import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.ollama.replies import OllamaChatBody
from llamaserve.api.openai.chat_body import ChatBody
from llamaserve.api.responses.body import ResponsesBody

CONVERSATION = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}


@pytest.mark.parametrize("dialect", [ChatBody, MessagesBody, ResponsesBody])
@pytest.mark.parametrize("budget", ["reasoning_budget", "thinking_budget_tokens"])
def test_each_dialect_takes_the_same_fields(dialect, budget):
    fields = {"chat_template_kwargs": {"style": "terse"}, "enable_thinking": False, budget: 7}
    made = dialect.parse(CONVERSATION | fields).to_request()
    assert (made.template_variables, made.reasoning_budget) == ({"enable_thinking": False, "style": "terse"}, 7)


def test_ollamas_switch_may_be_a_string():
    assert OllamaChatBody.parse({"think": "false"}).thinking() == {"template_variables": {"enable_thinking": False}}
    assert OllamaChatBody.parse({"think": "low"}).thinking() == {"reasoning_effort": "low"}
