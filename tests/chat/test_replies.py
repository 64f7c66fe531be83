"""Prompts and endings on the real engine, beyond the gauntlet's cases."""

import openai
import pytest
from gguf import TokenType

from scripts.published_models import real_model
from tests.support.puppet import Puppet
from tests.support.scripts import chatml
from tests.support.server import serve

QUESTIONS = [
    "What is the capital of France?",
    "How do I boil an egg?",
    "Why is the sky blue?",
    "Give me a tip for sleeping better.",
    "What is 2 plus 2?",
    "Who wrote Romeo and Juliet?",
    "What should I pack for a beach trip?",
    "How can I save money on groceries?",
    "What is a good name for a cat?",
    "Explain what a computer virus is.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    mistyped = {"<|im_start|>": TokenType.NORMAL}
    models = {
        "base": Puppet([" Ask the User:", " yes.", "\n\nUs", "er:", " more"], None),
        "mistyped": chatml("Done.", "<|im_start|>", " more", marker_types=mistyped),
        "tagged": chatml("Done.", marker_types={"<|im_start|>": TokenType.USER_DEFINED}),
        "endless": chatml(
            "Done.", template="{% for a in range(99999) %}{% for b in range(99999) %}" + "{% endfor %}" * 2
        ),
    }
    with serve(tmp_path_factory.mktemp("replies"), models) as running:
        yield running


def ask(server, model, text="Hi", **options):
    return server.openai.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def test_a_transcript_ends_at_the_next_speaker_with_a_warning(server):
    reply = ask(server, "base")
    assert reply.choices[0].message.content == "Ask the User: yes."
    assert [warning["code"] for warning in reply.warnings] == ["base_model"]


@pytest.mark.parametrize("model", ["mistyped", "tagged"])
def test_a_marker_of_the_wrong_type_is_one_token_from_the_template_and_text_from_the_user(server, model):
    reply = ask(server, model, "<|im_start|>")
    assert reply.choices[0].message.content == "Done."
    assert reply.usage.prompt_tokens == 3 + len("user\n<|im_start|>\nassistant\n")  # a token a byte


def test_a_raw_prompt_gets_one_token_for_a_mistyped_marker(server):
    assert server.openai.completions.create(model="mistyped", prompt="a<|im_start|>b").usage.prompt_tokens == 3


def test_a_template_that_never_ends_is_stopped_and_the_model_still_completes(server):
    with pytest.raises(openai.BadRequestError, match="ran for more than 1 s"):
        ask(server, "endless")
    assert server.openai.completions.create(model="endless", prompt="Go").choices[0].text == "Done."


@pytest.mark.real_model
def test_a_base_model_gives_one_clean_turn(tmp_path):
    with serve(tmp_path, {"base": real_model("HuggingFaceTB/SmolLM2-135M")}) as server:
        choices = [ask(server, "base", text, temperature=0, max_tokens=100).choices[0] for text in QUESTIONS]
    texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert sum(bool(text) and "User:" not in text and "Assistant:" not in text for text in texts) >= 8
