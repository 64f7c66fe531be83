from itertools import groupby
from types import SimpleNamespace

from llamaserve.scheduler.batching import AdapterTurns
from llamaserve.scheduler.tokens import Tokens

SETS = (), ((b"a", 1.0),), ((b"a", 0.5),)


def turns_taken(step_seconds):
    turns, taken = AdapterTurns(), []
    running = [SimpleNamespace(tokens=Tokens(adapters=each)) for each in (*SETS, *SETS[:1] * 5)]
    for _ in range(96):
        (adapters,) = {sequence.tokens.adapters for sequence in turns.whose_turn(running)}
        taken.append(adapters)
        turns.record(step_seconds)
    return [(adapters, len(list(steps))) for adapters, steps in groupby(taken)]


def test_sets_take_equal_turns_of_many_steps():
    assert turns_taken(0.01) == [(each, 16) for each in SETS * 2]


def test_a_turn_of_slow_steps_ends_after_a_second():
    assert turns_taken(0.5)[:3] == [(each, 2) for each in SETS]


def test_no_prefix_is_common_to_two_sets():
    assert [Tokens([1, 2], adapters=each).common_prefix(Tokens([1, 2], adapters=SETS[1])) for each in SETS] == [0, 2, 0]
