"""This machine's GPUs, as their drivers tell."""

import functools
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from llamaserve.core.machine.facts import ROOT, output, read

_PCI_VENDORS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

Version = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: str
    backend: str  # the best one that its driver offers
    cuda: Version | None = None  # the newest that the driver runs
    capability: Version | None = None  # CUDA's compute capability

    @property
    def lacks_tensor_cores(self) -> bool:
        """Whether it is a Turing card without tensor cores, on which the engine's usual CUDA kernels are slow."""
        return bool(re.search(r"GTX 16|MX[45]50", self.name))

    @property
    def compiles_on_first_use(self) -> bool:
        """Whether it is newer than any card that the CUDA wheels have kernels for, so that its driver compiles them."""
        return (self.capability or (0, 0)) >= (10, 0)


@functools.cache
def find_gpus(root: Path = ROOT) -> tuple[Gpu, ...]:
    """Returns this machine's GPUs, with those that run models best first."""
    if platform.system() == "Darwin":
        return () if is_intel_mac() else (Gpu("Apple GPU", "Apple", "metal"),)
    nvidia = list(_nvidia_cards())
    others = [
        Gpu(name or f"{vendor} GPU", vendor, "rocm" if vendor == "AMD" and _has_rocm(root) else "vulkan")
        for vendor, name in (*_linux_cards(root), *_windows_cards())
        if not (nvidia and vendor == "NVIDIA")
    ]
    return *nvidia, *sorted(others, key=lambda gpu: list(_PCI_VENDORS.values()).index(gpu.vendor))


def is_intel_mac() -> bool:
    """Returns whether this is an Intel Mac, or a Python for one. Metal is slow or wrong there, so we don't use it."""
    return platform.system() == "Darwin" and platform.machine() != "arm64"


def _nvidia_cards() -> Iterator[Gpu]:
    if not (program := shutil.which("nvidia-smi")):
        return
    # One field a query, since an older driver refuses a whole query for a field that it does not know.
    names, capabilities = (
        output(program, f"--query-gpu={field}", "--format=csv,noheader").splitlines()
        for field in ("name", "compute_cap")
    )
    cuda = _version(r"CUDA (?:UMD )?Version *: *", output(program))
    for name, capability in zip_longest(names, capabilities[: len(names)], fillvalue=""):
        yield Gpu(name.strip(), "NVIDIA", "cuda", cuda, _version(r"(?:^|, )", capability))


def _version(before: str, text: str) -> Version | None:
    """Returns the major and minor version that follow the pattern `before` in the text."""
    found = re.search(rf"{before}(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def _linux_cards(root: Path) -> Iterator[tuple[str, str]]:
    # A container lists its host's cards too, so a card counts only if its device file is here.
    for card in sorted(root.glob("dev/dri/renderD*")):
        if vendor := _PCI_VENDORS.get(read(root / "sys/class/drm" / card.name / "device/vendor").removeprefix("0x")):
            yield vendor, ""
    if (root / "dev/nvidiactl").exists() and not (root / "dev/dri").exists():
        yield "NVIDIA", ""


def _windows_cards() -> Iterator[tuple[str, str]]:
    if sys.platform != "win32":
        return
    import winreg

    for index in range(16):
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{index:04}") as key:
            device, name = (winreg.QueryValueEx(key, value)[0] for value in ("MatchingDeviceId", "DriverDesc"))
            yield from ((vendor, name) for code, vendor in _PCI_VENDORS.items() if f"ven_{code}" in device.lower())


def _has_rocm(root: Path) -> bool:
    """Returns whether ROCm's libraries are installed. The driver lacks them, and the engine is a large download."""
    sdk = os.environ.get("HIP_PATH")
    return bool(sdk and Path(sdk).is_dir()) or ((root / "dev/kfd").exists() and (root / "opt/rocm").exists())
