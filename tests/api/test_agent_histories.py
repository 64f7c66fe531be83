"""What agents and their proxies send with every turn, in each dialect."""

import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.openai.chat import ChatBody
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.core.errors import InvalidRequest

HI = {"role": "user", "content": "Hi"}
RULES = "Keep each change small."
LINE = "x-anthropic-billing-header: cc_version=3.0.1; cc_entrypoint=cli; cch=1a2b3;"
FILES = [  # none of these can be read
    {"type": "file", "file": {"filename": "menu.pdf", "file_id": "f"}},
    {"type": "input_file", "file_id": "f"},
    {"type": "document", "source": {"type": "file", "file_id": "f"}},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
]


def text(words):
    return {"type": "text", "text": words}


def chat(result, *later):
    call = {"id": "a", "function": {"name": "read"}}
    answer = {"role": "tool", "tool_call_id": "a", "content": result}
    return {"messages": [HI, {"role": "assistant", "tool_calls": [call]}, answer, *later]}


def responses(result, *later):
    call = {"type": "function_call", "call_id": "a", "name": "read"}
    return {"input": [HI, call, {"type": "function_call_output", "call_id": "a", "output": result}, *later]}


def messages(result, *later):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read"}]}
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]}
    return {"messages": [HI, call, answer, *later]}


each_dialect = pytest.mark.parametrize(
    ("body", "history"), [(ChatBody, chat), (ResponsesBody, responses), (MessagesBody, messages)]
)


@each_dialect
@pytest.mark.parametrize("file", FILES, ids=lambda file: file["type"])
def test_a_part_that_cant_be_read_in_a_tool_s_result_or_after_it_is_left_out(body, history, file):
    parts = [text("One page."), file]
    for sent in (history(parts), history("Done", {"role": "user", "content": parts})):
        request = body.parse(sent).to_request()
        assert request.messages[-1].content == "One page.\n[left out: not text]"
        assert [notice.code for notice in request.notices] == ["ignored_content"]


def test_a_document_without_data_beside_a_tool_s_result_is_left_out():
    sent = messages("Read it.")
    sent["messages"][-1]["content"].append(FILES[2])
    request = MessagesBody.parse(sent).to_request()
    assert [message.content for message in request.messages[-2:]] == ["Read it.", "[left out: not text]"]


@each_dialect
def test_a_file_without_data_that_the_user_sends_later_is_refused(body, history):
    later = {"role": "assistant", "content": "Read."}, {"role": "user", "content": [FILES[2]]}
    with pytest.raises(InvalidRequest, match=r"\[4\]\.content\[0\].*stores no files"):
        body.parse(history("Done", *later))


@each_dialect
@pytest.mark.parametrize(
    ("part", "read"),
    [
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Soup"}}, "Soup"),
        ({"type": "document", "source": {"type": "content", "content": [text("Soup")]}}, "Soup"),
        ({"type": "resource", "resource": {"uri": "menu.txt", "text": "Soup"}}, "Soup"),
        ({"type": "search_result", "title": "Menu", "source": "wiki", "content": [text("Soup")]}, "Menu\nwiki\nSoup"),
    ],
)
def test_a_document_of_plain_text_in_a_tool_s_result_is_read(body, history, part, read):
    request = body.parse(history([part])).to_request()
    assert (request.messages[-1].content, request.notices) == (read, ())


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/v1/chat/completions", chat([FILES[0]])),
        ("/api/chat", chat([FILES[0]])),
        ("/v1/chat/completions", chat([{"type": "image_url", "image_url": {"file_id": "f"}}])),
        ("/v1/responses", responses([FILES[1]])),
        ("/v1/messages", messages([FILES[2]])),
    ],
)
def test_the_reply_says_what_was_left_out(http, path, sent):
    reply = http.post(path, json=sent | {"model": "thinker", "stream": False})
    assert "Four." in reply.text and [each["code"] for each in reply.json()["warnings"]] == ["ignored_content"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", lambda system: {"messages": [{"role": "system", "content": system}, HI]}),
        ("/v1/responses", lambda system: {"instructions": system, "input": "Hi"}),
        ("/v1/responses", lambda system: {"input": [{"role": "developer", "content": system}, HI]}),
        ("/v1/messages", lambda system: {"system": system, "messages": [HI]}),
        ("/api/chat", lambda system: {"messages": [{"role": "system", "content": system}, HI]}),
        ("/api/generate", lambda system: {"system": system, "prompt": "Hi"}),
    ],
)
def test_the_billing_line_never_reaches_the_model(http, path, fields):
    def prompt_tokens(system):
        reply = http.post(path, json=fields(system) | {"stream": False}).json()
        usage = reply.get("usage", reply)
        names = "prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count"
        return sum(usage.get(name, 0) for name in names)

    assert prompt_tokens(f"{LINE}\n{RULES}") == prompt_tokens(RULES) > len(RULES)


@pytest.mark.parametrize(
    ("systems", "kept"),
    [
        ([[text(LINE), text(RULES)]], RULES),
        ([LINE, RULES], RULES),
        ([LINE + RULES], RULES),
        ([f"{LINE} {RULES}"], RULES),
        ([f"\n{LINE}\r\n\r\n{RULES}"], RULES),
        ([f"x-anthropic-billing-header: a new form\n{RULES}"], RULES),
        ([f"A proxy's rule.\n{LINE}\n{RULES}"], f"A proxy's rule.\n{RULES}"),
        ([f"Explain {LINE}"], f"Explain {LINE}"),
    ],
)
def test_only_the_billing_line_goes_however_a_proxy_joins_the_blocks(http, systems, kept):
    sent = [*({"role": "system", "content": each} for each in systems), {"role": "user", "content": LINE}]
    prompt = http.post("/apply-template", json={"messages": sent}).json()["prompt"]
    assert prompt.startswith(f"<|im_start|>system\n{kept}<|im_end|>\n<|im_start|>user\n{LINE}<")
