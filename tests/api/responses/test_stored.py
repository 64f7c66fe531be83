"""A long conversation in a small store."""

import openai
import pytest

from tests.support.scripts import chatml
from tests.support.server import serve

TURNS = 12


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    limits = {"LLAMASERVE_RESPONSE_STORE": "60000", "LLAMASERVE_MAX_BODY": "30000"}
    with serve(tmp_path_factory.mktemp("stored"), {"hello": chatml("Hello", context=32768)}, env=limits) as server:
        yield server.openai.responses


def question(turn):
    return {"role": "user", "content": f"{turn:04}" * 250}


@pytest.mark.parametrize("resends", [False, True])
@pytest.mark.slow
def test_a_conversation_and_its_instructions_are_stored_once(responses, resends):
    ids, history = [], []
    for turn in range(TURNS):
        history.append(question(turn))
        sent = (
            {"input": history} if resends else {"input": history[-1:], "previous_response_id": ids[-1] if ids else None}
        )
        last = responses.create(instructions="Be brief. " * 500, **sent)
        ids.append(last.id)
        history += last.output
    assert [responses.retrieve(id).output_text for id in ids] == ["Hello"] * TURNS

    for id in ids[:-1]:
        responses.delete(id)
    continued = responses.input_tokens.count(input=[question(0)], previous_response_id=last.id)
    assert continued == responses.input_tokens.count(input=[*history, question(0)])


def test_a_repeated_reference_stands_for_its_item_each_time(responses):
    (item,) = responses.create(input="Hi").output
    referred, in_full = (
        responses.input_tokens.count(input=[question(0), each, question(1), each, question(2)])
        for each in ({"type": "item_reference", "id": item.id}, item)
    )
    assert referred == in_full


def test_references_may_stand_for_no_more_than_a_body(responses):
    (item,) = responses.create(input="Hi").output
    with pytest.raises(openai.BadRequestError, match="refers to have more than 30000 bytes"):
        responses.create(input=[{"id": item.id}] * 500)
