"""Compiles our CPU kernels for this machine, and keeps them only if they agree with the engine's.

The system's C compiler is used if there is one. Otherwise Zig's comes from PyPI, and is deleted afterwards.
"""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine.engine import engine_package, install_command
from llamaserve.core.machine.facts import output, read
from llamaserve.core.machine.kernels import SOURCES, find_library, library_path
from llamaserve.install import pip
from llamaserve.install.pip import InstallFailed
from llamaserve.registry.child import run_in_child
from llamaserve.registry.exits import without_engine_fix

ZIG = "ziglang==0.15.2"
FLAGS = "-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-strict-aliasing"
_COMPILE_SECONDS = 600  # Zig first compiles its own C library
_CHECK_SECONDS = 180


def set_up_kernels(say: Callable[[str], None]) -> None:
    """Builds the library unless that has been tried, so that a failure does not slow every start."""
    if not find_library() and not _failure_path().exists() and engine_package():
        install_kernels(say)


def install_kernels(say: Callable[[str], None]) -> bool:
    """Builds the library, and returns whether that worked. A failure costs only speed, so it raises nothing."""
    say("Compiling llamaserve's CPU kernels, once ...")
    try:
        _build_and_check(say)
    except (LlamaserveError, OSError) as error:
        reason = without_engine_fix(str(error)).rstrip(".") + "."
        with suppress(OSError):
            _failure_path().write_text(reason, encoding="utf-8")
        say(why_no_kernels(reason) or f"{reason} The kernels that were installed stay.")
        return False
    say("They agree with the engine's, and are now in use.")
    return True


def why_no_kernels(reason: str = "") -> str | None:
    """Returns why our kernels are not installed, with the fix, or None if they are."""
    if find_library():
        return None
    reason = reason or read(_failure_path()) or "They have not been built for this processor and version."
    return (
        f"llamaserve's CPU attention and other kernels are not installed, so models on the CPU are slower. {reason} "
        f"To build them: {install_command('kernels')}"
    )


def engine_headers() -> Path:
    """Returns the folder with the installed engine's ggml.h, which tells the kernels how a tensor is laid out."""
    package = engine_package()
    if not package or not (package.parent / "include" / "ggml.h").is_file():
        raise InstallFailed("The installed engine came without its header ggml.h.")
    return package.parent / "include"


def check_and_keep(candidate: Path) -> None:
    """Makes a build the installed library, or raises if it disagrees with the engine. It writes models beside it."""
    from llamaserve.registry.tiny_model import write_tiny_model  # numpy is slow to import, and most set-ups do nothing

    model = write_tiny_model(candidate.with_name("tiny.gguf"), quantized=False)
    run_in_child("llamaserve.llama.kernels.check:compare_with_engine", candidate, model, timeout=_CHECK_SECONDS)
    candidate.replace(library_path())


def compiler_arguments(library: Path) -> list[str]:
    sources = map(str, sorted(SOURCES.glob("*.c")))
    return [*FLAGS, "-shared", "-fPIC", f"-I{engine_headers()}", *sources, "-o", str(library)]


def _failure_path() -> Path:
    return library_path().with_suffix(".failed")


def _build_and_check(say: Callable[[str], None]) -> None:
    folder = library_path().parent
    folder.mkdir(exist_ok=True)
    # Not in the system's temporary folder, which may be in RAM, or forbid running what is in it.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        candidate = scratch / library_path().name
        _compile(candidate, scratch, say)
        check_and_keep(candidate)


def _compile(library: Path, scratch: Path, say: Callable[[str], None]) -> None:
    arguments = compiler_arguments(library)
    if _has_system_compiler():
        native = ["-march=native"] if platform.machine() == "x86_64" else []
        with suppress(InstallFailed):  # it may be too old, or lack the C library's headers
            return _run_compiler(["cc", *native, *arguments, "-lm"], {})
    say("Downloading a C compiler for that, about 100 MB ...")
    pip.install_into(scratch / "zig", ZIG)
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch / "cache"))
    return _run_compiler([str(scratch / "zig" / "ziglang" / "zig"), "cc", "-mcpu=native", "-s", *arguments], caches)


def _has_system_compiler() -> bool:
    if sys.platform == "win32":  # MSVC lacks the vector operators, and MinGW's GCC does not align the stack for AVX
        return False
    # Without Xcode's tools, macOS has a `cc` that only opens a dialog.
    return bool(output("xcode-select", "--print-path") if sys.platform == "darwin" else output("cc", "--version"))


def _run_compiler(command: list[str], variables: dict[str, str]) -> None:
    try:
        result = subprocess.run(
            command, env=os.environ | variables, capture_output=True, errors="replace", timeout=_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InstallFailed(f"The compiler did not finish in {_COMPILE_SECONDS} s.") from None
    if result.returncode:
        errors = [line.partition("error: ")[2] for line in result.stderr.splitlines() if "error: " in line]
        raise InstallFailed(f"The compiler failed: {errors[0] if errors else f'status {result.returncode}'}.")
