import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.scheduler.loop_guard import ends_in_cycle


def searchable(tokens):
    return "".join(map(chr, tokens))


@pytest.mark.parametrize(("period", "length"), [(1, 512), (7, 512), (128, 512), (129, 516), (700, 2800)])
def test_a_cycle_counts_from_four_repeats_and_512_tokens(period, length):
    cycle = searchable(index % period for index in range(length))
    assert ends_in_cycle(searchable([9000, 9001]) + cycle)
    assert not ends_in_cycle(searchable([9000, 9001]) + cycle[1:])


def test_rows_that_are_merely_alike_are_no_cycle():
    assert not ends_in_cycle("".join(f"| {row} | {'.' * 60} | yes |\n" for row in range(200)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=3), st.integers(1, 250)), max_size=3), st.integers(1, 5))
def test_it_agrees_with_the_definition(runs, repeats):
    reply = "".join(text * count for text, count in runs) * repeats
    spans = ((period, max(512, 4 * period)) for period in range(1, len(reply) // 4 + 1))
    expected = any(span <= len(reply) and reply.endswith(reply[-span:-period]) for period, span in spans)
    assert ends_in_cycle(reply) == expected
