"""Runs the app on uvicorn, and sets up its process: the socket, the system's limits and the shutdown."""

import asyncio
import ctypes
import errno
import gc
import logging
import math
import os
import platform
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from pydantic import SecretStr

from llamaserve.app import create_app
from llamaserve.cli.client import SERVER_HEADER, Client, base_url
from llamaserve.cli.logs import log_to, log_to_file
from llamaserve.core.errors import LlamaserveError, TooManyFiles, is_out_of_files
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.threads import in_daemon_thread
from llamaserve.core.units import format_size
from llamaserve.install.kernels import set_up_kernels
from llamaserve.registry.probe import find_devices, unused_gpu
from llamaserve.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 5  # for replies that were ended to tell their clients so
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from glibc's malloc.h
_MMAP_THRESHOLD_BYTES = 2**20  # above asyncio's read buffer, so that a stream's reads cost no extra system calls
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as it is reused
_FILE_LIMITS = 65536, 10240  # macOS refuses more than the second, whatever its hard limit says
_SECONDS_BETWEEN_WARNINGS = 60


class PortInUse(LlamaserveError):
    pass


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        app = create_app(settings)
        self.listener = _listen(settings.host, settings.port)
        self.port: int = self.listener.getsockname()[1]
        self._service = app.state.service
        self._grace = settings.shutdown_seconds
        config = uvicorn.Config(
            app,
            loop="asyncio",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            headers=[("server", SERVER_HEADER)],
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(self._grace) + _SECONDS_TO_SEND_ERRORS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(_LoopExceptionHandler())
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts a graceful shutdown, and exits at once on a second Ctrl-C."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # each worker exits when its pipe closes
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        running = len(self.server_state.tasks)
        if running:
            log.info("Stopping. Running requests (%d) have %g s to finish; Ctrl-C quits now.", running, self._grace)
        deadline = asyncio.create_task(self._end_replies_after_grace())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_replies_after_grace(self) -> None:
        await asyncio.sleep(self._grace)
        await self._service.close()


def run_server(settings: Settings) -> None:
    log_to(logging.StreamHandler(sys.stdout), settings.log_level)
    # These change the whole process, so `create_app` may not.
    _fix_malloc_thresholds()
    _raise_file_limit()
    server = _Server(settings)
    set_up_kernels(partial(log.info, "%s"))  # after a `pip install`, nothing has built them yet
    url = base_url(settings.host, server.port)
    log.info("Paste this address into your app: %s/v1", url)
    log.info("Or chat in a browser: %s", url)
    in_daemon_thread(_log_devices)
    gc.freeze()  # what was imported stays, and collecting it again would pause the streams
    server.run([server.listener])


def _log_devices() -> None:
    try:
        devices = find_devices()
    except LlamaserveError as error:
        log.error("%s", error.message)
        return
    for device in devices:
        log.info("Models can use %s, with %s free", device.description, format_size(device.free))
    if notice := unused_gpu(find_gpus(), devices, gpu_backends()):
        log.warning("%s", notice.message)


@contextmanager
def private_server(settings: Settings, model: str | None) -> Iterator[Client]:
    """Serves the catalog and `model` to one command, on a thread. It logs only at the debug level."""
    if settings.log_level == "debug":
        log_to(logging.StreamHandler(sys.stderr), settings.log_level)
    else:
        logging.basicConfig(handlers=[logging.NullHandler()])
    key = secrets.token_hex()
    own = {"host": "127.0.0.1", "port": 0, "api_key": SecretStr(key), "shutdown_seconds": 0}
    server = _Server(settings.model_copy(update=own | {"models": [model] if model else []}))
    with _on_thread(server):
        yield Client(base_url("127.0.0.1", server.port), key)


@contextmanager
def background_server(settings: Settings, model: str | None, log_file: Path) -> Iterator[Client]:
    """Serves on a thread, while another program has the terminal. If the port is taken, it takes a free one."""
    log_to_file(log_file, settings.log_level)
    settings = settings.model_copy(update={"models": [model] if model else [], "shutdown_seconds": 0})
    try:
        server = _Server(settings)
    except PortInUse:
        server = _Server(settings.model_copy(update={"port": 0}))
    with _on_thread(server):
        yield Client.from_settings(settings.model_copy(update={"port": server.port}))


@contextmanager
def _on_thread(server: _Server) -> Iterator[None]:
    thread = threading.Thread(target=server.run, args=[[server.listener]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _fix_malloc_thresholds() -> None:
    """Makes glibc give large freed blocks back to the system.

    Left alone, it raises both thresholds to suit the biggest block yet freed, and keeps that much for each thread.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUse(f"Port {port} is in use. Stop what holds it, or choose another with --port.") from None
        raise LlamaserveError(f"Can't listen on {host}, port {port}: {error}. Check --host and --port.") from None
    # Connections inherit this. Without it, a token waits for the client to acknowledge the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _raise_file_limit() -> None:
    """Raises the limit of open files, which on a Mac starts at 256. Each connection takes one."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _FILE_LIMITS:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


class _LoopExceptionHandler:
    """Warns once a minute at the limit of open files, where asyncio would log a traceback for each connection."""

    def __init__(self) -> None:
        self._logged_at = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not is_out_of_files(context.get("exception")):
            loop.default_exception_handler(context)
        elif time.monotonic() > self._logged_at + _SECONDS_BETWEEN_WARNINGS:
            self._logged_at = time.monotonic()
            log.warning("%s", TooManyFiles().message)
