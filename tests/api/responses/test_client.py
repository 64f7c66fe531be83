"""OpenAI's own client against the real server."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import tool_user
from tests.support.scripts import agent, chatml
from tests.support.server import serve

QUESTION = {"role": "user", "content": "Hi"}
WEATHER = {"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
FILES = {"type": "namespace", "name": "files", "description": "Works on files.", "tools": [PATCH]}
EVENT = TypeAdapter(ResponseStreamEvent)
MODELS = {
    "hello": chatml("Hello", " there", "!", context=256),
    "thinker": agent("<think>", "\nLet me", " see.\n", "</think>", "\n\nFour."),
    "agent": tool_user("weather", {"city": "Oslo"}, result="sunny", answer=["It is", " fine."], thought="Look."),
    "editor": tool_user("files__patch", {"input": '+ "a"\n- b'}, result="applied", answer=["Done."]),
}


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("responses"), MODELS) as server:
        yield server.openai.responses


@pytest.fixture(params=["plain", "streamed"])
def ask(request, responses):
    """Gives the finished response, having checked all that was sent against the client's types."""

    def plain(model, items=(QUESTION,), **fields):
        return Response.model_validate(responses.create(model=model, input=list(items), **fields).to_dict())

    def streamed(model, items=(QUESTION,), **fields):
        stream = responses.create(model=model, input=list(items), stream=True, **fields)
        events = [EVENT.validate_python(event.to_dict()) for event in stream]
        response = events[-1].response
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        return response

    return plain if request.param == "plain" else streamed


def test_a_reply(ask, responses):
    response = ask("hello", instructions="Be brief.", metadata={"run": "7"})
    counted = responses.input_tokens.count(model="hello", instructions="Be brief.", input="Hi").input_tokens

    assert (response.output_text, response.status, response.stop_cause) == ("Hello there!", "completed", "end_token")
    assert (response.model, response.metadata) == ("hello", {"run": "7"})
    assert response.usage.input_tokens == counted == len("<system\nBe brief.>\n<user\nHi>\n<assistant\n")


def test_a_reply_at_its_limit_is_incomplete(ask):
    response = ask("hello", max_output_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("Hello there", "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"


def test_reasoning_is_an_item_of_its_own(ask):
    response = ask("thinker")
    assert (response.output[0].content[0].text.strip(), response.output_text) == ("Let me see.", "Four.")
    assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_the_clients_stream_helper_follows_the_deltas(responses):
    with responses.stream(model="hello", input="Hi") as stream:
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
    with responses.stream(model="agent", input="Hi", tools=[WEATHER]) as stream:
        arguments = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
    assert (texts[-1], arguments[-1]) == ("Hello there!", '{"city": "Oslo"}')


def test_a_tool_round_trip(ask):
    output = ask("agent", tools=[WEATHER]).output
    call = output[-1]
    assert (call.type, call.name, call.arguments) == ("function_call", "weather", '{"city": "Oslo"}')

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    assert ask("agent", [QUESTION, *output, result], tools=[WEATHER]).output_text == "It is fine."


def test_a_round_trip_with_a_custom_tool_in_a_namespace(ask):
    [call] = ask("editor", tools=[FILES]).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", '+ "a"\n- b')

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "applied"}
    assert ask("editor", [QUESTION, call, result], tools=[FILES]).output_text == "Done."


def test_a_hosted_tool_gets_a_warning(ask):
    [warning] = ask("thinker", tools=[{"type": "web_search"}]).warnings
    assert warning["code"] == "ignored_field"


def test_an_overflow_is_a_400_or_a_failed_response(responses):
    with pytest.raises(openai.BadRequestError) as raised:
        responses.create(model="hello", input="x" * 300)
    *_, last = responses.create(model="hello", input="x" * 300, stream=True)
    assert last.type == "response.failed"
    assert last.response.error.code == raised.value.code == "context_length_exceeded"


def test_other_errors_keep_their_status_in_a_stream(responses):
    with pytest.raises(openai.NotFoundError):
        responses.create(model="nonesuch", input="Hi", stream=True)


def test_a_tool_loop_goes_on_from_a_stored_response(responses):
    first = responses.create(model="agent", input="Hi", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny"}
    *_, done = responses.create(model="agent", input=[result], previous_response_id=first.id, stream=True)
    whole = responses.create(model="agent", input=[QUESTION, *first.output, result])
    assert (done.response.output_text, done.response.usage.input_tokens) == ("It is fine.", whole.usage.input_tokens)
    assert responses.retrieve(done.response.id).output == done.response.output


def test_a_reference_stands_for_its_item(responses):
    (item,) = responses.create(model="hello", input="Hi").output
    inputs = ([QUESTION, each, QUESTION] for each in ({"type": "item_reference", "id": item.id}, {"id": item.id}, item))
    assert len({responses.create(model="hello", input=given).usage.input_tokens for given in inputs}) == 1


def test_a_response_that_is_gone_says_so(responses):
    deleted, unstored = (responses.create(model="hello", input="Hi", store=store) for store in (True, False))
    responses.delete(deleted.id)
    for gone in (deleted, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="Send the whole conversation") as raised:
            responses.create(model="hello", input="And?", previous_response_id=gone.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="Item with id"):
            responses.create(model="hello", input=[{"type": "item_reference", "id": gone.output[0].id}])


def test_a_response_has_the_settings_that_were_in_force(responses):
    reply = responses.create(model="agent", input="Hi", tools=[WEATHER], temperature=0.5, max_tool_calls=0)
    assert (reply.temperature, reply.top_p, reply.tools[0].strict, reply.truncation) == (0.5, 0.95, False, "disabled")
    assert reply.completed_at and "function_call" not in [item.type for item in reply.output]
