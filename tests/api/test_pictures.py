"""A picture reaches the model from every place where a client puts one."""

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.support.projectors import base64_of, data_url, empty_png, file_of, noise, write_projector, write_seeing_model
from tests.support.random_models import write_random_model
from tests.support.scripts import agent
from tests.support.server import llamaserve, serve

CAT, DOG = noise(1), noise(2)
ROWS = 16 + 2  # of a picture, with the markers around it
MARK = "<__media__>"
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    seeing = write_seeing_model(folder / "seeing", "gemma3")
    models = {
        "seer": seeing,
        "keen": write_seeing_model(folder / "keen", "qwen35"),
        "small": {"path": seeing, "context": 256, "overflow": "trim"},
        "roomy": {"path": seeing, "context": 8192},
        "blindfolded": {"path": seeing, "projector": "none"},
        "blind": agent("Hello"),
        "later": write_random_model(tmp_path_factory.mktemp("later") / "later.gguf", "gemma3"),
    }
    with serve(folder, models, env={"LLAMASERVE_MAX_PICTURES": "30"}) as server:
        yield server


@pytest.fixture(scope="module")
def post(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield lambda path, **body: client.post(path, json=body)


def text(words):
    return {"type": "text", "text": words}


def image(picture, **more):
    return {
        "type": "image_url",
        "image_url": {"url": picture if isinstance(picture, str) else data_url(picture), **more},
    }


def user(*content):
    return {"role": "user", "content": list(content)}


def block(picture):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(picture)}}


def after_a_tool(*content):
    return [user(text("Look")), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": list(content)}]


def test_every_official_client_gives_the_model_the_same_picture(server, post):
    def said(picture):
        greedy = {"model": "keen", "temperature": 0}
        chat = server.openai.chat.completions.create(
            messages=[user(image(picture), text("Hm"))], max_tokens=24, **greedy
        )
        parts = [{"type": "input_image", "image_url": data_url(picture), "detail": "auto"}, text("Hm")]
        response = server.openai.responses.create(input=[user(*parts)], max_output_tokens=24, **greedy)
        message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
            model="keen", messages=[user(block(picture), text("Hm"))], max_tokens=24, extra_body={"temperature": 0}
        )
        client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 24}
        raw = {"prompt_string": f"<|im_start|>user\n{MARK}Hm<|im_end|>\n<|im_start|>assistant\n"}
        native = post("/completion", prompt=raw | {"multimodal_data": [base64_of(picture)]}, n_predict=24, **greedy)
        warnings = [*chat.model_extra.get("warnings", ()), *response.model_extra.get("warnings", ())]
        assert {warning["code"] for warning in warnings} <= {"empty_reply"}  # random weights may write only blanks
        assert native.json()["prompt"] == raw["prompt_string"]
        (only,) = {
            chat.choices[0].message.content,
            response.output_text,
            message.content[0].text,
            client.chat(
                "keen", [{"role": "user", "content": "Hm", "images": [file_of(picture)]}], options=options
            ).message.content,
            client.generate("keen", "Hm", images=[file_of(picture)], options=options).response,
            native.json()["content"],
        }
        return only

    assert said(CAT) != said(DOG)


def test_pictures_stand_in_order_with_the_text_in_any_turn(post):
    messages = [
        {"role": "system", "content": [image(DOG)]},
        user(text("a"), image(CAT), image(DOG), text("b"), text(f"c {MARK} <start_of_image>")),
        {"role": "assistant", "content": "ok"},
        user(text("d"), image(CAT)),
    ]
    prompt = post("/apply-template", messages=messages).json()["prompt"]
    assert f"system\n{MARK}<" in prompt and f"a{MARK}{MARK}b\nc {MARK} <" in prompt and f"d{MARK}<" in prompt
    typed = len(MARK) + len("<start_of_image>")  # what a user types stays text, at a token a byte
    without = len(
        prompt.replace(MARK, "").replace("<start_of_image>", "").replace("<|im_start|>", "x").replace("<|im_end|>", "x")
    )
    reply = post("/v1/chat/completions", messages=messages, max_tokens=1).json()
    assert reply["usage"]["prompt_tokens"] == without + typed + 4 * ROWS


def test_token_counts_include_pictures_and_those_in_a_tool_s_result(post):
    def anthropic_count(*content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = user({"type": "tool_result", "tool_use_id": "a", "content": [text("x"), *content]})
        return post("/v1/messages/count_tokens", messages=[user(text("Look")), call, result]).json()["input_tokens"]

    def responses_count(*content):
        call = {"type": "function_call", "call_id": "a", "name": "look"}
        result = {"type": "function_call_output", "call_id": "a", "output": [text("x"), *content]}
        return post("/v1/responses/input_tokens", input=[user(text("Look")), call, result]).json()["input_tokens"]

    def chat_count(*content):
        reply = post("/v1/chat/completions", messages=after_a_tool(text("x"), *content), max_tokens=1)
        return reply.json()["usage"]["prompt_tokens"]

    assert anthropic_count(block(CAT), block(DOG)) == anthropic_count() + 2 * ROWS
    assert responses_count({"type": "input_image", "image_url": data_url(CAT)}) == responses_count() + ROWS
    assert chat_count(image(CAT)) == chat_count() + ROWS


def test_a_stored_response_keeps_its_picture(server):
    first = server.openai.responses.create(
        model="seer", input=[user({"type": "input_image", "image_url": data_url(noise(9))})], max_output_tokens=1
    )
    second = server.openai.responses.create(model="seer", previous_response_id=first.id, input="?", max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens > ROWS


def test_the_same_pixels_in_another_file_hit_the_cache(post):
    def cached(source):
        reply = post("/v1/chat/completions", messages=[user(image(source), text("?"))], max_tokens=1).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(base64_of(noise(7))) < ROWS < cached(base64_of(noise(7), "BMP"))


def test_trimming_counts_pictures_and_drops_them_with_their_turns(post):
    turns = [each for seed in range(12) for each in (user(image(noise(seed))), {"role": "assistant", "content": "ok"})]
    reply = post("/v1/chat/completions", model="small", messages=[*turns, user(image(CAT))], max_tokens=8).json()
    assert [warning["code"] for warning in reply["warnings"]] == ["history_trimmed"]
    assert 2 * ROWS < reply["usage"]["prompt_tokens"] <= 256 - 8


@pytest.mark.parametrize("model", ["seer", "blindfolded", "blind"])
def test_capabilities(server, model):
    def get(path):
        return httpx.get(f"{server.url}{path}", timeout=60).json()

    said = [
        "image" in get(f"/v1/models/{model}")["architecture"]["input_modalities"],
        get(f"/api/v0/models/{model}")["type"] == "vlm",
        get(f"/props?model={model}")["modalities"]["vision"],
        "vision" in ollama.Client(server.url).show(model).capabilities,
    ]
    assert said == [model == "seer"] * 4


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        ([CAT, "data:image/png;base64,AAAA"], "Picture 2 of 2 is damaged"),
        (["https://example.invalid/cat.png"], "Picture 1 of 1 is a URL or a path, .* in base64"),
        ([empty_png(30_000)], "Picture 1 of 1 is too large: the limit .* is 67108864 pixels"),
        ([CAT] * 31, r"31 pictures, and the limit \(max_pictures\) is 30"),
    ],
)
def test_a_bad_picture_is_named_with_its_limit(server, pictures, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.openai.chat.completions.create(model="seer", messages=[user(*map(image, pictures))])


@pytest.mark.parametrize(("model", "cause"), [("blind", "has no projector"), ("blindfolded", "`projector: none`")])
def test_a_model_that_cannot_see_says_so_and_names_those_that_can(server, model, cause):
    with pytest.raises(openai.BadRequestError, match=f"can't see.*{cause}.*can see: seer, keen, small"):
        server.openai.chat.completions.create(model=model, messages=[user(image(CAT))])


@pytest.mark.parametrize(("model", "source"), [("blind", CAT), ("seer", "AAAA"), ("seer", "https://example.invalid/a")])
def test_in_a_tool_s_result_it_is_only_a_warning(post, model, source):
    reply = post("/apply-template", model=model, messages=after_a_tool(text("Saw "), image(source))).json()
    assert "Saw [left out: not text]" in reply["prompt"]
    assert "ignored_content" in [warning["code"] for warning in reply["warnings"]]


@pytest.mark.parametrize("place", ["result", "user"])
def test_a_long_run_of_screenshots_loses_its_oldest_in_blocks(post, place):
    def history(steps):
        messages = [user(text("Copy this"), image(CAT))]
        for step in range(steps):
            shot = [text(f"Step {step}:"), image(noise(step))]
            result = {"role": "tool", "content": shot if place == "result" else "Taken"}
            messages += [
                {"role": "assistant", "tool_calls": [CALL]},
                result,
                *([user(*shot)] if place == "user" else []),
            ]
        return messages

    whole, cut, later = (post("/apply-template", messages=history(steps)).json() for steps in (29, 30, 36))
    assert (whole["prompt"].count(MARK), cut["prompt"].count(MARK), later["prompt"].count(MARK)) == (30, 24, 30)
    assert all(
        each in cut["prompt"] for each in (f"this{MARK}", "Step 6:[left out: an older picture]", f"Step 7:{MARK}")
    )
    assert later["prompt"].startswith(cut["prompt"].removesuffix("<|im_start|>assistant\n"))
    reply = post("/v1/chat/completions", model="roomy", messages=history(30), max_tokens=1).json()
    assert "ignored_content" in [warning["code"] for warning in reply["warnings"]]


def test_screenshots_pass_the_limit_in_the_other_dialects(post):
    def count(path, field, call, result):
        def tokens(steps):
            items = [user(text("Go")), *(each for _ in range(steps) for each in (call, result))]
            reply = post(path, model="roomy", **{field: items}, stream=False, options={"num_predict": 1}).json()
            return reply.get("input_tokens") or reply["prompt_eval_count"]

        # The 31st step adds its own tokens, and 7 pictures become stand-ins at a token a byte.
        return tokens(31) - 2 * tokens(30) + tokens(29) == 7 * (len("[left out: an older picture]") - ROWS)

    call = {"type": "function_call", "call_id": "a", "name": "look"}
    result = {"type": "function_call_output", "call_id": "a", "output": [image(CAT)]}
    assert count("/v1/responses/input_tokens", "input", call, result)
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
    result = user({"type": "tool_result", "tool_use_id": "a", "content": [block(CAT)]})
    assert count("/v1/messages/count_tokens", "messages", call, result)
    call, result = {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "images": [base64_of(CAT)]}
    assert count("/api/chat", "messages", call, result)


@pytest.mark.parametrize(
    ("words", "count", "placed"),
    [
        ("a[img]b[img]c", 2, f"a{MARK}b{MARK}c"),
        ("a[img]b", 2, f"{MARK}a{MARK}b"),
        ("a[img]b[img]", 1, f"a{MARK}b[img]"),
        ("a[img]b[img-0]", 0, "a[img]b[img-0]"),
    ],
)
def test_ollamas_tags_say_where_the_pictures_go(post, words, count, placed):
    message = {"role": "user", "content": words, "images": [base64_of(CAT)] * count}
    assert f"user\n{placed}<|im_end|>" in post("/apply-template", messages=[message]).json()["prompt"]


def test_ollamas_tags_give_the_model_the_same_prompt_on_each_route(post):
    cat, dog = base64_of(CAT), base64_of(DOG)
    greedy = {"model": "keen", "stream": False, "options": {"temperature": 0, "num_predict": 24}}
    parts = user(text("a"), image(CAT), text("b"), image(DOG))
    raw = "<|im_start|>user\na[img-1]b[img-0]<|im_end|>\n<|im_start|>assistant\n"
    replies = [
        post("/api/chat", messages=[parts], **greedy).json(),
        post(
            "/api/chat", messages=[{"role": "user", "content": "a[img]b[img]", "images": [cat, dog]}], **greedy
        ).json(),
        post("/api/generate", prompt="a[img]b[img]", images=[cat, dog], **greedy).json(),
        post("/api/generate", prompt=raw, raw=True, images=[dog, cat], **greedy).json(),
    ]
    said = [
        (each["prompt_eval_count"], each["message"]["content"] if "message" in each else each["response"])
        for each in replies
    ]
    assert said == said[:1] * 4


def test_detail_low_is_not_ignored_in_silence(post):
    (warning,) = post("/apply-template", messages=[user(image(CAT, detail="low"))]).json()["warnings"]
    assert "image_tokens" in warning["message"]


def test_multimodal_data_needs_a_marker_for_each_picture(post):
    response = post("/completion", prompt={"prompt_string": "Hm", "multimodal_data": [base64_of(CAT)]})
    assert response.status_code == 400 and MARK in response.json()["error"]["message"]


def test_a_prompt_may_be_a_picture_alone(post):
    reply = post("/completion", prompt=[{"prompt_string": MARK, "multimodal_data": [base64_of(CAT)]}, "a"], n_predict=1)
    assert [each["tokens_evaluated"] for each in reply.json()] == [ROWS, 1]


@pytest.mark.slow
def test_a_projector_that_appears_beside_a_loaded_model_is_used(server, post, tmp_path_factory):
    def ask(*content):
        return post("/v1/chat/completions", model="later", messages=[user(*content)], max_tokens=1).status_code

    assert (ask(text("Hi")), ask(image(CAT))) == (200, 400)
    write_projector(tmp_path_factory.getbasetemp() / "later0" / "later-mmproj.gguf")
    assert ask(image(CAT)) == 200


@pytest.mark.slow
def test_the_terminal_chat_takes_a_picture_s_path(server, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASERVE_PORT", server.url.rpartition(":")[2])
    (path := tmp_path / "my cat.png").write_bytes(b"not a picture")
    assert "Picture 1 of 1 is damaged" in llamaserve("chat", "seer", f"What is '{path}'?").stderr
    assert "can't see pictures" in llamaserve("chat", "blind", f"What is {path}?").stderr
    path.write_bytes(file_of(CAT))
    result = llamaserve("chat", "small", stdin=f"What is {path}?\n")
    assert result.returncode == 0 and "Added the picture" in result.stderr
    assert "Added" not in llamaserve("chat", "small", "-", stdin=str(path)[-150:]).stderr
