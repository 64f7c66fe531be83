"""Plans the load of a model that is not on disk: with the real planner, on a profile that is only estimated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import FileVersion, ModelFiles
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning.assembler import PlanAssembler
from llamaserve.registry.planning.fitter import Fitter
from llamaserve.registry.preview import speed
from llamaserve.registry.preview.profile import estimate_drafter, estimate_profile
from llamaserve.registry.preview.remote import RemoteModel
from llamaserve.registry.probe import find_devices


@dataclass(frozen=True)
class Preview:
    """What an entry would be like on a machine. All but the download's size is an estimate."""

    spec: ModelSpec
    model: RemoteModel
    download_bytes: int
    plan: Plan | None = None  # None if it does not fit
    problem: str = ""  # why it does not
    speed: float | None = None  # tokens a second; None if it does not fit, or its weights are read from the disk

    @property
    def kind(self) -> ModelKind:
        return self.plan.options.kind if self.plan else self.model.shape.kind


@dataclass(frozen=True)
class Machine:
    """The memory that one more model may use, as it was measured once for any number of previews."""

    devices: Sequence[Device]
    ram: int
    cpu: speed.Throughput
    is_imagined: bool = False  # its card is not this machine's, so an entry's `devices` can't name it

    @classmethod
    def measure(cls, vram: int | None = None, unloading: Sequence[Plan] = ()) -> Self:
        """Returns this machine, or this one with a card of `vram` bytes. What `unloading` hold counts as free."""
        if vram is None:
            devices = [hardware.adjust_free_memory(device, (), unloading) for device in find_devices()]
        else:
            devices = [Device("GPU", "imagined", vram, vram)] if vram else []
        ram = hardware.ram_for_a_model(hardware.measure_ram(), (), unloading)
        return cls(devices, ram, speed.cpu_throughput(), is_imagined=vram is not None)

    def preview(self, spec: ModelSpec, model: RemoteModel) -> Preview:
        size, profile = download_bytes(spec, model), estimate_profile(model, spec)
        fitter = Fitter(spec, _files_to_come(spec, model), profile, hardware.MemoryLimits(self.ram))
        try:
            devices = self._devices_for(spec)
            plan = PlanAssembler(lambda *_: estimate_drafter(model)).plan_on_devices(fitter, devices)
        except ModelUnavailable as error:
            return Preview(spec, model, size, problem=error.message)
        rate = None if plan.paged else speed.estimate_speed(plan, model, profile.weights, devices, self.cpu)
        return Preview(spec, model, size, plan, speed=rate)

    def _devices_for(self, spec: ModelSpec) -> Sequence[Device]:
        if spec.gpu_layers == 0:
            return ()
        return self.devices if self.is_imagined else hardware.keep_to_named(self.devices, spec)


def download_bytes(spec: ModelSpec, model: RemoteModel) -> int:
    """Returns the size of the repo's files that this entry would download."""
    return model.safetensors or _files_to_come(spec, model).size


def _files_to_come(spec: ModelSpec, model: RemoteModel) -> ModelFiles:
    """Returns stand-ins, which have only sizes, for the files of the repo that this entry would use."""

    def file(name: str, size: int) -> ModelFiles:
        return ModelFiles((Path(name),), (FileVersion(size, 0, 0),))

    has_projector = model.projector and spec.projector == "auto"
    has_head = model.head and spec.draft == "auto" and spec.speculation != "off"
    return replace(
        file(model.hf, model.weights),
        projector=file("projector", model.projector) if has_projector else None,
        draft=file("head", model.head) if has_head else None,
    )
