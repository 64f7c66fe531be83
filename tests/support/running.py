"""Runs jobs on a scheduler in this process, and gathers their outputs."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from llamaserve.core.jobs import Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.wire import Load
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.generator import Generator


@dataclass
class Gathered:
    text: str = ""
    logprobs: list = field(default_factory=list)
    finish: object = None
    error: object = None
    steps: int = 0

    def add(self, output):
        self.text += output.text
        self.logprobs += output.logprobs
        self.finish, self.error = output.finish, output.error
        self.steps += 1


def drain(scheduler):
    replies = defaultdict(Gathered)
    while scheduler.has_work:
        for output in scheduler.step():
            replies[output.job].add(output)
    return replies


@dataclass
class Running:
    generator: Generator
    vocabulary: Vocabulary

    def tokens(self, text):
        return self.vocabulary.tokenize(Prompt((text,)))

    def together(self, jobs):
        self.generator.scheduler.add([self.generator.prepare(job) for job in jobs])
        replies = drain(self.generator.scheduler)
        return [replies[job.id] for job in jobs]

    def reply(self, job):
        return self.together([job])[0]


@contextmanager
def running(path, context=2048, parallel=4, **order):
    """The real engine, as a worker puts it together."""
    options = LoadOptions(path=path, context=context, parallel=parallel)
    loaded = load(options, threads=1)
    try:
        vocabulary = Vocabulary(loaded.model)
        generator = Generator(loaded, vocabulary, Load(options=options, **order))
        yield Running(generator, vocabulary)
        generator.save()
    finally:
        loaded.close()
