import pytest

from tests.support.frames import events, ignored_fields


@pytest.fixture
def post(http):
    return lambda **body: http.post("/completion", json={"prompt": "Go:", **body})


@pytest.mark.parametrize(
    ("fields", "text", "stop_type", "word"),
    [
        ({"n_predict": -2}, "Hello there, moon 🌙", "eos", ""),
        ({"n_predict": 2}, "Hello there", "limit", ""),
        ({"stop": [" moon"]}, "Hello there,", "word", " moon"),
    ],
)
def test_plain_and_streamed(post, fields, text, stop_type, word):
    plain, chunks = post(**fields).json(), events(post(**fields, stream=True))
    assert plain["content"] == "".join(chunk["content"] for chunk in chunks) == text
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    for end in (plain, chunks[-1]):
        assert (end["stop_type"], end["stopping_word"], end["truncated"]) == (stop_type, word, False)
        assert end["timings"]["prompt_n"] + end["timings"]["cache_n"] == end["tokens_evaluated"] == 3


def test_several_prompts_give_a_list(post):
    assert [(each["index"], each["tokens_evaluated"]) for each in post(prompt=["a", [98, 99]]).json()] == [
        (0, 1),
        (1, 2),
    ]


def test_probabilities(post):
    entries = post(n_probs=4, n_predict=2).json()["completion_probabilities"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [("Hello", 4), (" there", 4)]
    assert all(chunk["completion_probabilities"] for chunk in events(post(n_probs=1, n_predict=2, stream=True))[:-1])


def test_ignore_eos(post):
    assert post(ignore_eos=True, n_predict=12).json()["tokens_predicted"] == 12
    assert ignored_fields(post(ignore_eos=True, grammar='root ::= "a"').json()) == {"ignore_eos"}


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_llama_servers_shape(post, stream):
    response = post(prompt="x" * 600, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (600, 512)


def test_infill_as_an_editor_asks(http):
    body = {
        "model": "coder",
        "input_prefix": "def f():\n",
        "input_suffix": "\n",
        "prompt": "  ",
        "input_extra": [{"filename": "a.py", "text": "x" * 100}],
        "samplers": ["top_k", "top_p", "infill"],
        "n_indent": 2,
        "t_max_predict_ms": 500,
    }
    reply = http.post("/infill", json=body).json()
    assert reply["content"] == "return 42"
    assert reply["tokens_cached"] > 115
    assert ignored_fields(reply) == {"samplers", "n_indent", "t_max_predict_ms"}
    assert http.post("/infill", json=body | {"n_predict": 0}).json()["content"] == ""
    assert http.post("/infill", json=body | {"model": "hello"}).status_code == 400


def test_the_speed_leaves_out_the_token_that_came_with_the_prompt(post):
    timings = post(n_predict=1).json()["timings"]
    assert (timings["predicted_n"], timings["predicted_per_second"]) == (1, 0)
