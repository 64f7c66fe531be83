from llamaserve.core.requests import ChatRequest, Message, Tool
from llamaserve.core.sampling import Sampling
from llamaserve.service.admission import without_surrogates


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
