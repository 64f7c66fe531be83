"""A conversation that was saved in the terminal, and an engine's receipt."""

from llamaserve.cli.chat import saved
from llamaserve.core.machine.receipt import Receipt
from tests.release.stored import SAMPLES


def test_a_saved_conversation_loads():
    conversation = saved.load(SAMPLES / "conversation.json")
    assert (conversation.model, conversation.system) == ("hello", "Sois brève.")
    assert conversation.parameters == {"temperature": 0.3}
    assert [message.content for message in conversation.messages] == ["Salut 🌙", "Hello!"]


def test_a_receipt_still_says_how_the_engine_was_chosen():
    receipt = Receipt.model_validate_json((SAMPLES / "llamaserve-engine.json").read_bytes())
    assert (receipt.origin, receipt.chosen, receipt.own_flags) == ("source", "cuda", "-DGGML_CUDA=on")
    assert (receipt.version, receipt.postponed, receipt.timings) == (1, [], [])
