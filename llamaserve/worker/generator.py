"""Runs a chat model."""

from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.jobs import Job
from llamaserve.core.machine import free_ram
from llamaserve.core.wire import Load
from llamaserve.engine.prefix_cache import PrefixCache
from llamaserve.engine.scheduler import Scheduler
from llamaserve.engine.sequence import Sequence
from llamaserve.engine.snapshots import RamStore
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.llama.sampling.sampler import LlamaSampler, Samplers
from llamaserve.llama.state_key import state_key
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.disk_store import DiskStore
from llamaserve.worker.warm_up import warm_up

_MOST_RAM_CACHE = 2 * 2**30


class Generator:
    """Puts the engine's parts together around one loaded model."""

    def __init__(self, loaded: LoadedModel, vocabulary: Vocabulary, order: Load) -> None:
        self._vocabulary = vocabulary
        self._speculate = order.speculation
        self._backend = LlamaBackend(loaded)
        self._samplers = Samplers(self._backend, vocabulary)
        costs = warm_up(self._backend, full_batch=bool(loaded.options.gpu_layers))
        ram = RamStore(_ram_cache_bytes() if order.ram_cache_bytes is None else order.ram_cache_bytes)
        self._disk = None
        if order.disk_cache and order.disk_cache_bytes:
            self._disk = DiskStore(order.disk_cache, order.disk_cache_bytes, state_key(loaded.options))
        self._cache = PrefixCache(self._backend, [ram, self._disk] if self._disk else [ram])
        self.scheduler = Scheduler(self._backend, self._cache, costs)

    def prepare(self, job: Job) -> Sequence:
        """Refuses what the scheduler could not run. It touches no model state, so it may overlap a step."""
        if not job.prompt:
            raise InvalidRequest("The prompt is empty, and this model has no token to start from. Send some text.")
        if len(job.prompt) >= self._backend.context:
            raise ContextOverflow(len(job.prompt), self._backend.context)
        self._vocabulary.check(job.prompt, "prompt")
        sampler = LlamaSampler(self._samplers, job)
        return Sequence(job, sampler, self._vocabulary, self._backend.context, self._speculate)

    def save(self) -> None:
        if self._disk:
            self._cache.keep_all()
            self._disk.close()


def _ram_cache_bytes() -> int:
    return min(_MOST_RAM_CACHE, free_ram() // 4)
