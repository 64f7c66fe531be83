import pytest

from llamaserve.cli.chat.conversation import describe_timings


@pytest.mark.parametrize(
    ("tokens", "milliseconds", "reply"),
    [
        (101, 2000, "101 tokens in 2.00 s, 50.0 tokens/s"),
        (1, 0.01, "1 token in 0.00 s"),
        (2, 0.02, "2 tokens in 0.00 s"),
        (2, 30, "2 tokens in 0.03 s"),
        (5, 0.02, "5 tokens in 0.00 s"),
    ],
)
def test_a_speed_is_shown_only_where_it_could_be_measured(tokens, milliseconds, reply):
    timings = {"prompt_n": 20, "cache_n": 5, "prompt_ms": 100, "predicted_n": tokens, "predicted_ms": milliseconds}
    assert describe_timings(timings) == f"Prompt: 25 tokens (5 cached) in 0.10 s, 200.0 tokens/s. Reply: {reply}."
