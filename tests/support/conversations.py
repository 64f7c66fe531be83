"""Conversations for the tiny random models, and the comparison of a reply with a cold run's."""

import random

import numpy as np

from llamaserve.core.jobs import Ending
from llamaserve.core.sampling import Sampling
from tests.support.random_models import CLOSER, OPENER, TOKENS
from tests.support.running import job_of, running

MOST_DIVERGENCE = 1e-5  # kernels round differently; a wrong context gives far more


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
        top_logprobs=len(TOKENS),
        loop_guard=False,
        prediction=prediction,
    )


def ids(reply):
    return [token.id for token in reply.logprobs]


def cold(model, job):
    """The reply with no cache and no drafts, on the engine's own kernels."""
    with running(model, speculation=False, our_kernels=False) as engine:
        return engine.reply(job)


def logprobs_by_id(token):
    return np.array([entry.logprob for entry in sorted(token.top, key=lambda entry: entry.id)])


def divergence(expected, got):
    """The KL divergence between two rows of logprobs."""
    return np.sum(np.exp(expected) * (expected - got))


def assert_same(reply, expected):
    assert len(reply.logprobs) == len(expected.logprobs) > 0
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert divergence(logprobs_by_id(wanted), logprobs_by_id(got)) < MOST_DIVERGENCE
        if got.id != wanted.id:
            return  # a near-tie, after which the replies may differ
