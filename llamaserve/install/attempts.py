"""Tries engines until one works. Each is proved in a folder of its own, so a failure changes nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path

from llamaserve.core.errors import IllegalInstruction, LlamaserveError
from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.gpus import Gpu
from llamaserve.core.machine.receipt import Receipt, update_receipt
from llamaserve.core.machine.visual_cpp import why_no_runtime
from llamaserve.core.model.memory_profile import Device
from llamaserve.install.compiled import Compiled, digest, own_flags
from llamaserve.install.installed import find_installed, installing, new_folder, switch_to
from llamaserve.install.pip import IndexUnreachable, Postponed
from llamaserve.install.prebuilt import NotPublished, Prebuilt
from llamaserve.install.trials import prove_engine
from llamaserve.registry.exits import without_engine_fix

Candidate = Prebuilt | Compiled


class Attempts:
    """One set-up's attempts. No candidate is tried twice, and an index that is down is asked once."""

    def __init__(self, gpus: Sequence[Gpu], say: Callable[[str], None]) -> None:
        self.postponed: list[str] = []  # as in a receipt
        self._gpus, self._say = gpus, say
        self._tried: set[Candidate] = set()
        self._index_is_down = False

    def install_first(self, candidates: Sequence[Candidate], chosen: str | None) -> bool:
        """Switches to the first candidate that runs a model, and returns whether one did."""
        with installing():
            for candidate in candidates:
                if folder := self.fetch_and_prove(candidate, candidates):
                    switch_to(folder, self._receipt(candidate, chosen))
                    self._say(f"Installed {candidate}.")
                    return True
        return False

    def fetch_and_prove(self, candidate: Candidate, others: Sequence[Candidate]) -> Path | None:
        """Installs a candidate in a new folder, and returns that if it runs a model. Otherwise it says why not."""
        if candidate in self._tried:
            return None
        self._tried.add(candidate)
        if isinstance(candidate, Prebuilt):
            if advice := why_no_runtime():  # no prebuilt engine would load
                raise LlamaserveError(advice)
            if self._index_is_down:
                self._postpone([candidate])
                return None
        try:
            candidate.install_into(folder := new_folder(), self._say)
            devices = prove_engine(folder, needs_gpu=candidate.backend != "cpu")
        except LlamaserveError as error:
            self._say(f"Can't use {candidate}. {without_engine_fix(error.message)}")
            if isinstance(candidate, Prebuilt):
                self._note_failure(candidate, others, error)
            return None
        self._say(f"It ran a model on {_device_names(devices)}.")
        return folder

    def _note_failure(self, failed: Prebuilt, others: Sequence[Candidate], error: LlamaserveError) -> None:
        """Passes over the other builds for the same CUDA runtime, which are large downloads that would fail alike.

        Each was built on another machine, though, so one that needs a newer processor says nothing of the rest.
        """
        self._index_is_down |= isinstance(error, IndexUnreachable)
        if isinstance(error, NotPublished | IllegalInstruction):
            return
        untried = [each for each in others if isinstance(each, Prebuilt) and each not in self._tried]
        siblings = [each for each in untried if each.runtime and each.runtime == failed.runtime]
        self._tried.update(siblings)
        if isinstance(error, Postponed):
            self._postpone([failed, *siblings])

    def _postpone(self, candidates: Sequence[Prebuilt]) -> None:
        names = [each.name for each in candidates if each.backend != "cpu"]
        if names and not self.postponed:
            self._say("The next start tries it again.")
        self.postponed = [*self.postponed, *names]

    def keep_current(self, *, only_if_good: bool = False) -> bool:
        """Returns whether the engine in use works. With `only_if_good` it must use a GPU, or be compiled here."""
        current = find_installed()
        if not current or not current.is_pinned_version:
            return False
        try:
            devices = prove_engine(None, needs_gpu=only_if_good and current.origin != "source")
        except LlamaserveError:
            return False
        # So that the next set-up does not try the others again.
        update_receipt(processor=digest(processor()), gpus=[gpu.name for gpu in self._gpus], postponed=self.postponed)
        self._say(f"The engine that was installed stays. It ran a model on {_device_names(devices)}.")
        return True

    def _receipt(self, candidate: Candidate, chosen: str | None) -> Receipt:
        is_compiled = isinstance(candidate, Compiled)
        return Receipt(
            origin="source" if is_compiled else "prebuilt",
            chosen=chosen,
            own_flags=own_flags() if is_compiled else "",
            processor=digest(processor()),
            gpus=[gpu.name for gpu in self._gpus],
            postponed=self.postponed,
        )


def _device_names(devices: Sequence[Device]) -> str:
    return " and ".join(device.description for device in devices) or "the CPU"
