"""Conversations for the tiny random models, and the comparison of a reply with a cold run's."""

import random

import pytest

from llamaserve.core.jobs import Ending
from llamaserve.core.sampling import Sampling
from tests.support.random_models import CLOSER, OPENER
from tests.support.running import job_of, running

TOLERANCE = 0.01  # kernels round differently by batch size; a wrong context moves logprobs far more


def turn(seed, length=300):
    return [OPENER, *random.Random(seed).choices(range(97, 123), k=length), CLOSER]


def job(*turns, id=0, max_tokens=12, prediction=()):
    return job_of(
        id=id,
        prompt=[*(token for turn in turns for token in turn), OPENER, 10],
        max_tokens=max_tokens,
        sampling=Sampling(temperature=0),
        logit_bias=dict.fromkeys([*range(128, 256), OPENER, CLOSER], -100),
        ending=Ending(frozenset([OPENER, CLOSER])),
        top_logprobs=3,
        loop_guard=False,
        prediction=prediction,
    )


def ids(reply):
    return [token.id for token in reply.logprobs]


def cold(model, job):
    with running(model, speculation=False) as engine:
        return engine.reply(job)


def assert_same(reply, expected):
    assert len(reply.logprobs) == len(expected.logprobs) > 0
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert got.logprob == pytest.approx(wanted.logprob, abs=TOLERANCE)
        if got.id != wanted.id:
            return  # a near-tie, after which the replies may differ
