import pytest

from llamaserve.core.requests import CompletionRequest
from tests.support.formats import chat, chat_format, model_info, parts
from tests.support.scripts import AGENT, CHATML, LLAMA3, turns

CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.reasoning_content %}<|aside|>{{ m.reasoning_content }}<|end|><|start|>assistant{% endif %}"
    "<|say|>{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
OPENERS = turns("'<|' + m.role + '|>' + m.content ~ (m.tool_calls | tojson if m.tool_calls)", "'<|assistant|>'")


def markers(info, **entry):
    return {marker.text for marker in chat_format(info, **entry).end_markers} - {"<s>", "</s>"}


def ending(info, **entry):
    return chat_format(info, **entry).prepare(chat("Hi")).ending


def test_the_closer_and_the_next_opener_end_a_reply():
    info = model_info(LLAMA3, "<|start_header_id|> <|end_header_id|> <|eot_id|>")
    assert markers(info) == {"<|eot_id|>", "<|start_header_id|>"}
    assert ending(info).texts == ending(info).line_starts == ()


def test_a_family_with_new_names_and_no_closer():
    info = model_info(OPENERS, "<|system|> <|user|> <|assistant|> <|tool|>")
    assert markers(info) == {"<|system|>", "<|user|>", "<|tool|>"}


def test_a_marker_written_inside_a_reply_is_none_even_if_the_engine_says_so():
    info = model_info(CHANNELS, "<|start|> <|aside|> <|say|> <|end|> <|call|> <|return|>", engine="<|end|>")
    assert markers(info) == {"<|return|>", "<|call|>", "<|start|>user<|say|>"}


def test_the_same_marker_ends_a_reply_under_another_template():
    phi = turns(r"'<|' + m.role + '|>\n' + m.content + '<|end|>\n'", r"'<|assistant|>\n'")
    assert "<|end|>" in markers(model_info(phi, "<|end|> <|user|> <|assistant|>"))


@pytest.mark.parametrize("kind", ["control", "user_defined"])
def test_tags_for_thinking_and_calls_end_nothing(kind):
    tokens = {"control": "", kind: "<think> </think> <tool_call> </tool_call> <tool_response> user"}
    tokens["control"] = tokens["control"].removesuffix(" user") + " <|im_start|> <|im_end|>"
    assert markers(model_info(AGENT, **tokens)) == {"<|im_start|>", "<|im_end|>"}


def test_a_closer_that_also_follows_each_call_still_ends_a_reply():
    each_call = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}<|over|>{% endfor %}"
    template = turns("m.content + '<|over|>'", "'assistant '", guard="{{ m.role }} " + each_call)
    assert markers(model_info(template, "<|over|>")) == {"<|over|>"}


def test_a_template_that_always_opens_a_reply():
    template = turns("'<|' + m.role + '|>' + m.content + '<|over|>'", "''") + "<|assistant|><|hmm|><|done|>"
    info = model_info(template, "<|over|> <|user|> <|assistant|> <|hmm|> <|done|>")
    assert markers(info) == {"<|over|>", "<|user|>", "<|system|>"}


def test_a_marker_is_matched_as_text_only_where_the_vocabulary_lacks_or_mistypes_it():
    assert ending(model_info(CHATML, "<|im_start|>")).texts == ("<|im_end|>",)
    mistyped = model_info(CHATML, "<|im_start|>", normal="<|im_end|>")
    assert ending(mistyped).texts == ("<|im_end|>",)
    assert mistyped.vocabulary.special["<|im_end|>"].id in ending(mistyped).tokens


@pytest.mark.parametrize("closer", ["<|end of turn|>", "⟦end⟧", "###END###", "[eot]", "END_OF_TURN"])
def test_a_closer_of_any_shape_ends_a_reply_in_mid_line(closer):
    template = turns(rf"m.role + ': ' + m.content + '{closer}\n'", "'assistant: '")
    assert ending(model_info(template)).texts == (closer,)


def test_punctuation_after_an_answer_is_no_closer():
    assert ending(model_info(turns(r"m.role + ': (' + m.content + ');\n'", "'assistant: ('"))).texts == ()


def test_a_tools_turn_ends_a_reply_though_the_template_writes_no_calls():
    template = turns("'<|' + m.role + '|>' + m.content", "'<|assistant|>'")
    assert "<|tool|>" in markers(model_info(template, "<|user|> <|assistant|> <|tool|>"))


def test_a_template_that_demands_a_system_message():
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('no system message') }}{% endif %}"
    info = model_info(demand + CHATML, "<|im_start|> <|im_end|>")
    assert markers(info) == {"<|im_start|>", "<|im_end|>"}
    assert parts(chat_format(info), chat("Hi"))[0].startswith("<|im_start|>system\n<|im_end|>\n<|im_start|>user")


def test_an_xml_tag_that_the_vocabulary_lacks_is_not_matched_when_there_is_a_closer():
    xml = turns("'<' + m.role + '>' + m.content + '</' + m.role + '>'", "'<assistant>'")
    assert markers(model_info(xml, "</assistant>")) == {"</assistant>"}


def test_words_are_the_last_resort_and_do_not_end_a_completion():
    words = model_info(turns(r"m.role | title + ': ' + m.content + '\n'", "'Assistant:'"))
    assert ending(words).line_starts == ("User:", "\nUser:", "System:", "\nSystem:", "Assistant:", "\nAssistant:")
    assert chat_format(words).prepare(CompletionRequest(prompts=(("a",),))).ending.line_starts == ()
    assert ending(model_info(turns("m.role + ': ' + m.content + eos_token", "'assistant:'"))).line_starts == ()


def test_each_marker_names_its_source():
    info = model_info(CHATML, "<|im_start|> <|im_end|> <|halt|> <|pad|> <|sep|>", listed="<|halt|>", engine="<|pad|>")
    format = chat_format(info, stop=("###", "<|sep|>"), origins={"stop": "models.yaml:4"})
    assert {marker.text: marker.source for marker in format.end_markers} == {
        "###": "models.yaml:4",
        "<|sep|>": "models.yaml:4",
        "<|im_end|>": "template",
        "<|im_start|>": "template",
        "</s>": "GGUF eos_token_id",
        "<|halt|>": "GGUF eos_token_ids",
        "<|pad|>": "engine",
    }


@pytest.mark.parametrize("asked", [chat("Hi"), CompletionRequest(prompts=(("a",),))])
def test_a_stored_stop_ends_the_turn_if_it_is_a_marker_and_else_is_a_stop_string(asked):
    info = model_info(CHATML, "<|im_start|> <|sep|>", user_defined="<|halt|> </table> ###")
    rendered = chat_format(info, stop=("###", "</table>", "[END]", "<|sep|>", "<|halt|>", "<|im_end|>")).prepare(asked)
    tokens = {text for text, token in info.vocabulary.special.items() if token.id in rendered.ending.tokens}
    assert tokens == {"</s>", "<|im_start|>", "<|sep|>", "<|halt|>"}
    assert (rendered.ending.texts, rendered.stop) == (("<|im_end|>",), ("###", "</table>", "[END]"))


@pytest.mark.parametrize(
    ("template", "tokens", "stop"),
    [
        (CHANNELS, "<|start|> <|aside|> <|say|> <|end|> <|call|> <|return|>", ("<|start|>", "<|say|>", "<|end|>")),
        (AGENT, "<|im_start|> <|im_end|>", ("<think>", "</think>\n", "<tool_call>", "</tool_call>")),
    ],
)
def test_a_stored_marker_that_is_part_of_a_reply_is_no_stop(template, tokens, stop):
    info = model_info(template, tokens)
    format = chat_format(info, stop=stop)
    assert format.prepare(chat("Hi")) == chat_format(info).prepare(chat("Hi"))
    assert [notice.code for notice in format.notices] == ["stop_ignored"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", {"User:", "Assistant:"}),
        ("chatml", {"<|im_end|>", "<|im_start|>"}),
        ("llama2", {"[INST]"}),
        ("llama3", {"<|eot_id|>", "<|start_header_id|>"}),
        ("mistral", {"[INST]"}),
        ("gemma", {"<end_of_turn>", "<start_of_turn>"}),
        ("alpaca", {"### Instruction:", "### Response:"}),
        ("vicuna", set()),
    ],
)
def test_the_built_ins(name, expected):
    assert markers(model_info(None), template=name) == expected
