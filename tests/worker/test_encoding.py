from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.core.jobs import EncodeJob
from llamaserve.core.requests import EmbedRequest
from llamaserve.llama.encoding.inputs import Window
from tests.support.checkpoints import bert_repo
from tests.support.encoders import SerialEncoder, open_encoder


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return open_encoder(bert_repo().convert(tmp_path_factory.mktemp("bert")))


def start(runner, inputs, **options):
    job = EncodeJob(EmbedRequest(inputs=inputs, **options))
    runner.start(job)
    return job


def test_jobs_share_a_step_and_each_gets_its_own_rows(runner):
    jobs = [start(runner, ["cat", "dog"]), start(runner, ["owl"], dimensions=8)]
    outputs = runner.step()
    assert [output.job for output in outputs] == [job.id for job in jobs]
    for job, output in zip(jobs, outputs, strict=True):
        alone = runner.encode(job.request)
        assert [list(row) for row in output.encoded.rows] == [pytest.approx(list(row), abs=0.002) for row in alone.rows]


def test_a_cancelled_job_takes_no_further_step(runner):
    large = start(runner, ["word " * 10] * 50)
    small = start(runner, ["cat"])
    assert runner.step() == []
    runner.cancel(large.id)
    assert [output.job for output in runner.step()] == [small.id]
    assert not runner.has_work


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 15), min_size=1)))
def test_steps_hold_every_input_once_within_the_bounds(jobs):
    steps, results = [], []
    runner = SerialEncoder(
        SimpleNamespace(
            adapters=SimpleNamespace(use=lambda adapters: None),
            step_tokens=10,
            step_windows=3,
            read=lambda request: [Window([0] * length) for length in request.inputs],
            run=lambda inputs: steps.append([len(item.tokens) for item in inputs]) or steps[-1],
            result=lambda request, inputs, rows: rows,
        )
    )
    for lengths in jobs:
        start(runner, lengths)
    while runner.has_work:
        results += [output.encoded for output in runner.step()]
    assert results == jobs
    assert all(len(step) == 1 or (len(step) <= 3 and sum(step) <= 10) for step in steps)
