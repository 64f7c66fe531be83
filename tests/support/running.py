"""Runs jobs on a scheduler in this process, and gathers their outputs."""

from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from threading import Semaphore

from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import Job, Prompt
from llamaserve.core.machine.kernels import find_library
from llamaserve.core.model.plan import DraftPlan, Footprint, LoadOptions, Plan, ProjectorPlan
from llamaserve.core.wire import Load, Resources
from llamaserve.llama.loading.draft_check import measure_draft
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.registry.downloads.companions import beside
from llamaserve.scheduler.scheduler import Scheduler
from llamaserve.worker.generation import Generation
from llamaserve.worker.preparer import Preparer


@dataclass
class Gathered:
    text: str = ""
    reasoning: str = ""
    logprobs: list = field(default_factory=list)
    finish: object = None
    error: object = None
    steps: int = 0

    def add(self, output):
        self.text += output.text
        self.reasoning += output.reasoning or ""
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
    scheduler: Scheduler
    preparer: Preparer
    vocabulary: Vocabulary
    woken: Semaphore

    def tokens(self, text):
        return self.vocabulary.tokenize(Prompt((text,)))

    def add(self, job):
        self.scheduler.add(self.preparer.prepare(job)[0])

    def step(self):
        """Waits, as a worker does, while there are only pictures to wait for."""
        while not self.scheduler.has_work:
            assert self.woken.acquire(timeout=60)
        return self.scheduler.step()

    def together(self, jobs):
        for job in jobs:
            self.add(job)
        replies, left = defaultdict(Gathered), sum(job.replies for job in jobs)
        while left:
            for output in self.step():
                replies[output.job].add(output)
                left -= output.is_last
        return [replies[job.id] for job in jobs]

    def reply(self, job):
        return self.together([job])[0]


@contextmanager
def running(
    path,
    context=2048,
    parallel=4,
    speculation=True,
    image_tokens=None,
    draft=None,
    undo_on_device=False,
    our_kernels=True,
    **resources,
):
    """The real engine, as a worker puts it together."""
    files = ModelFiles.of(path, beside("projector", path))
    projector = ProjectorPlan(files.projector, image_tokens) if files.projector else None
    options = LoadOptions(
        files=files, context=context, parallel=parallel, kernels=find_library() if our_kernels else None
    )
    if draft:  # which then drafts whether or not it pays
        costs = measure_draft(options, ModelFiles.of(draft))
        assert not costs.problem
        draft = DraftPlan(ModelFiles.of(draft), costs.is_head)
    loaded = load(options, threads=1, draft=draft)
    try:
        vocabulary = Vocabulary(loaded.model)
        host = Footprint(prompt_cache=resources.pop("ram_cache_bytes", 2**30))
        plan = Plan(options, host, projector=projector, draft=draft, undo_on_device=undo_on_device)
        mode = "always" if draft else "auto" if speculation else "off"
        config, woken = Load(plan, mode, Resources(**resources)), Semaphore(0)
        with closing(Generation(loaded, vocabulary, config, woken.release)) as generation:
            yield Running(generation.scheduler, generation.preparer, vocabulary, woken)
    finally:
        loaded.close()
