"""Estimates how many tokens a second a plan will give, from what a token costs and what the machine can do.

Writing a token reads every weight that it uses once, so it waits on memory. Embedding a text takes two operations for
each weight and token, so it waits on arithmetic. docs/models.md compares the estimates with timings.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock

from cachetools import TTLCache, cached

from llamaserve.core.model.memory_profile import Device, Weights
from llamaserve.core.model.plan import Plan
from llamaserve.registry.child import run_in_child
from llamaserve.registry.preview.remote import RemoteModel
from llamaserve.registry.probe import CHILD_SECONDS

# The shares of the peak that the engine reaches, from timings on a CPU.
_BANDWIDTH_SHARE = 0.6
_ARITHMETIC_SHARE = 0.6
_STEP_SECONDS = 0.002  # what a step takes beside its weights; chosen by hand
# A card is not measured. From a GTX 1650 to an RTX 3090, cards have about this much for each byte of their memory.
_CARD_READS_A_SECOND = 30
_CARD_OPERATIONS_A_SECOND = 800
_LARGEST_CARD = 32 * 2**30  # beyond this, more memory says little of the speed
_KEPT_SECONDS = 600  # not for ever, since a busy machine or a laptop that saves power is slower


@dataclass(frozen=True)
class Throughput:
    bytes: float  # read from memory in a second
    operations: float  # on floats in a second


@cached(TTLCache(1, _KEPT_SECONDS), lock=Lock())
def cpu_throughput() -> Throughput:
    one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
    measured: Throughput = run_in_child(
        "llamaserve.registry.preview.cpu_throughput:time_cpu",
        timeout=CHILD_SECONDS,
        environment=os.environ | one_thread,
    )
    return measured


def estimate_speed(
    plan: Plan, model: RemoteModel, weights: Weights, devices: Sequence[Device], cpu: Throughput
) -> float:
    """Returns the tokens a second that a chat model writes early in a conversation, or that any other model reads."""
    in_use = [_device_throughput(device, cpu) for device in devices if device.name in plan.devices]
    gpu = min(in_use, key=lambda each: each.bytes, default=cpu)
    if plan.options.kind != "chat":
        operations = 2 * model.parameters * sum(weights.layers) / model.weights
        on_gpu = plan.options.gpu_layers / plan.layers
        return _ARITHMETIC_SHARE / (operations * (on_gpu / gpu.operations + (1 - on_gpu) / cpu.operations))

    # A token reads only one row of the input embedding, and only the experts that it uses.
    unused = 1 - model.shape.used_expert_share
    host_experts = sum(weights.experts[: max(plan.options.cpu_experts, plan.layers - plan.options.gpu_layers)])
    total = sum(weights.layers) + weights.tied - unused * sum(weights.experts)
    device_weights = sum(used.weights for used in plan.devices.values()) - plan.options.expert_cache
    on_gpu = min(max(device_weights - unused * (sum(weights.experts) - host_experts), 0), total)
    return 1 / (_STEP_SECONDS + (on_gpu / gpu.bytes + (total - on_gpu) / cpu.bytes) / _BANDWIDTH_SHARE)


def _device_throughput(device: Device, cpu: Throughput) -> Throughput:
    if device.shares_ram:
        return cpu
    size = min(device.total, _LARGEST_CARD)
    return Throughput(size * _CARD_READS_A_SECOND, size * _CARD_OPERATIONS_A_SECOND)
