"""Tries engines in order until one works. Each is tested in a folder of its own, so a failure changes nothing."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.engine import install_command, pinned_version
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.memory_profile import Device
from llamaserve.install.compiled import Compiled, compiled_for, digest, has_compiler, own_flags
from llamaserve.install.installed import (
    Receipt,
    find_installed,
    installing,
    new_folder,
    switch_to,
    write_receipt,
)
from llamaserve.install.pip import IndexUnreachable, InstallFailed
from llamaserve.install.prebuilt import Prebuilt, prebuilt_for
from llamaserve.registry.child import run_in_child
from llamaserve.registry.exits import without_engine_fix

Candidate = Prebuilt | Compiled
_TEST_SECONDS = 180  # a driver may compile its kernels first


class Installer:
    def __init__(self, cache_dir: Path, say: Callable[[str], None]) -> None:
        self._gpus = find_gpus()
        self._compiled = compiled_for(self._gpus, cache_dir)
        self._say = say
        self._tried: set[Candidate] = set()
        self._index_is_down = False

    def install(self, choice: str) -> None:
        """Installs `choice`, or raises. The old engine then stays, or the next best comes if there was none."""
        if choice == "auto":
            self._install_best(choice, compile_first=False)
        elif not self._install_first(self._compiled if choice == "source" else self._prebuilt(choice), choice):
            if not self._keep_current():
                self._install_best(None, compile_first=False)
            raise LlamaserveError(f"No {choice} engine works here, for the reason above.")

    def set_up(self, *, compile_first: bool) -> None:
        """Installs an engine if there is none, or if the one that we chose no longer suits. A user's choice stays."""
        current = find_installed()
        if not current:
            self._install_best(None, compile_first=compile_first)
        elif not current.receipt:  # pip installed it
            if not current.is_pinned_version:
                self._say(
                    f"The engine that you installed is version {current.version}, and llamaserve needs "
                    f"{pinned_version()}. To replace it, run: {install_command()}"
                )
        elif current.receipt.chosen:
            if not current.is_pinned_version:
                self.install(current.receipt.chosen)
            elif own_flags() not in ("", current.receipt.own_flags):
                self._say(f"The engine that you chose stays. To use CMAKE_ARGS, run: {install_command('source')}")
        elif not current.is_pinned_version or self._is_outdated(current.receipt, compile_first):
            self._install_best(None, compile_first=compile_first)

    def _is_outdated(self, receipt: Receipt, compile_first: bool) -> bool:
        """Returns whether the GPUs, the processor or CMAKE_ARGS have changed since the engine was installed."""
        has_new_gpu = any(gpu.name not in receipt.gpus for gpu in self._gpus)
        return has_new_gpu or self._has_new_flags(compile_first) or receipt.processor != digest(processor())

    def _has_new_flags(self, compile_first: bool) -> bool:
        current = find_installed()
        receipt = current.receipt if current else None
        return compile_first and own_flags() not in ("", receipt and receipt.own_flags)

    def _install_best(self, chosen: str | None, *, compile_first: bool) -> None:
        """Tries the engines for this machine's GPUs, and then for its CPU. `chosen` goes into the receipt."""
        if self._gpus:
            self._say(f"Found {' and '.join(gpu.name for gpu in self._gpus)}.")
        backends = dict.fromkeys(gpu.backend for gpu in self._gpus if gpu.backend != "vulkan")
        if any(gpu.backend != "metal" for gpu in self._gpus):
            backends["vulkan"] = None
        for_gpu: list[Candidate] = [candidate for backend in backends for candidate in self._prebuilt(backend)]
        if compile_first and has_compiler():
            for_gpu = [*(each for each in self._compiled if each.backend != "cpu" or own_flags()), *for_gpu]
            for_cpu: list[Candidate] = [*self._compiled, *self._prebuilt("cpu")]
        else:
            for_cpu = [*self._prebuilt("cpu"), *self._compiled]
        if self._install_first(for_gpu, chosen):
            return
        # An engine that was compiled here, or that uses a GPU, is better than any that is left to try.
        if not self._has_new_flags(compile_first) and self._keep_current(only_if_good=True):
            return
        # Nor is it worth compiling for some minutes, unasked, while the current one works.
        if self._install_first(for_cpu[:1], chosen) or self._keep_current() or self._install_first(for_cpu, chosen):
            return
        raise LlamaserveError("No engine could be installed. Fix one of the causes above, and run this again.")

    def _prebuilt(self, backend: str) -> list[Prebuilt]:
        candidates = prebuilt_for(backend, self._gpus)
        if not candidates:
            self._say(f"No prebuilt {backend} engine suits this GPU and its driver. A newer driver may help.")
        return candidates

    def _install_first(self, candidates: Sequence[Candidate], chosen: str | None) -> bool:
        """Switches to the first candidate that runs a model, and returns whether one did."""
        with installing():
            for candidate in candidates:
                if candidate in self._tried or (isinstance(candidate, Prebuilt) and self._index_is_down):
                    continue
                self._tried.add(candidate)
                try:
                    folder = self._fetch_and_test(candidate, candidates)
                except LlamaserveError as error:
                    self._index_is_down |= isinstance(error, IndexUnreachable)
                    self._say(f"Can't use {candidate}. {without_engine_fix(error.message)}")
                else:
                    switch_to(folder, self._receipt(candidate, chosen))
                    self._say(f"Installed {candidate}.")
                    return True
        return False

    def _fetch_and_test(self, candidate: Candidate, others: Sequence[Candidate]) -> Path:
        """Installs a candidate in a new folder, runs a model on it, and returns the folder."""
        if isinstance(candidate, Prebuilt):
            if not candidate.is_published():
                raise InstallFailed(f"The index has no wheel of version {pinned_version()} for this system.")
            # An older build for the same runtime would be a large download that fails in the same way.
            self._tried.update(
                other
                for other in others
                if isinstance(other, Prebuilt) and other.runtime and other.runtime == candidate.runtime
            )
        self._say(f"Trying {candidate} ...")
        folder = new_folder()
        candidate.install_into(folder, self._say)
        devices = _test_engine(folder, needs_gpu=candidate.backend != "cpu")
        self._say(f"It ran a model on {_device_names(devices)}.")
        return folder

    def _keep_current(self, *, only_if_good: bool = False) -> bool:
        """Returns whether the engine in use works. With `only_if_good` it must use a GPU, or be compiled here."""
        current = find_installed()
        if not current or not current.is_pinned_version:
            return False
        try:
            devices = _test_engine(None, needs_gpu=only_if_good and current.origin != "source")
        except LlamaserveError:
            return False
        if current.receipt:  # so that the next set-up does not try the others again
            known = {"processor": digest(processor()), "gpus": [gpu.name for gpu in self._gpus]}
            write_receipt(current.folder, current.receipt.model_copy(update=known))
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
        )


def _test_engine(folder: Path | None, *, needs_gpu: bool) -> list[Device]:
    """Runs a tiny model on the engine in `folder`, or on the one in use, and returns the GPUs that it ran on."""
    from llamaserve.registry.tiny_model import write_tiny_model  # numpy is slow to import, and most set-ups do nothing

    environment = dict(os.environ)
    if folder:
        if not (folder / "llama_cpp/__init__.py").is_file():  # or else the child would test the old engine
            raise InstallFailed("Its wheel holds no engine.")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        environment.pop("LLAMA_CPP_LIB_PATH", None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        model = write_tiny_model(Path(scratch, "tiny.gguf"))
        return list(
            run_in_child(
                "llamaserve.llama.engine_check:run_test_model",
                model,
                needs_gpu,
                timeout=_TEST_SECONDS,
                environment=environment,
            )
        )


def _device_names(devices: Sequence[Device]) -> str:
    return " and ".join(device.description for device in devices) or "the CPU"
