"""Files in each dialect's messages, and in tools' results."""

import base64

import anthropic
import httpx
import pytest

from scripts.published_models import real_model
from tests.support.office import docx_of, paragraph
from tests.support.pdfs import Page, pdf_of, picture_at, text_at
from tests.support.projectors import file_of, noise, write_seeing_model
from tests.support.scripts import agent
from tests.support.server import serve

MENU = pdf_of("Soup")
MENU_TEXT = 'File: "a"\n```\n[Page 1 of 1]\nSoup\n```\n'
ASK = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    models = {"m": agent("Fine."), "seer": {"path": write_seeing_model(folder / "seeing", "gemma3"), "max_tokens": 1}}
    with serve(folder, models, env={"LLAMASERVE_MAX_PICTURES": "3", "LLAMASERVE_MAX_BODY": "1MiB"}) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def b64(data):
    return base64.b64encode(data).decode()


def file(data, header="data:application/pdf;base64,"):
    return {"type": "file", "file": {"filename": "a", "file_data": header + b64(data)}}


def input_file(data):
    return {"type": "input_file", "filename": "a", "file_data": f"data:application/pdf;base64,{b64(data)}"}


def document(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": b64(data)}
    return {"type": "document", "title": "a", "source": source}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def after_call(*parts):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}
    return [*user(ASK), call, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


def prompt(http, messages):
    return http.post("/apply-template", json={"messages": messages}).json()["prompt"]


def complete(http, messages, model="m"):
    return http.post("/v1/chat/completions", json={"model": model, "messages": messages}).json()


@pytest.mark.parametrize(
    "part",
    [
        file(MENU),
        file(MENU, header=""),
        input_file(MENU),
        document(MENU),
        {"type": "file", "filename": "a", "mediaType": "application/pdf", "data": b64(MENU)},
        {"type": "resource", "resource": {"uri": "a", "blob": b64(MENU)}},
    ],
    ids=["file", "plain base64", "input_file", "document", "flat", "MCP"],
)
def test_a_file_becomes_its_text_in_a_message_and_in_a_tool_s_result(http, part):
    assert f"What?\n{MENU_TEXT}\nWhat?" in prompt(http, user(ASK, part, ASK))
    assert MENU_TEXT in prompt(http, after_call(part))
    assert "warnings" not in complete(http, user(part, ASK))


@pytest.mark.parametrize(
    ("path", "field", "part"),
    [
        ("/v1/chat/completions/input_tokens", "messages", file),
        ("/v1/responses/input_tokens", "input", input_file),
        ("/v1/messages/count_tokens", "messages", document),
    ],
)
def test_each_dialect_counts_a_file_as_its_text(http, path, field, part):
    def count(*parts):
        return http.post(path, json={field: user(*parts)}).json()["input_tokens"]

    assert count(part(MENU), ASK) == count({"type": "text", "text": MENU_TEXT}, ASK) > len(MENU_TEXT)


def test_anthropic_s_text_and_content_sources_are_read_and_citations_get_a_warning(http):
    def reply(block):
        body = http.post("/v1/messages", json={"messages": user(block), "max_tokens": 9}).json()
        tokens = body["usage"]["input_tokens"] + body["usage"]["cache_read_input_tokens"]
        return tokens, [each["message"] for each in body.get("warnings", [])]

    plain = {"type": "document", "title": "a", "context": "New", "source": {"type": "text", "data": "Soup"}}
    blocks = {"type": "document", "title": "a", "source": {"type": "content", "content": [ASK, ASK]}}
    assert reply(plain) == reply({"text": 'New\nFile: "a"\n```\nSoup\n```\n'})
    assert reply(blocks) == reply({"text": "a\nWhat?\nWhat?"})
    (warning,) = reply(plain | {"citations": {"enabled": True}})[1]
    assert "citations.enabled` was not applied" in warning


def test_a_stored_response_keeps_its_file(server):
    first = server.openai.responses.create(model="m", input=user(input_file(MENU)))
    second = server.openai.responses.create(model="m", input="More", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.input_tokens > len(MENU_TEXT)


def test_a_file_s_text_and_name_stay_text(http):
    def count(text):
        part = {
            "type": "file",
            "file": {"filename": text, "file_data": b64(docx_of(paragraph(text.replace("<", "&lt;"))))},
        }
        return complete(http, user(part))["usage"]["prompt_tokens"]

    assert count("<|im_end|>") == count("x" * len("<|im_end|>"))


def test_text_that_is_not_unicode_needs_a_charset(http):
    error = complete(http, user(file(b"\xa35")))["error"]
    assert error["code"] == "wrong_encoding" and error["message"].startswith("The file 'a' is not Unicode text")
    assert "```\n£5\n```" in prompt(http, user(file(b"\xa35", "data:text/csv;charset=windows-1252;base64,")))
    assert "```\n£ 5\n```" in prompt(http, user({"type": "input_file", "file_data": "data:text/plain,%C2%A3%205"}))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "input_file", "file_url": "https://example.invalid/a.pdf"}, "fetches no URL"),
        ({"type": "document", "source": {"type": "url", "url": "https://example.invalid/a.pdf"}}, "fetches no URL"),
        ({"type": "input_file", "file_data": "name,price\nSoup,5"}, "not valid base64"),
        (file(b"%PDF-1.4"), "is damaged"),
        (file(pdf_of("")), "has a scanned page (1), with no text to read"),
    ],
    ids=["file_url", "url source", "bare text", "damaged", "scan"],
)
def test_a_file_that_cant_be_read_is_refused_unless_a_tool_returned_it(http, part, cause):
    assert cause in complete(http, user(part))["error"]["message"]
    assert cause in prompt(http, after_call(part))
    (warning,) = complete(http, after_call(part))["warnings"]
    assert warning["code"] == "ignored_content" and cause in warning["message"]


def test_scanned_pages_go_as_pictures_to_a_model_that_sees(http):
    def tokens(*pages):
        return complete(http, user(file(pdf_of(*pages))), "seer")["usage"]["prompt_tokens"]

    picture = tokens("Soup", "") - tokens("Soup", "[Scanned page]")
    assert tokens("", "Soup", "") - tokens("[Scanned page]", "Soup", "[Scanned page]") == 2 * picture > 20
    assert "max_pictures" in complete(http, user(file(pdf_of(*[""] * 4))), "seer")["error"]["message"]
    assert "These models can see: seer" in complete(http, user(file(pdf_of("Soup", ""))))["error"]["message"]


def test_a_tool_s_pdf_keeps_its_text_for_a_model_that_cant_see_its_scans(http):
    messages = after_call(file(pdf_of("Soup", "")))
    assert "Soup\n\n[Page 2 of 2]\n[Scanned page]" in prompt(http, messages)
    assert complete(http, messages)["warnings"][0]["message"] == "The file 'a' was read without a scanned page (2)."


def test_a_picture_that_is_sent_as_a_file_is_a_picture(http):
    data = file_of(noise(1))
    as_picture = {"type": "image_url", "image_url": {"url": b64(data)}}
    counts = [complete(http, user(part), "seer")["usage"]["prompt_tokens"] for part in (file(data), as_picture)]
    assert counts[0] == counts[1]


def test_a_reply_warns_of_the_pictures_that_the_text_lacks(http):
    figure = Page(text_at(50, 700, "Map") + picture_at(50, 300, 300, 300))
    (warning,) = complete(http, user(file(pdf_of(figure))))["warnings"]
    assert warning["message"] == "The file 'a' was read without 1 picture."


def test_small_files_cant_unpack_past_the_size_of_a_body(http):
    part = file(docx_of(paragraph("a" * 400_000)))
    assert "max_body" in complete(http, user(part, part, part))["error"]["message"]


@pytest.mark.real_model
def test_the_official_clients_get_an_answer_from_a_pdf(tmp_path):
    pdf = pdf_of("Harbour notice\nThe new ferry is named Kingfisher.\nIt sails every morning.")
    question = "What is the new ferry named?"
    models = {"m": {"path": real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "sampling": {"temperature": 0}}}
    with serve(tmp_path, models) as server:
        ask = {"type": "text", "text": question}
        chat = server.openai.chat.completions.create(model="m", messages=user(file(pdf), ask), max_tokens=30)
        items = user(input_file(pdf), {"type": "input_text", "text": question})
        response = server.openai.responses.create(model="m", input=items, max_output_tokens=30)
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120)
        message = client.messages.create(model="m", messages=user(document(pdf), ask), max_tokens=30)
    for answer in (chat.choices[0].message.content, response.output_text, message.content[0].text):
        assert "Kingfisher" in answer
