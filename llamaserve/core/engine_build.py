"""What the engine was built with, and the command that adds what it lacks."""

from dataclasses import dataclass
from importlib.metadata import version


@dataclass(frozen=True)
class Build:
    version: str
    features: tuple[str, ...]  # such as AVX2
    has_rpc: bool


def rebuild_command(*backends: str) -> str:
    """Back ends are named as the engine's build names them: CUDA, METAL, VULKAN. RPC is always included."""
    flags = " ".join(f"-DGGML_{backend}=ON" for backend in (*backends, "RPC"))
    package = f"llama-cpp-python=={version('llama-cpp-python')}"
    return f'CMAKE_ARGS="{flags}" pip install --force-reinstall --no-deps --no-cache-dir {package}'


def no_rpc() -> str:
    return f"The installed engine was built without RPC, which nodes need. Rebuild it: {rebuild_command()}"
