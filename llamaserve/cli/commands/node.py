"""`node`: lends this machine's devices to a server on another."""

import errno
import functools
import ipaddress
import socket
from contextlib import suppress
from typing import Annotated

import typer

from llamaserve.cli.options import settings_from
from llamaserve.cli.terminal import aside, print_warning
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.text import one_line


def node(
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 50052,
) -> None:
    """Offer this machine's GPUs, or else its CPU, to models whose `rpc` names it."""
    from llamaserve.registry.child import run_in_child
    from llamaserve.registry.probe import find_devices

    threads = settings_from().threads
    host, port = _free_address(host, port)
    offer = ", ".join(device.description for device in find_devices()) or "the CPU"

    @functools.cache  # once, however often progress is reported
    def announce() -> None:
        if not ipaddress.ip_address(host).is_loopback:
            print_warning(
                "A node has no authentication: whoever can reach this port can use its memory and run code here. "
                "Prefer the default address and an SSH tunnel."
            )
        aside.print(f"Offering {one_line(offer)} on {host}:{port}")

    def on_progress(fraction: float) -> None:
        if fraction == 1:  # the node listens
            announce()

    with suppress(KeyboardInterrupt):
        run_in_child("llamaserve.llama.node:serve", host, port, threads, on_progress=on_progress)


def _free_address(host: str, port: int) -> tuple[str, int]:
    """The engine takes only a numeric address, and does not say why it can't listen."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET) as trial:
            address: tuple[str, int] = trial.getsockname()
            return address
    except (OSError, TypeError, UnicodeError) as error:
        cause = "it is not an IPv4 address of this machine"
        if isinstance(error, OSError) and (error.errno or 0) > 0:
            is_taken = error.errno == errno.EADDRINUSE  # Windows has no words for its socket errors here
            cause = "the port is in use" if is_taken else str(error.strerror).partition(" (while")[0]
        raise InvalidRequest(f"Can't listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
