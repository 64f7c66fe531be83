"""A simulation: the backend's steps cost what a GPU's or a CPU's would, and the drafter is right so often."""

import random

import pytest

from tests.support.fake_engine import FakeBackend, FakeEngine, FakeSampler
from tests.support.running import drain, job_of

TOKENS = 1500


def on_gpu(size):
    return 0.02 * (1 + 0.2 * (size - 1) / 7)  # a step of 8 costs 1.2 steps of 1


def on_cpu(size):
    return 0.069 + 0.029 * (size - 1)


class Source:
    def __init__(self, backend, reply, odds, step_seconds):
        self._backend, self._reply, self._odds, self._rng = backend, reply, odds, random.Random(0)
        self.step_seconds, self.prefill_seconds, self.behind = step_seconds, step_seconds / 10, 0

    def set_in_use(self, in_use):
        self.in_use = in_use

    def backlog(self, sequence):
        return self.behind

    def observe_step(self, spans):
        pass

    def draft(self, sequences, count):
        self._backend.seconds += count * self.step_seconds
        right = [self._reply[len(each.tokens) :][:count] for each in sequences]
        return [[id if self._rng.random() < self._odds else 1 for id in ids] for ids in right], self.step_seconds


@pytest.fixture
def speedup(monkeypatch):
    reply = random.Random(1).choices(range(2, 256), k=TOKENS + 20)  # text that no lookup can guess
    monkeypatch.setattr(FakeSampler, "sample", lambda self, row, _: (reply[len(self._backend.rows[row])], None))

    def speedup(cost, odds, step_seconds, memory="plain", always=False, behind=0):
        source = Source(backend := FakeBackend(memory, cost=cost), reply, odds, step_seconds)
        source.behind = behind
        engine = FakeEngine(backend, source=source, always=always)
        engine.add(job_of([2], id=0, max_tokens=TOKENS))
        assert drain(engine.scheduler)[0].finish.tokens == tuple(reply[1 : TOKENS + 1])
        return TOKENS * cost(1) / backend.seconds, source

    return speedup


@pytest.mark.parametrize("memory", ["plain", "window", "recurrent"])
def test_auto_finds_the_drafts_where_a_larger_step_is_nearly_free(speedup, memory):
    gain, source = speedup(on_gpu, odds=0.7, step_seconds=0.002, memory=memory)
    assert gain > (1.7 if memory != "recurrent" else 1.5) and source.in_use


@pytest.mark.parametrize("odds", [0.5, 0.6, 0.7, 0.8])
def test_auto_comes_close_to_the_best_length_of_draft(speedup, odds):
    rates = (sum(odds**kept for kept in range(count + 1)) / (on_gpu(count + 1) + count * 0.002) for count in range(8))
    assert speedup(on_gpu, odds, step_seconds=0.002)[0] > 0.95 * max(rates) * on_gpu(1)


@pytest.mark.parametrize(
    ("cost", "odds", "seconds"), [(on_cpu, 0.5, 0.008), (on_gpu, 0.9, 0.02), (on_gpu, 0.05, 0.002)]
)
def test_auto_stays_out_of_the_way_of_a_drafter_that_is_slow_or_wrong(speedup, cost, odds, seconds):
    assert speedup(cost, odds, seconds)[0] > 0.97


def test_a_prompt_that_takes_longer_to_read_than_drafts_could_save_is_not_read(speedup):
    assert speedup(on_gpu, odds=0.9, step_seconds=0.002, behind=10**5)[0] == pytest.approx(1, abs=0.03)


def test_always_drafts_where_it_does_not_pay(speedup):
    assert speedup(on_cpu, odds=0.5, step_seconds=0.008, always=True)[0] < 0.7
