"""What the installed engine can drive and what this machine has, found without loading the engine."""

import importlib.util
import os
import platform
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from llamaserve.core.engine_build import rebuild_command
from llamaserve.core.events import Notice
from llamaserve.core.machine import ROOT, free_ram
from llamaserve.core.model.costs import Device
from llamaserve.registry.planning.layout import MemoryLimits

GIB = 2**30
WORKER_BYTES = GIB // 4  # the worker's own Python, its vocabulary and its grammars
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_BACKENDS = {"NVIDIA": "CUDA", "AMD": "VULKAN", "Apple": "METAL"}
_NOT_GPU = ("base", "cpu", "rpc", "blas")


def engine_libraries() -> list[Path]:
    package = importlib.util.find_spec("llama_cpp")
    installed = Path(package.origin).parent / "lib" if package and package.origin else None
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or installed
    return sorted(Path(folder).glob("*ggml*")) if folder else []


def gpu_backends() -> list[str]:
    """Such as "cuda". Each back end is a library of its own."""
    names = {path.name.split(".")[0].split("-")[1] for path in engine_libraries() if "-" in path.name.split(".")[0]}
    return sorted(names.difference(_NOT_GPU))


def gpu_vendor(root: Path = ROOT) -> str | None:
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "Apple"
    # A container lists its host's cards too, so a card counts only if its device file is here.
    if (root / "dev/nvidiactl").exists() or (shutil.which("nvidia-smi") and not (root / "dev/dri").exists()):
        return "NVIDIA"
    for card in sorted(root.glob("dev/dri/renderD*")):
        with suppress(OSError, KeyError):
            return _PCI_VENDORS[(root / "sys/class/drm" / card.name / "device/vendor").read_text().strip()]
    return None


def unusable_gpu(vendor: str | None, backends: Sequence[str]) -> Notice | None:
    """What to say when the engine found no GPU on this machine."""
    if not vendor:
        return None
    cause = (
        f"the engine's {' and '.join(backends)} back end can't use it. Check its driver, or rebuild the engine"
        if backends
        else "the installed engine was built without GPU support. Rebuild it"
    )
    message = f"This machine has an {vendor} GPU, but {cause}: {rebuild_command(_BACKENDS[vendor])}"
    return Notice("gpu_unused", message)


def margin(device: Device) -> int:
    """Left free for the driver, the desktop and what the engine allocates as it runs."""
    return min(device.total // 8, GIB)


def room_on(devices: Sequence[Device], most: int | None, ram: int | None, *, margins: bool = True) -> MemoryLimits:
    budgets = {device.name: max(device.free - margins * margin(device), 0) for device in devices}
    if most is not None:
        budgets = {name: min(budget, most) for name, budget in budgets.items()}
    return MemoryLimits(ram, budgets, frozenset(device.name for device in devices if device.shares_ram))


def ram_for_a_model() -> int:
    # Linux counts mapped files as free, but the weights that our workers have mapped are in use.
    mapped = 0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            mapped += getattr(child.memory_info(), "shared", 0)
    return max(free_ram() - mapped - WORKER_BYTES, 0)
