import random

import pytest

from llamaserve.scheduler.thread_counts import ThreadCounts


class Machine:
    """A step waits for its slowest thread, so one thread too many costs more than one too few."""

    def __init__(self, cores):
        self.cores = self.free = cores
        self.counts, self.now, self._rng = ThreadCounts(cores), 0, random.Random(0)

    def seconds(self, threads, size):
        return 0.02 * (1 + size / 6) / threads**0.85 * (5 if threads > self.free else 1)

    def efficiency(self, steps, size=1):
        start = self.now
        for step in range(steps):
            threads = self.counts.choose(size, self.now)
            seconds = self.seconds(threads, size) * self._rng.uniform(0.95, 1.1)
            self.now += seconds
            self.counts.record(size, step * size % 2000, threads, seconds, self.now)
        return steps * 1.025 * self.seconds(self.free, size) / (self.now - start)


@pytest.mark.parametrize("size", [1, 512])
@pytest.mark.parametrize("cores", [1, 2, 8])
def test_an_idle_machine_keeps_all_its_threads(cores, size):
    assert Machine(cores).efficiency(1000, size) > 0.99


@pytest.mark.parametrize("cores", [2, 8])
def test_replies_soon_give_up_one_core_that_gets_busy(cores):
    machine = Machine(cores)
    machine.efficiency(200)
    machine.free = cores - 1
    assert machine.efficiency(128) > 0.8


@pytest.mark.parametrize(("cores", "free", "steps_to_settle"), [(2, 1, 129), (8, 7, 129), (8, 4, 2129)])
def test_replies_follow_a_machine_that_gets_busy_and_free_again(cores, free, steps_to_settle):
    machine = Machine(cores)
    machine.efficiency(200)
    machine.free = free
    machine.efficiency(steps_to_settle)
    assert machine.efficiency(500) > 0.9
    machine.free = cores
    machine.now += 5
    machine.efficiency(40)
    assert machine.efficiency(128) > 0.97


def test_a_machine_that_was_busy_from_the_start():
    machine = Machine(2)
    machine.free = 1
    assert machine.efficiency(128) > 0.85
    machine.efficiency(3, 512)
    assert machine.counts.choose(512, machine.now + 1) == 1


def test_prompts_learn_by_themselves():
    machine = Machine(2)
    machine.efficiency(12, 512)
    machine.free = 1
    machine.efficiency(4, 512)
    assert machine.efficiency(20, 512) > 0.85
