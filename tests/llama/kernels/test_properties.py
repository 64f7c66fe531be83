"""The kernels against plain references, for each instruction set that can run here. The .c files have the cases."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.kernels import SOURCES
from llamaserve.install.kernels import FLAGS, engine_headers

pytestmark = pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="uses GCC for x86-64")

CASES = 42 * int(os.environ.get("FUZZ", "1"))
# The instructions, the processor's flag for them, the compiler, and what runs its programs.
BUILDS = {
    "avx2": ("AVX2", "avx2", ["cc", "-march=x86-64-v3"], []),
    "avx-vnni": ("AVX2", "avx_vnni", ["cc", "-march=x86-64-v3", "-mavxvnni", "-O1"], []),
    "avx512": ("AVX-512", "avx512vl", ["cc", "-march=x86-64-v4", "-O1"], []),
    "avx512-vnni": ("AVX-512", "avx512_vnni", ["cc", "-march=x86-64-v4", "-mavx512vnni"], []),
    "sanitizer": ("AVX2", "avx2", ["cc", "-march=x86-64-v3", "-Og", "-fsanitize=address"], []),
    "neon": ("NEON", "sse2", ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_the_kernels_equal_their_references_on_any_number_of_threads(build, tmp_path):
    instructions, flag, (compiler, *options), runner = BUILDS[build]
    if flag not in processor().split() or not all(map(shutil.which, [compiler, *runner])):
        pytest.skip(f"needs a processor with {flag}, and {' and '.join([compiler, *runner])}")
    command = [compiler, *FLAGS, *options, f"-I{SOURCES}", f"-I{engine_headers()}"]
    subprocess.run([*command, "-c", *SOURCES.glob("*.c")], cwd=tmp_path, check=True)
    seed, cases = list(BUILDS).index(build), CASES // 2 if runner else CASES
    for kernel in ["attention"] if instructions == "NEON" else ["attention", "matmul"]:
        source, program = Path(__file__).with_name(f"{kernel}_cases.c"), tmp_path / kernel
        subprocess.run([*command, "-O1", source, *tmp_path.glob("*.o"), "-o", program, "-lm", "-pthread"], check=True)
        result = subprocess.run([*runner, program, str(seed), str(cases)], capture_output=True, text=True)
        assert (result.stdout, result.stderr, result.returncode) == (f"{instructions}: {cases} of {cases}\n", "", 0)
