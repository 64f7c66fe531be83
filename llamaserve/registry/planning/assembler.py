"""Puts a whole plan together: the devices to use, the model's own fit, and what comes with the model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.kernels import find_library, workspace_bytes
from llamaserve.core.model.memory_profile import Device, DraftCosts
from llamaserve.core.model.plan import Plan
from llamaserve.registry.planning import extras, hardware
from llamaserve.registry.planning.fitter import Fitter


class PlanAssembler:
    """It measures nothing itself, so a load and the preview of a model that is not on disk follow the same rules."""

    def __init__(self, measure_drafter: Callable[[Fitter, ModelFiles], DraftCosts]) -> None:
        self._measure_drafter = measure_drafter

    def plan_on_devices(self, fitter: Fitter, devices: Sequence[Device]) -> Plan:
        """Plans within the fitter's RAM and these devices. A written `gpu_layers` may use their margins if it must."""
        most, ram = fitter.spec.gpu_memory, fitter.limits.ram
        try:
            fitter = replace(fitter, limits=hardware.limits_for_devices(devices, most, ram))
            return self._plan_on_one_card(fitter) or self.plan_with_extras(fitter)
        except DoesNotFit:
            if fitter.spec.gpu_layers == "auto" or not devices:
                raise
        return self.plan_with_extras(
            replace(fitter, limits=hardware.limits_for_devices(devices, most, ram, margins=False))
        )

    def _plan_on_one_card(self, fitter: Fitter) -> Plan | None:
        """Returns a plan for the roomiest of several cards, if that gives nothing up. Each other card slows a step."""
        budgets = fitter.limits.devices
        if len(budgets) < 2 or fitter.spec.rpc:
            return None
        roomiest = max(budgets, key=lambda name: budgets[name])
        with suppress(DoesNotFit):
            plan = self.plan_with_extras(replace(fitter, limits=fitter.limits.only_on(roomiest)))
            if not plan.reduced and not (plan.projector and plan.projector.device is None):
                return plan
        return None

    def plan_with_extras(self, fitter: Fitter) -> Plan:
        """Plans the model first, and then its drafter, its kernels and its projector."""
        return extras.add_projector(self._plan_for_text(fitter), fitter, self._plan_for_text)

    def _plan_for_text(self, fitter: Fitter) -> Plan:
        draft = extras.draft_files(fitter)
        kernels = find_library() if fitter.spec.attention == "auto" else None
        if kernels:
            contexts = 2 if draft else 1
            fitter = replace(fitter, limits=fitter.limits.less(contexts * workspace_bytes(), None))
        plan = fitter.plan()
        if draft:
            plan = extras.add_drafter(plan, fitter, draft, self._measure_drafter(fitter, draft))
        return extras.add_kernels(extras.move_undo_state_to_gpu(plan, fitter), kernels)
