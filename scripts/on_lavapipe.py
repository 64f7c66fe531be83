"""Runs the offload tests on the engine's real Vulkan back end, with Mesa's software device in place of a GPU."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from llamaserve.core.machine.engine import engine_package
from scripts.engine_builds import built, cached, from_conda_forge, need_debian_packages

FLAGS = ["-DGGML_VULKAN=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O0", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
PACKAGES = "cmake", "ninja-build", "g++", "glslc", "libvulkan-dev", "spirv-headers"


def vulkan_engine() -> Path:
    """The installed engine with ggml replaced, which spares compiling llama.cpp itself again."""
    folder = cached("vulkan", FLAGS)
    if not folder.exists():
        with built("ggml", vulkan_flags()) as (_, libraries):
            package = folder.with_name(f"{folder.name}.part") / "llama_cpp"
            shutil.copytree(engine_package(), package, ignore=shutil.ignore_patterns("*ggml*.so*"), dirs_exist_ok=True)
            shutil.copytree(libraries, package / "lib", dirs_exist_ok=True)
            package.parent.rename(folder)
    return folder


def vulkan_flags() -> list[str]:
    """The flags of a build that is quick to make. Debian 12's own Vulkan headers are too old for it."""
    headers = cached("vulkan-headers")
    if not (headers / "include").exists():
        from_conda_forge(headers, "libvulkan-headers")
    return [*FLAGS, f"-DVulkan_INCLUDE_DIR={headers / 'include'}"]


def lavapipe() -> Path:
    """The driver's manifest. Debian 12's own Mesa crashes when the engine replaces a buffer."""
    folder = cached("lavapipe")
    manifest = folder / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"
    if not manifest.exists():
        from_conda_forge(folder, "mesa-lavapipe>=25")
    return manifest


def use_lavapipe() -> None:
    """Installs the driver and the build tools, and makes it the GPU of this process and of those that it starts."""
    need_debian_packages(*PACKAGES)
    os.environ["VK_ICD_FILENAMES"] = str(lavapipe())
    os.environ["GGML_VK_VISIBLE_DEVICES"] = "0"  # or else the engine passes over a device that is really the CPU


def main() -> None:
    use_lavapipe()
    environment = {"PYTHONPATH": str(vulkan_engine()), "TESTS_NEED_GPU": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", *sys.argv[1:]]
    sys.exit(subprocess.call(command, env=os.environ | environment))


if __name__ == "__main__":
    main()
