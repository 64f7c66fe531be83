"""The command that gives the engine a back end that it was built without."""

from importlib.metadata import version


def rebuild_command(*backends: str) -> str:
    """Back ends are named as the engine's build names them: CUDA, METAL, VULKAN. RPC is always included."""
    flags = " ".join(f"-DGGML_{backend}=ON" for backend in (*backends, "RPC"))
    package = f"llama-cpp-python=={version('llama-cpp-python')}"
    return f'CMAKE_ARGS="{flags}" pip install --force-reinstall --no-deps --no-cache-dir {package}'


def no_rpc() -> str:
    return f"The installed engine was built without RPC, which nodes need. Rebuild it: {rebuild_command()}"
