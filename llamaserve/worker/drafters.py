"""Chooses what guesses a model's tokens."""

from llamaserve.core.wire import Load
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.drafting.draft_model import DraftModel
from llamaserve.llama.drafting.head import MtpHead
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.scheduler.speculation.lookup import Drafter, LookupDrafter
from llamaserve.scheduler.speculation.model_drafter import ModelDrafter
from llamaserve.scheduler.step_costs import StepCosts


def make_drafter(loaded: LoadedModel, backend: LlamaBackend, costs: StepCosts, order: Load) -> Drafter | None:
    if order.speculation == "off":
        return None
    if not (loaded.drafter and order.plan.draft):
        return LookupDrafter(order.speculation == "always")
    source = MtpHead(loaded, backend) if order.plan.draft.is_head else DraftModel(loaded.drafter, backend)
    return ModelDrafter(source, costs, rolls_back=backend.max_rollback > 0, always=order.speculation == "always")
