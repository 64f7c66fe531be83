"""Puts together the scheduler, its caches and its drafter around one loaded chat model."""

import logging
from collections.abc import Callable

from llamaserve.core.wire import Load
from llamaserve.llama.backend import LlamaBackend, state_key
from llamaserve.llama.drafting.draft_model import DraftModel
from llamaserve.llama.drafting.head import MtpHead
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.llama.sampling.sampler import SamplerFactory
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.caching.prefix_cache import PrefixCache
from llamaserve.scheduler.caching.snapshots import RamStore, SnapshotStore
from llamaserve.scheduler.scheduler import Scheduler
from llamaserve.scheduler.speculation.lookup import Drafter, LookupDrafter
from llamaserve.scheduler.speculation.model_drafter import ModelDrafter
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.worker.carry_over import CarryOverStore
from llamaserve.worker.disk_store import DiskStore
from llamaserve.worker.preparer import Preparer
from llamaserve.worker.vision import Vision
from llamaserve.worker.warm_up import warm_up

logger = logging.getLogger(__name__)


class Generation:
    """A chat model that is ready for jobs. `preparer` is for the answering thread, and the rest for the main one."""

    def __init__(
        self,
        loaded: LoadedModel,
        vocabulary: Vocabulary,
        config: Load,
        wake: Callable[[], None],
        on_unwritable: Callable[[OSError], None] = lambda _: None,
    ) -> None:
        """Any thread may call `wake`, when there may be work again, and `on_unwritable`, when the disk cache fails."""
        plan, resources = config.plan, config.resources
        backend = LlamaBackend(loaded, plan.undo_on_device)
        costs = warm_up(backend, on_gpu=bool(loaded.options.gpu_layers))
        drafter, drafter_name = _make_drafter(loaded, backend, costs, config)
        fixed_because = _reason_for_fixed_threads(loaded, config)
        if not fixed_because:
            backend.start_thread_trials()
        logger.debug(
            "Drafts: %s, under `speculation: %s`. Threads: %d, %s. Milliseconds a step, by its tokens: %s.",
            drafter_name,
            config.speculation,
            loaded.threads,
            f"fixed because {fixed_because}" if fixed_because else "or fewer where a trial finds that faster",
            {size: round(1000 * costs.curve(0)(size), 1) for size in (1, 2, 3, 4, 8, 16, 32)},
        )

        key = state_key(loaded.options)
        self._disk = None
        if resources.disk_cache and resources.disk_cache_bytes:
            try:
                self._disk = DiskStore(resources.disk_cache, resources.disk_cache_bytes, key, on_unwritable)
            except OSError as error:
                on_unwritable(error)
        self._carry_over = CarryOverStore(resources.carry_over, key) if resources.carry_over else None
        stores: list[SnapshotStore | None] = [RamStore(plan.host.prompt_cache), self._disk, self._carry_over]
        self._cache = PrefixCache(backend, [store for store in stores if store], plan.checkpoints)
        self._vision = Vision(plan.projector, loaded, backend.max_batch, wake)

        self.scheduler = Scheduler(backend, self._cache, costs, drafter)
        self.adapters = backend.adapters
        self.full_step_seconds = costs.curve(0)(backend.max_batch)  # an estimate
        self.preparer = Preparer(
            vocabulary,
            SamplerFactory(backend, vocabulary, has_draft_source=bool(loaded.drafter)),
            self._vision,
            backend.context,
            needs_checkpoints=not backend.has_full_attention,
            speculates=bool(drafter),
        )

    def close(self, carries_over: bool = True) -> None:
        """Stops encoding pictures, and saves the conversations: in the disk cache, or for the model's next worker."""
        self._vision.close()
        if self._carry_over and carries_over:
            self._carry_over.leave(self._cache.conversations())
        if self._disk:
            self._cache.save_all()
            self._disk.close()


def _make_drafter(
    loaded: LoadedModel, backend: LlamaBackend, costs: StepCosts, config: Load
) -> tuple[Drafter | None, str]:
    """Returns the drafter that the load asks for, and its name for the log."""
    always = config.speculation == "always"
    if config.speculation == "off":
        return None, "none"
    if not (loaded.drafter and config.plan.draft):
        return LookupDrafter(always), "n-gram lookup"
    source = MtpHead(loaded, backend) if config.plan.draft.is_head else DraftModel(loaded.drafter, backend)
    name = f"n-gram lookup and {type(source).__name__} ({1000 * source.step_seconds:.1f} ms a step)"
    return ModelDrafter(source, costs, rolls_back=backend.max_rollback > 0, always=always), name


def _reason_for_fixed_threads(loaded: LoadedModel, config: Load) -> str | None:
    """Returns why other thread counts should not be tried, or None if they should."""
    if config.resources.threads:
        return "the settings give their number"
    if any(loaded.report.device_buffers.values()) and config.plan.is_wholly_offloaded:
        return "every layer is on a GPU"
    return None
