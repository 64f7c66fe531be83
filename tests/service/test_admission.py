import pytest

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import ChatRequest, CompletionRequest, EmbedRequest, Message, RerankRequest, Tool
from llamaserve.core.sampling import Sampling
from llamaserve.service.admission import check_limits, without_surrogates
from llamaserve.settings import Settings

SETTINGS = Settings(max_messages=4, max_stop_strings=4, max_choices=4, max_schema=400, max_inputs=4)


@pytest.mark.parametrize(
    ("limit", "request_of"),
    [
        ("max_messages", lambda n: ChatRequest(messages=(Message("user"),) * n)),
        ("max_stop_strings", lambda n: ChatRequest(messages=(), stop=("a",) * n)),
        ("max_choices", lambda n: ChatRequest(messages=(), choices=n)),
        ("max_choices", lambda n: CompletionRequest(prompts=(("a",),) * 2, choices=n - 2)),
        ("max_schema", lambda n: ChatRequest(messages=(), schema={"title": "a" * 90 * n})),
        ("max_schema", lambda n: ChatRequest(messages=(), gbnf="a" * 90 * n)),
        ("max_schema", lambda n: ChatRequest(messages=(), tools=(Tool("a", "b" * 80, {}),) * n)),
        ("max_inputs", lambda n: ChatRequest(messages=(), logit_bias=dict.fromkeys(map(str, range(n)), 1))),
        ("max_inputs", lambda n: EmbedRequest(inputs=["a"] * n)),
        ("max_inputs", lambda n: RerankRequest(query="q", documents=["a"] * n)),
    ],
)
def test_one_past_a_limit_is_refused_with_its_name(limit, request_of):
    check_limits(request_of(4), SETTINGS)
    with pytest.raises(LimitExceeded, match=f"{limit}.*LLAMASERVE_{limit.upper()}"):
        check_limits(request_of(5), SETTINGS)


def request_with(text):
    return ChatRequest(
        messages=(Message("user", text),),
        tools=(Tool("f", text, {"properties": {text: {"enum": [text, 1, None]}}}),),
        stop=(text,),
        logit_bias={text: 1.0},
        sampling=Sampling.model_construct(dry_sequence_breakers=(text,)),
    )


def test_half_a_character_is_replaced_wherever_it_is():
    assert without_surrogates(request_with("a\ud83db")) == request_with("a\ufffdb")


def test_whole_text_is_left_alone():
    assert without_surrogates(request_with("🌙\0é")) == request_with("🌙\0é")
