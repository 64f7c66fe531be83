"""Decides whether this machine needs another engine, and in which order the candidates are tried."""

from collections.abc import Callable
from pathlib import Path

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.engine import backend_in_use, install_command, pinned_version
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.machine.receipt import CPU, Receipt, read_receipt, update_receipt
from llamaserve.install.attempts import Attempts, Candidate
from llamaserve.install.comparison import time_against_cpu, time_against_vulkan
from llamaserve.install.compiled import compiled_for, digest, has_compiler, own_flags
from llamaserve.install.installed import find_installed
from llamaserve.install.prebuilt import Prebuilt, prebuilt_for

_LEFT_TO_US = None, "auto"  # values of a receipt's `chosen`


class Installer:
    def __init__(self, cache_dir: Path, say: Callable[[str], None]) -> None:
        self._gpus = find_gpus()
        self._compiled = compiled_for(self._gpus, cache_dir)
        self._say = say
        self._attempts = Attempts(self._gpus, say)

    def install(self, choice: str) -> None:
        """Installs `choice`, or raises. The old engine then stays, or the next best comes if there was none."""
        if choice == "auto":
            self._install_best(choice, compile_first=False)
        elif not self._attempts.install_first(self._compiled if choice == "source" else self._prebuilt(choice), choice):
            if not self._attempts.keep_current():
                self._install_best(None, compile_first=False)
            raise LlamaserveError(f"No {choice} engine works here, for the reason above.")
        self._keep_faster(compile_first=False)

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
        elif current.receipt.chosen and not current.is_pinned_version:
            self.install(current.receipt.chosen)
        elif current.receipt.chosen and own_flags() not in ("", current.receipt.own_flags):
            self._say(f"The engine that you chose stays. To use CMAKE_ARGS, run: {install_command('source')}")
        elif not current.is_pinned_version or self._is_outdated(current.receipt, compile_first):
            self._install_best(None, compile_first=compile_first)
        elif current.receipt.postponed and current.receipt.chosen in _LEFT_TO_US:
            self._try_postponed(current.receipt)
        self._keep_faster(compile_first)

    def _is_outdated(self, receipt: Receipt, compile_first: bool) -> bool:
        """Returns whether the GPUs, the processor or CMAKE_ARGS have changed since set-up chose the engine."""
        has_new_gpu = any(gpu.name not in receipt.gpus for gpu in self._gpus)
        has_changed = has_new_gpu or self._has_new_flags(compile_first) or receipt.processor != digest(processor())
        return has_changed and not receipt.chosen

    def _has_new_flags(self, compile_first: bool) -> bool:
        receipt = read_receipt()
        return compile_first and own_flags() not in ("", receipt and receipt.own_flags)

    def _install_best(self, chosen: str | None, *, compile_first: bool) -> None:
        """Tries the engines for this machine's GPUs, and then for its CPU. `chosen` goes into the receipt."""
        if self._gpus:
            self._say(f"Found {' and '.join(gpu.name for gpu in self._gpus)}.")
        for_gpu, for_cpu = self._for_gpu(compile_first), self._for_cpu(compile_first)
        if self._attempts.install_first(for_gpu, chosen):
            return
        # An engine that was compiled here, or that uses a GPU, is better than any that is left to try.
        if not self._has_new_flags(compile_first) and self._attempts.keep_current(only_if_good=True):
            return
        # Nor is it worth compiling for some minutes, unasked, while the current one works.
        if self._attempts.install_first(for_cpu[:1], chosen) or self._attempts.keep_current():
            return
        if self._attempts.install_first(for_cpu, chosen):
            return
        raise LlamaserveError("No engine could be installed. Fix one of the causes above, and run this again.")

    def _for_gpu(self, compile_first: bool) -> list[Candidate]:
        backends = dict.fromkeys(gpu.backend for gpu in self._gpus if gpu.backend != "vulkan")
        if any(gpu.backend != "metal" for gpu in self._gpus):
            backends["vulkan"] = None
        prebuilt = [candidate for backend in backends for candidate in self._prebuilt(backend)]
        compiled = [each for each in self._compiled if each.backend != "cpu" or own_flags()]
        return [*compiled, *prebuilt] if compile_first and has_compiler() else [*prebuilt]

    def _for_cpu(self, compile_first: bool) -> list[Candidate]:
        prebuilt = self._prebuilt("cpu")
        return [*self._compiled, *prebuilt] if compile_first and has_compiler() else [*prebuilt, *self._compiled]

    def _try_postponed(self, receipt: Receipt) -> None:
        """Tries the better engines that an earlier set-up could not download."""
        gpu_engines = self._for_gpu(compile_first=False)
        again = [each for each in gpu_engines if isinstance(each, Prebuilt) and each.name in receipt.postponed]
        if not self._attempts.install_first(again, receipt.chosen):
            update_receipt(postponed=self._attempts.postponed)

    def _keep_faster(self, compile_first: bool) -> None:
        """Times the engine in use against its rival, once, where either may be faster. A user's choice stays."""
        current, backend = find_installed(), backend_in_use()
        if not current or not current.receipt or current.receipt.timings or not current.is_pinned_version:
            return
        receipt = current.receipt
        may_switch = receipt.chosen in _LEFT_TO_US and receipt.origin == "prebuilt"
        if backend == "cuda" and may_switch and any(gpu.lacks_tensor_cores for gpu in self._gpus):
            time_against_vulkan(current.folder, receipt, self._attempts, self._say)
        elif backend in ("vulkan", "rocm"):  # either may be driving an integrated GPU
            timed = time_against_cpu(current.folder, receipt, backend, self._say)
            if may_switch and timed.fastest == CPU:
                for_cpu = [each for each in self._for_cpu(compile_first) if each.backend == "cpu"]
                if self._attempts.install_first(for_cpu, receipt.chosen):
                    update_receipt(timings=timed.timings, postponed=timed.postponed)

    def _prebuilt(self, backend: str) -> list[Prebuilt]:
        candidates = prebuilt_for(backend, self._gpus)
        if not candidates:
            self._say(f"No prebuilt {backend} engine suits this GPU and its driver. A newer driver may help.")
        return candidates
