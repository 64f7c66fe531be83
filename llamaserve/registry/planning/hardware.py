"""Works out the memory that a plan may use, from what the machine reports and what our other models hold."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import psutil

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.ram import free_ram
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.text import one_line

GIB = 2**30
# These allowances, and the margins below, were chosen by hand.
WORKER_BYTES = GIB // 4  # the worker's own Python, its vocabulary and its grammars
_MACOS_BYTES = 3 * GIB  # what macOS and a few apps keep when pressed


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes that a plan may use."""

    ram: int | None  # None sets no limit
    devices: Mapping[str, int] = field(default_factory=dict)  # in the order that they get layers
    in_ram: frozenset[str] = frozenset()  # devices whose memory is the RAM
    may_page: bool = False  # whether weights that don't fit in RAM may be left in their file

    def ram_excess(self, plan: Plan) -> int:
        return 0 if self.ram is None else max(plan.ram_bytes - self.ram, 0)

    def only_on(self, device: str) -> "MemoryLimits":
        """Returns the limits with no room on any other device."""
        return replace(self, devices=dict.fromkeys(self.devices, 0) | {device: self.devices[device]})

    def less(self, size: int, device: str | None) -> "MemoryLimits":
        """Returns the limits that are left once `size` bytes are taken from a device, or from RAM if it is None."""
        devices, ram = dict(self.devices), self.ram
        if device:
            devices[device] = max(devices[device] - size, 0)
        if ram and (device is None or device in self.in_ram):
            ram = max(ram - size, 0)
        return replace(self, ram=ram, devices=devices)

    def less_underestimate(self, estimate: Plan, measured: Plan) -> "MemoryLimits":
        """Returns limits that are lower by what an estimate missed, so that the next estimate leaves space for it."""
        devices = dict(self.devices)
        for name, estimated in estimate.devices.items():
            missed = max(measured.devices[name].total - estimated.total, 0)
            devices[name] = max(devices[name] - missed, 0)
        return replace(self, devices=devices).less(max(measured.ram_bytes - estimate.ram_bytes, 0), None)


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
    """Returns the bytes of RAM that one more model may use. The other arguments are those of `Planner.plan`."""
    # A loaded model may yet fill its checkpoints and prompt cache, and one that goes may never have filled them.
    free = ram.free - sum(plan.host.taken_with_use for plan in loaded)
    free += sum(plan.ram_bytes - plan.host.taken_with_use for plan in unloading)
    if ram.is_mac:
        held = sum(plan.ram_bytes + WORKER_BYTES for plan in loaded)
        free = max(free, ram.total - max(ram.total // 5, _MACOS_BYTES) - held)
    return max(free - WORKER_BYTES - sum(plan.ram_bytes + WORKER_BYTES for plan in starting), 0)


def adjust_free_memory(
    device: Device, loaded: Sequence[Plan], unloading: Sequence[Plan], starting: Sequence[Plan] = ()
) -> Device:
    """Returns the device with the free memory that one more model will find, given our other models."""

    def held(plans: Sequence[Plan]) -> int:
        return sum(plan.devices[device.name].total for plan in plans if device.name in plan.devices)

    # Some back ends report as free all that the asking process does not hold itself.
    free = min(device.free + held(unloading), device.total - held(loaded))
    return replace(device, free=max(free - held(starting), 0))


def keep_to_named(devices: Sequence[Device], spec: ModelSpec) -> list[Device]:
    """Returns the devices with no free memory on each GPU that the entry's `devices` leaves out. Nodes all stay."""
    if not spec.devices:
        return list(devices)
    gpus = {device.name.casefold(): device for device in devices if not device.name.startswith("RPC")}
    for name in spec.devices:
        if name.casefold() not in gpus:
            seen = " and ".join(f"{gpu.name} ({gpu.description})" for gpu in gpus.values()) or "no GPU"
            raise ModelUnavailable(
                f"{spec.name} has {one_line(name)} in `devices`, but the engine sees {seen}. "
                "Correct the name, or remove the key. For the CPU alone, write `gpu_layers: 0`."
            )
    left_out = gpus.keys() - {name.casefold() for name in spec.devices}
    return [replace(device, free=0) if device.name.casefold() in left_out else device for device in devices]


def limits_for_devices(
    devices: Sequence[Device], most: int | None, ram: int | None, *, margins: bool = True
) -> MemoryLimits:
    """Returns the limits for these devices and this RAM. `most` caps the bytes on each device."""
    budgets = {}
    for device in devices:
        # The margin is for the driver, the desktop and what the engine allocates as it runs.
        margin = min(device.total // 8, GIB) if margins else 0
        budget = max(device.free - margin, 0)
        budgets[device.name] = budget if most is None else min(budget, most)
    return MemoryLimits(ram, budgets, frozenset(device.name for device in devices if device.shares_ram), may_page=True)
