"""Offers this machine's devices through the engine's RPC back end."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_size_t, c_void_p

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.cores import usable_cores
from llamaserve.core.machine.engine import no_rpc
from llamaserve.llama import native
from llamaserve.llama.loading.devices import CPU, local_devices, local_gpus
from llamaserve.llama.log import listen


def serve(host: str, port: int, threads: int | None, on_progress: Callable[[float], None]) -> None:
    """Offers the GPUs, or else the CPU, and reports progress once it listens. It ends only with an error."""
    devices = local_gpus() or local_devices(CPU)
    arguments = c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    start = native.declare_in_backend("RPC", "ggml_backend_rpc_start_server", None, *arguments)
    if not start:
        raise ModelUnavailable(no_rpc())
    handles = (c_void_p * len(devices))(*devices)
    server = threading.Thread(
        target=start, args=(f"{host}:{port}".encode(), None, threads or usable_cores(), len(devices), handles)
    )
    with listen() as log:
        server.start()
        while server.is_alive() and not _is_listening(host, port):
            server.join(0.02)
    if not server.is_alive():
        raise ModelUnavailable(f"The node can't start on {host}:{port} ({log.reason}).")
    on_progress(1)
    server.join()
    raise ModelUnavailable(f"The node on {host}:{port} can no longer accept connections. Start it again.")


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1" if host == "0.0.0.0" else host, port), timeout=1):
        return True
    return False
