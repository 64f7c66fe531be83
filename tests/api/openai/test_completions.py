import pytest

from tests.support.frames import events

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client marks this route as legacy
GREETING = "Hello there, moon 🌙"


@pytest.fixture
def complete(scripted):
    return lambda **fields: scripted.openai.completions.create(**{"model": "hello", "prompt": "Go:", **fields})


def test_plain_and_streamed(complete):
    reply = complete()
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.prompt_tokens) == (GREETING, "stop", 3)
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == GREETING


@pytest.mark.parametrize(
    ("prompt", "echoes"),
    [
        ("ab", ["ab"]),
        (["a", "b"], ["a", "b"]),
        ([97, 98], ["ab"]),
        ([97, "12"], ["a12"]),
        ([[97], "b", [99, "d"]], ["a", "b", "cd"]),
    ],
)
def test_each_prompt_gets_n_choices(complete, prompt, echoes):
    fields = {"prompt": prompt, "n": 2, "echo": True, "max_tokens": 1}
    wanted = [f"{echo}Hello" for echo in echoes for _ in range(2)]
    assert [choice.text for choice in complete(**fields).choices] == wanted
    streamed = [""] * len(wanted)
    for chunk in complete(**fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


def test_logprobs_in_the_older_form(complete):
    logprobs = complete(logprobs=2, max_tokens=3).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["Hello", " there", ","], [0, 5, 11])
    assert [
        top[token] for top, token in zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
    ] == logprobs.token_logprobs


def test_a_suffix_fills_in_the_middle(complete, http):
    reply = complete(model="coder", prompt="ab", suffix="c")
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("return 42", 6)
    chunks = events(http.post("/v1/fim/completions", json={"model": "coder", "prompt": "ab", "stream": True}))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "return 42"


@pytest.mark.parametrize(
    "fields", [{"prompt": []}, {"prompt": [10**6]}, {"prompt": [-1]}, {"prompt": [1], "suffix": "a"}]
)
def test_bad_prompts(http, fields):
    assert http.post("/v1/completions", json=fields).status_code == 400


def test_too_many_prompts_are_refused_before_any_is_echoed(http):
    response = http.post("/v1/completions", json={"prompt": [[10**6]] * 65, "echo": True})
    assert "max_choices" in response.json()["error"]["message"]
