import random

import pytest

from llamaserve.scheduler.step_costs import StepCosts


def learned(times, depth=0):
    costs = StepCosts()
    for size, seconds in [*times.items()] * 4:
        costs.record(size, depth, seconds)
    return costs


def test_measured_sizes_keep_their_uneven_costs_and_whole_groups_lie_between():
    seconds = learned({1: 10, 3: 22, 4: 19, 8: 27, 16: 45, 32: 80}).curve(0)
    assert [seconds(size) for size in (3, 4, 64)] == pytest.approx([22, 19, 160])
    assert (seconds(8) + seconds(16)) / 2 < seconds(12) < seconds(16)


@pytest.mark.parametrize(("three", "stray"), [(22, 6), (10, 0), (9, 0)])
def test_a_token_beyond_a_whole_group_costs_what_it_does_in_the_smallest_steps(three, stray):
    seconds = learned({1: 10, 3: three, 4: 19, 8: 27, 16: 45, 32: 80}).curve(0)
    assert [seconds(size) for size in (9, 11, 34)] == pytest.approx([27 + stray, 27 + 3 * stray, 80 + 2 * stray])


def test_dear_odd_sizes_do_not_make_the_whole_group_between_them_look_dear():
    seconds = learned({1: 10, 4: 19, 8: 27, 11: 45, 13: 44, 16: 45, 32: 80}).curve(0)
    assert seconds(11) == pytest.approx(45)
    assert seconds(8) < seconds(12) < seconds(13) < seconds(11)


def test_a_depth_borrows_the_shallow_shape_until_it_has_its_own_measure():
    costs = learned({1: 10, 4: 20})
    costs.record(1, 3000, 25)
    assert costs.curve(3000)(4) == pytest.approx(50)
    costs.record(4, 3000, 70)
    assert (costs.curve(3000)(4), costs.curve(0)(4)) == pytest.approx((70, 20))


def test_a_size_that_was_measured_in_a_bad_moment_gets_a_fair_trial():
    costs = learned({1: 10, 128: 645})
    costs.record(8, 0, 900)
    assert costs.curve(0)(8) == pytest.approx(45)
    for _ in range(4):
        costs.record(8, 0, 60)
    assert costs.curve(0)(8) == pytest.approx(60, rel=0.05)


def test_noise_over_a_long_run_does_not_move_the_sizes_that_rest():
    rng, costs = random.Random(0), learned({1: 10, 4: 20, 16: 60})
    for _ in range(1900):
        size = rng.choice([1, 1, 1, 4])
        costs.record(size, 0, {1: 10, 4: 20}[size] * (1 + rng.expovariate(8)))
    seconds = costs.curve(0)
    assert [seconds(size) / seconds(1) for size in (4, 16)] == pytest.approx([2, 6], rel=0.1)


def test_one_slow_step_does_not_move_an_estimate():
    costs = learned({1: 10})
    costs.record(1, 0, 500)
    assert costs.curve(0)(1) < 11


def test_a_busy_spell_does_not_make_the_running_size_look_dearer_than_the_others():
    costs = learned({1: 10, 2: 15})
    for _ in range(10):
        costs.record(1, 0, 10)
    for _ in range(30):
        costs.record(1, 0, 20)
    assert costs.curve(0)(1) == pytest.approx(20, rel=0.05)
    assert costs.curve(0)(2) > 24


def test_a_size_that_once_looked_slow_is_forgotten_in_time():
    costs = learned({1: 10, 4: 20})
    costs.record(4, 3000, 900)
    assert costs.curve(3000)(4) == pytest.approx(900)
    for _ in range(10_000):
        costs.record(1, 3000, 25)
    assert costs.curve(3000)(4) == pytest.approx(50)


@pytest.mark.parametrize("growth", [0, 1 / 20_000, 1 / 2000, 1 / 500], ids=["flat", "GPU", "CPU", "steep"])
@pytest.mark.parametrize("size", [1, 512], ids=["reply", "prompt"])
def test_deep_steps_leave_the_price_of_shallow_ones_alone_however_cost_grows_with_depth(growth, size):
    times = {1: 20, 8: 25, 512: 400}
    rng, costs = random.Random(0), learned(times)
    for depth in range(0, 8000, size):
        costs.record(size, depth, times[size] * (1 + growth * depth) * (1 + rng.expovariate(30)))
    assert [costs.curve(0)(each) for each in times] == pytest.approx(list(times.values()), rel=0.2)
    assert costs.curve(16_000)(size) == pytest.approx(times[size] * (1 + growth * 16_000), rel=0.2)


@pytest.mark.parametrize(("after_a_switch", "lost"), [((14, 18), 12), ((10, 10), 0), ((10.5, 9), 0)])
def test_the_slow_steps_after_a_change_of_size_are_charged_to_the_change(after_a_switch, lost):
    costs = learned({1: 10, 4: 15})
    for _ in range(20):
        for size, seconds in [(4, 15), *((1, slow) for slow in after_a_switch), (1, 10), (1, 10)]:
            costs.record(size, 0, seconds)
    seconds = costs.curve(0)
    assert (seconds(1), seconds(4), costs.switch_cost(seconds)) == pytest.approx((10, 15, lost), rel=0.1)
    costs.record(4, 0, 15)
    assert costs.switch_cost(seconds) == 0  # they are lost already
