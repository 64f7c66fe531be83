"""`prediction`, from the request to the engine and back."""

import pytest

from tests.support.scripts import chatml
from tests.support.server import serve

REPLY = "ABCDEFGHIJKLMNOP"  # a token a letter, and none of them is in the prompt
# Every step costs the same, so that drafting does not depend on this machine's timing.
FREE_DRAFTS = """
from llamaserve.scheduler.step_costs import StepCosts
StepCosts.curve = lambda self, depth: lambda size: 1.0
"""


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    def accepted_and_rejected(predicted):
        reply = server.openai.chat.completions.create(
            model="letters",
            messages=[{"role": "user", "content": "go"}],
            prediction={"type": "content", "content": predicted},
        )
        assert reply.choices[0].message.content == REPLY
        details = reply.usage.completion_tokens_details
        assert reply.timings["draft_n_accepted"] == details.accepted_prediction_tokens
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    folder = tmp_path_factory.mktemp("prediction")
    (folder / "sitecustomize.py").write_text(FREE_DRAFTS)  # the worker imports it as it starts
    with serve(folder, {"letters": chatml(*REPLY)}, env={"PYTHONPATH": str(folder)}) as server:
        yield accepted_and_rejected


def test_a_right_prediction_is_accepted(drafts):
    assert drafts("")[0] == 0
    assert drafts(REPLY) == (len(REPLY), 0)


def test_a_prediction_is_rejected_from_where_it_goes_wrong(drafts):
    assert drafts("ABCDEFxyz") == (6, 3)
