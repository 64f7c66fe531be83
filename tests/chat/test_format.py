import json

import pytest

from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.core.errors import CatalogError, InvalidRequest
from llamaserve.core.jobs import Verbatim
from llamaserve.core.requests import CompletionRequest, InfillRequest, Message, Tool
from tests.support.formats import chat, chat_format, model_info, parts
from tests.support.scripts import AGENT, CHATML

RAW = CompletionRequest(prompts=(("Once",),))
EXCHANGE = chat(Message("system", "S"), "U", Message("assistant", "A"), "V")
INFILL = {"prefix": "<pre>", "suffix": "<suf>", "middle": "<mid>"}


def codes(format, request):
    return [notice.code for notice in format.prepare(request).notices]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"),
        ("mistral", "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]"),
        ("alpaca", "S\n\n### Instruction:\nU\n\n### Response:\nA\n\n### Instruction:\nV\n\n### Response:\n"),
        ("vicuna", "S USER: U ASSISTANT: A</s>USER: V ASSISTANT:"),
        ("gemma", "<s>(user\nS\n\nU)\n(model\nA)\n(user\nV)\n(model\n"),
        ("chatml", "(system\nS)\n(user\nU)\n(assistant\nA)\n(user\nV)\n(assistant\n"),
        ("llama3", "<s>(system|\n\nS)(user|\n\nU)(assistant|\n\nA)(user|\n\nV)(assistant|\n\n"),
    ],
)
def test_the_built_ins(name, expected):
    markers = {
        "gemma": {"(": "<start_of_turn>", ")": "<end_of_turn>"},
        "chatml": {"(": "<|im_start|>", ")": "<|im_end|>"},
        "llama3": {"(": "<|start_header_id|>", "|": "<|end_header_id|>", ")": "<|eot_id|>"},
    }
    expected = expected.translate(str.maketrans(markers.get(name, {})))
    assert parts(chat_format(model_info(None), template=name), EXCHANGE) == (expected,)


def test_a_model_without_a_template_gets_a_transcript_and_a_warning_in_chat_only():
    format = chat_format(model_info(None))
    assert parts(format, EXCHANGE)[0].endswith("\nUser: U\nAssistant: A\nUser: V\nAssistant:")
    assert (codes(format, EXCHANGE), codes(format, RAW)) == (["base_model"], [])
    assert "base model" in format.empty_reply().message
    assert codes(chat_format(model_info(None), template="plain"), EXCHANGE) == []


@pytest.mark.parametrize(
    ("template", "continued", "expected"), [("plain", False, "a b"), ("plain", True, " a b"), ("chatml", False, " a b")]
)
def test_the_space_after_a_speakers_name_is_no_part_of_the_reply(template, continued, expected):
    request = chat("Hi", Message("assistant", "A"), continue_last=continued)
    parser = ReplyParser(chat_format(model_info(None), template=template).prepare(request).shape)
    assert "".join(delta.text for text in ("", " a", " b") for delta in parser.feed(text)) == expected


def test_the_catalogs_file_replaces_the_models_template(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes("\ufeff{{ messages[0].content }}\r\n!".encode())
    format = chat_format(model_info(CHATML), template=path, origins={"template": "models.yaml:3"})
    assert parts(format, chat("Hi")) == ("Hi\n!",)
    assert format.template_origin == "models.yaml:3"
    assert "models.yaml:3" in format.empty_reply().message


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "is not a file"), (b"\xff\xfe", "not UTF-8"), (b"{% if", "not valid Jinja"), (b"Hi", "leaves out")],
)
def test_a_bad_file_is_reported_with_its_catalog_line(tmp_path, content, complaint):
    path = tmp_path / "chat.jinja"
    if content:
        path.write_bytes(content)
    with pytest.raises(CatalogError, match=f"models.yaml:3: .*{complaint}"):
        chat_format(model_info(CHATML), template=path, origins={"template": "models.yaml:3"})


@pytest.mark.parametrize(
    "stored",
    [
        CHATML,
        [{"name": "rag", "template": "other"}, {"name": "default", "template": CHATML}],
        [{"name": "chat", "template": CHATML}],
        {"default": CHATML, "rag": "other"},
    ],
)
def test_the_catalogs_file_may_be_json_that_holds_the_template(tmp_path, stored):
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({"added_tokens_decoder": ["<unused>"] * 100_000, "chat_template": stored}, indent=2))
    format = chat_format(model_info(None), template=path)
    assert parts(format, chat("Ready?")) == ("<|im_start|>user\nReady?<|im_end|>\n<|im_start|>assistant\n",)


def test_a_json_files_template_for_tools_serves_requests_with_tools(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": AGENT}]
    path = tmp_path / "chat_template.json"
    path.write_text(json.dumps({"chat_template": named}))
    format = chat_format(model_info(None), template=path)
    assert "Functions:" in parts(format, chat("Hi", tools=(Tool("f", "", {}),)))[0]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"eos_token": "</s>"}', "no `chat_template`"),
        ('{"chat_template": {"a": "x", "b": "y"}}', "a, b, and none is named `default`"),
        ('{"chat_template": "{{ messages', "damaged JSON"),
        ("{{- if .System }}{{ .System }}{{ end }} {{ .Prompt }}", "Go template"),
        ("{{ range $i, $m := .Messages }}{{ $m.Content }}{{ end }}", "Go template"),
    ],
)
def test_a_file_that_holds_no_jinja_template_is_refused_with_what_it_holds(tmp_path, content, complaint):
    path = tmp_path / "template.json"
    path.write_text(content)
    with pytest.raises(CatalogError, match=complaint):
        chat_format(model_info(CHATML), template=path)


def test_a_go_template_in_place_of_a_files_name_is_refused_as_such(tmp_path):
    with pytest.raises(CatalogError, match="is a Go template"):
        chat_format(model_info(CHATML), template=tmp_path / "[INST] {{ .Prompt }} [/INST]")


def test_the_fallback_template_is_for_a_file_that_has_none():
    entry = {"fallback_template": "vicuna", "origins": {"fallback_template": "manifest"}}
    format = chat_format(model_info(None), **entry)
    assert parts(format, EXCHANGE)[0].startswith("S USER: U")
    assert (format.template_origin, format.notices) == ("manifest", ())
    assert chat_format(model_info(CHATML), **entry).template_source == CHATML


def test_a_fallback_of_an_unknown_format_stops_chat_but_not_completions():
    format = chat_format(model_info(None), fallback_template="unknown")
    with pytest.raises(InvalidRequest, match="Ollama's template"):
        format.prepare(chat("Hi"))
    assert parts(format, RAW) == ("Once",)


def test_an_unknown_name_lists_the_built_ins():
    with pytest.raises(CatalogError, match=r"no template named 'chatlm'.*chatml"):
        chat_format(model_info(CHATML), template="chatlm")


def test_a_file_may_name_a_built_in():
    assert parts(chat_format(model_info("vicuna")), EXCHANGE)[0].startswith("S USER: U")


@pytest.mark.parametrize("template", ["{% if", "{{ 'a' * 10**12 }}", "no messages here"])
def test_a_broken_template_in_the_file_stops_chat_but_not_completions(template):
    format = chat_format(model_info(template))
    with pytest.raises(InvalidRequest, match="Set `template:`"):
        format.prepare(chat("Hi"))
    assert parts(format, RAW) == ("Once",)
    assert [notice.code for notice in format.notices] == ["broken_template"]


@pytest.mark.parametrize("ending", [CHATML, "{{ raise_exception('no') }}"], ids=["renders", "refuses"])
def test_a_template_that_just_keeps_its_bound_cannot_drag_out_the_probes(monkeypatch, ending):
    monkeypatch.setattr("llamaserve.chat.format.PROBING_SECONDS", 0.1)
    monkeypatch.setattr("llamaserve.chat.rendering.sandbox.BASE_SECONDS", 20)  # a slow machine keeps it too
    (notice,) = chat_format(model_info("{% for _ in range(99999) %}{{ '' * _ * _ }}{% endfor %}" + ending)).notices
    assert "too slow on short conversations" in notice.message


def test_a_second_template_serves_requests_with_tools():
    format = chat_format(model_info("plain " + CHATML, tool_template=AGENT))
    assert format.prepare(chat("Hi", tools=(Tool("f", "", {}),))).notices == ()
    assert parts(format, chat("Hi"))[0].startswith("plain ")
    assert "<tools>" in parts(format, chat("Hi", tools=(Tool("f", "", {}),)))[0]


@pytest.mark.parametrize("before", ["{{ bos_token }}", "\n {{ bos_token }}", "<s>{{ bos_token }}"])
def test_the_templates_bos_comes_first_and_once(before):
    assert parts(chat_format(model_info(before + CHATML)), chat("Hi"))[0].startswith("<s><|im_start|>")


def test_effort_and_variables_reach_the_template_and_an_unread_one_is_reported():
    format = chat_format(model_info("{{ reasoning_effort }} {{ enable_thinking }} {{ mood }} " + AGENT))
    request = chat("Hi", reasoning_effort="low", template_variables={"mood": "calm", "mod": 1})
    assert parts(format, request)[0].startswith("low True calm<")
    (notice,) = format.prepare(request).notices
    assert (notice.code, notice.message.split(": ")[-1]) == ("unused_template_variables", "mod.")


def test_control_tokens_that_the_parser_needs_are_visible():
    info = model_info(AGENT, "<|im_start|> <|im_end|> <tool_call> </tool_call> <|unused|>")
    visible = chat_format(info).prepare(chat("Hi")).visible_tokens
    assert visible == {info.vocabulary.special[text].id for text in ("<tool_call>", "</tool_call>")}


def test_infill_puts_the_suffix_before_the_middle_and_keeps_code_as_text():
    info = model_info(None, "<pre> <suf> <mid>", infill=INFILL)
    pre, suf, mid = (token.id for token in info.vocabulary.infill.values())
    request = InfillRequest(prefix="a<mid>", suffix="b", files=(("x.py", "x"),))
    assert parts(chat_format(info), request) == ("x\n\n", pre, "a", Verbatim("<mid>"), suf, "b", mid)


def test_infill_names_the_other_files_where_the_model_has_tokens_for_that():
    info = model_info(
        None, "<pre> <suf> <mid> <repo> <file>", infill=INFILL | {"repo": "<repo>", "separator": "<file>"}
    )
    pre, suf, mid, repo, file = (token.id for token in info.vocabulary.infill.values())
    request = InfillRequest(prefix="a", suffix="", files=(("x.py", "x"),))
    assert parts(chat_format(info), request) == (
        repo,
        "project\n",
        file,
        "x.py\nx",
        file,
        "current\n",
        pre,
        "a",
        suf,
        mid,
    )


def test_infill_needs_its_tokens():
    with pytest.raises(InvalidRequest, match="no prefix or suffix or middle token"):
        chat_format(model_info(CHATML)).prepare(InfillRequest(prefix="a", suffix="b"))
