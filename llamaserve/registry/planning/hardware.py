"""The memory that a plan may use, given what the machine reports and what our other models hold."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from llamaserve.core.machine.ram import free_ram
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import Plan
from llamaserve.registry.planning.layout import MemoryLimits

GIB = 2**30
WORKER_BYTES = GIB // 4  # the worker's own Python, its vocabulary and its grammars
_MACOS_BYTES = 3 * GIB  # what macOS and a few apps keep when pressed


@dataclass(frozen=True)
class Ram:
    free: int
    total: int
    is_mac: bool = False  # macOS fills the RAM, and compresses what is idle when a program asks for more


def measure_ram() -> Ram:
    # Linux counts mapped files as free, but the weights that our workers have mapped are in use.
    mapped = 0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            mapped += getattr(child.memory_info(), "shared", 0)
    return Ram(free_ram() - mapped, psutil.virtual_memory().total, sys.platform == "darwin")


def ram_for_a_model(
    ram: Ram, loaded: Sequence[Plan] = (), unloading: Sequence[Plan] = (), starting: Sequence[Plan] = ()
) -> int:
    # A loaded model may yet fill its checkpoints and prompt cache, and one that goes may never have filled them.
    free = ram.free - sum(plan.host.taken_with_use for plan in loaded)
    free += sum(plan.ram_bytes - plan.host.taken_with_use for plan in unloading)
    if ram.is_mac:
        held = sum(plan.ram_bytes + WORKER_BYTES for plan in loaded)
        free = max(free, ram.total - max(ram.total // 5, _MACOS_BYTES) - held)
    return max(free - WORKER_BYTES - sum(plan.ram_bytes + WORKER_BYTES for plan in starting), 0)


def as_left_by(
    device: Device, loaded: Sequence[Plan], unloading: Sequence[Plan], starting: Sequence[Plan] = ()
) -> Device:
    """Some back ends report as free all that the asking process does not hold itself."""

    def held(plans: Sequence[Plan]) -> int:
        return sum(plan.devices[device.name].total for plan in plans if device.name in plan.devices)

    return replace(
        device, free=max(min(device.free + held(unloading), device.total - held(loaded)) - held(starting), 0)
    )


def margin(device: Device) -> int:
    """Left free for the driver, the desktop and what the engine allocates as it runs."""
    return min(device.total // 8, GIB)


def room_on(devices: Sequence[Device], most: int | None, ram: int | None, *, margins: bool = True) -> MemoryLimits:
    budgets = {device.name: max(device.free - margins * margin(device), 0) for device in devices}
    if most is not None:
        budgets = {name: min(budget, most) for name, budget in budgets.items()}
    return MemoryLimits(ram, budgets, frozenset(device.name for device in devices if device.shares_ram), may_page=True)
