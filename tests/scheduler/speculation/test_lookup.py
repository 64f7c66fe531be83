import random

from llamaserve.scheduler.speculation.lookup import Lookup


def test_the_longest_match_wins_over_the_latest():
    assert Lookup([1, 2, 3, 70, 71, 9, 3, 80, 1, 2, 3], []).propose(2).tokens == [70, 71]


def test_no_match_gives_no_draft():
    assert Lookup([1, 2, 3], []).propose(8).tokens == []


def test_a_prediction_is_followed_from_the_first_token_and_found_again_after_an_edit():
    lookup = Lookup(range(100, 130), range(1, 40))
    assert lookup.propose(3).tokens == [1, 2, 3]
    for token in (1, 2, 99, 4, 5):
        lookup.add(token)
    assert lookup.propose(1).tokens == [6]


def test_an_interrupted_copy_goes_on_where_it_left_off():
    lookup = Lookup([*range(20), 50, 60, 50, 70, 0], [])
    for token in (*range(1, 20), 99, 50):
        lookup.add(token)
    assert lookup.propose(1).tokens == [60]


def test_trust_follows_how_the_guesses_fared():
    rng = random.Random(0)
    copying, composing = Lookup([*range(200), 0], []), Lookup(rng.choices(range(30), k=200), [])
    for token in range(1, 60):
        copying.add(token)
        composing.add(rng.randrange(30))
    assert copying.propose(8).probs[-1] > 0.8
    assert sum(composing.propose(8).probs) < 0.3
