"""`node`: lends this machine's devices to a server on another."""

import errno
import functools
import ipaddress
import socket
from contextlib import suppress
from typing import Annotated

import typer

from llamaserve.cli.options import settings_from
from llamaserve.cli.terminal import error_console, print_warning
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
    host, port = _resolve_address(host, port)
    offer = ", ".join(device.description for device in find_devices()) or "the CPU"

    @functools.cache  # acts once for each value, however often that is reported
    def announce(progress: float) -> None:
        if progress < 1:  # the node does not listen yet
            return
        if not ipaddress.ip_address(host).is_loopback:
            print_warning(
                "A node has no authentication: whoever can reach this port can use its memory and run code here. "
                "Prefer the default address and an SSH tunnel."
            )
        error_console.print(f"Offering {one_line(offer)} on {host}:{port}")

    with suppress(KeyboardInterrupt):
        run_in_child("llamaserve.llama.node:serve", host, port, threads, on_progress=announce)


def _resolve_address(host: str, port: int) -> tuple[str, int]:
    """Returns a numeric address and a port that are free. The engine takes no name, and gives no cause of failure."""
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
