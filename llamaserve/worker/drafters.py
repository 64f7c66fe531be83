"""Chooses what guesses a model's tokens."""

from llamaserve.core.wire import Load
from llamaserve.engine.costs import StepCosts
from llamaserve.engine.drafts import Drafter, LookupDrafter
from llamaserve.engine.model_drafts import ModelDrafter
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.drafting.draft_model import DraftModel
from llamaserve.llama.drafting.head import MtpHead
from llamaserve.llama.loading.model import LoadedModel


def make_drafter(loaded: LoadedModel, backend: LlamaBackend, costs: StepCosts, order: Load) -> Drafter | None:
    if not order.speculation:
        return None
    if not (loaded.drafter and order.draft):
        return LookupDrafter(order.always_drafts)
    source = MtpHead(loaded, backend) if order.draft.is_head else DraftModel(loaded.drafter, backend)
    return ModelDrafter(source, costs, rolls_back=backend.max_rollback > 0, always=order.always_drafts)
