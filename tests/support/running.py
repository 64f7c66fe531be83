"""Runs jobs on a scheduler in this process, and gathers their outputs."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import Job, Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.wire import Load, Resources
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.generation import GenerationRunner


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


def job_of(prompt, prediction=(), **fields):
    """A job whose prompt and prediction are token ids."""
    prompt, prediction = (Prompt(tuple(ids), add_bos=False) for ids in (prompt, prediction))
    return Job(prompts=(prompt,), prediction=prediction, **fields)


def drain(scheduler):
    replies = defaultdict(Gathered)
    while scheduler.has_work:
        for output in scheduler.step():
            replies[output.job].add(output)
    return replies


@dataclass
class Running:
    runner: GenerationRunner
    vocabulary: Vocabulary

    def tokens(self, text):
        return self.vocabulary.tokenize(Prompt((text,)))

    def together(self, jobs):
        for job in jobs:
            self.runner.add(self.runner.prepare(job)[0])
        replies = drain(self.runner)
        return [replies[job.id] for job in jobs]

    def reply(self, job):
        return self.together([job])[0]


@contextmanager
def running(path, context=2048, parallel=4, speculation=True, **resources):
    """The real engine, as a worker puts it together."""
    options = LoadOptions(files=ModelFiles.of(path), context=context, parallel=parallel)
    loaded = load(options, threads=1)
    try:
        vocabulary = Vocabulary(loaded.model)
        runner = GenerationRunner(loaded, vocabulary, Load(options, speculation, Resources(**resources)))
        yield Running(runner, vocabulary)
        runner.close()
    finally:
        loaded.close()
