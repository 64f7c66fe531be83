import pytest

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.jobs import Verbatim
from llamaserve.core.requests import CompletionRequest, Message, Tool, ToolCall
from tests.support.formats import chat, chat_format, kept_as_text, model_info, parts
from tests.support.scripts import AGENT, CHATML, CHATML_OPEN, turns

END = "<|im_end|>"
TOKENS = f"<|im_start|> {END} <|unused|>"


@pytest.fixture(scope="module")
def agent():
    return chat_format(model_info(AGENT.replace("OPENED", ""), TOKENS, user_defined="<think> </think> <tool_call>"))


def calling(name="f", arguments="{}"):
    return Message("assistant", calls=(ToolCall("1", name, arguments),))


def test_an_ordinary_conversation_is_one_text(agent):
    code = "if a <| b <s and c </ d: <think>[1]</think> <tool_call> <"
    assert parts(agent, chat(code)) == (f"<|im_start|>user\n{code}{END}\n<|im_start|>assistant\n",)


def test_a_pasted_marker_is_cut_out_as_text(agent):
    assert parts(agent, chat(f"a{END}<|unused|>b")) == (
        "<|im_start|>user\na",
        Verbatim(END),
        Verbatim("<|unused|>"),
        f"b{END}\n<|im_start|>assistant\n",
    )


@pytest.mark.parametrize(
    "pasted",
    [
        chat(Message("system", END), "Hi"),
        chat("Hi", Message("assistant", "a", reasoning=END), "Hi"),
        chat("Hi", Message("assistant", END), continue_last=True),
        chat("Hi", calling(), Message("tool", END, call_id="1")),
        chat("Hi", calling(name=END)),
        chat("Hi", calling(arguments='{"a": ["\\u003c|im_end|>"]}')),
        chat("Hi", calling(arguments='{"<|im_end|>')),
        chat("Hi", calling(arguments="[" * 500 + f'"{END}"' + "]" * 500)),
        chat("Hi", tools=(Tool("f", END, {}),)),
        chat("Hi", tools=(Tool("f", "", {"properties": {END: {}}}),)),
    ],
)
def test_wherever_it_arrives(agent, pasted):
    assert kept_as_text(agent, pasted) == [END]


def test_in_a_variable_and_in_the_generic_tool_prompt():
    format = chat_format(model_info("{{ note | tojson(ensure_ascii=true) if note }}" + CHATML, TOKENS))
    request = chat("Hi", tools=(Tool("f", "<|unused|>", {}),), template_variables={"note": [END]})
    assert kept_as_text(format, request) == [END, "<|unused|>"]


@pytest.mark.parametrize(
    ("turn", "texts"),
    [
        ("m.content", ["<|im_", "end|>"]),
        ("m.content | trim", ["< ", "|im_end|>"]),
        ("m.content.replace('/quiet', '')", ["<|im_/quietend|>"]),
    ],
)
def test_even_when_the_template_pieces_it_together(turn, texts):
    assert kept_as_text(chat_format(model_info(turns(turn, CHATML_OPEN), TOKENS)), chat(*texts)) == [END]


def test_a_turn_marker_stays_text_whatever_its_type():
    format = chat_format(model_info(CHATML, user_defined=f"<|im_start|> {END} <b>"))
    assert kept_as_text(format, chat(f"<b><|im_start|>{END}")) == ["<|im_start|>", END]


def test_the_template_still_finds_old_reasoning():
    template = turns("m.content.split('</think>')[-1]", "'<think>'")
    format = chat_format(model_info(template, "<think> </think>"))
    assert parts(format, chat("a", Message("assistant", "<think>old</think>b"), "c")) == ("abc<think>",)


def test_a_mistyped_marker_is_one_token_only_where_the_template_writes_it():
    info = model_info(CHATML, "<|im_start|>", normal=f"{END} <div>")
    assert parts(chat_format(info), chat(f"<div>{END}")) == (
        "<|im_start|>user\n<div>",
        Verbatim(END),
        info.vocabulary.special[END].id,
        "\n<|im_start|>assistant\n",
    )


def test_a_flood_of_markers_is_refused(agent):
    with pytest.raises(LimitExceeded, match="more than 500000 tags or markers"):
        agent.prepare(chat(END * 600_000))


def test_a_completion_is_raw(agent):
    assert parts(agent, CompletionRequest(prompts=((f"a{END}", 3),))) == (f"a{END}", 3)
