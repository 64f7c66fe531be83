"""The devices that can hold layers: this machine's GPUs, and those of other machines' nodes."""

import ctypes
import re
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import llama_cpp

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.engine import no_rpc
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.text import one_line
from llamaserve.core.threads import in_daemon_thread
from llamaserve.llama import native
from llamaserve.llama.log import start_engine

CPU, GPU, INTEGRATED_GPU, ACCELERATOR = 0, 1, 2, 3
NODE_SECONDS = 4


def local_devices(kind: int) -> list[int]:
    start_engine()
    return [device for device in map(native.device, range(native.device_count())) if native.device_type(device) == kind]


def engine_features() -> tuple[str, ...]:
    """Returns what the engine was built to use, such as AVX2."""
    start_engine()
    return tuple(re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode()))


def local_gpus() -> list[int]:
    """Returns this machine's cards, or its integrated GPUs if it has no card."""
    devices = local_devices(GPU) or local_devices(INTEGRATED_GPU)
    return drop_duplicate_cards(list(map(_listing, devices))) if len(devices) > 1 else devices


class Listing(NamedTuple):
    """One back end's entry for a card."""

    device: int
    backend: int
    description: bytes
    address: bytes | None


def drop_duplicate_cards(listings: Sequence[Listing]) -> list[int]:
    """Returns each card once. Every back end lists all that it can drive, and the vendor's comes before Vulkan."""

    def same_card(one: Listing, other: Listing) -> bool:
        by_address = one.address and other.address
        same = one.address == other.address if by_address else one.description == other.description
        return same and one.backend != other.backend

    return [one.device for at, one in enumerate(listings) if not any(same_card(one, other) for other in listings[:at])]


def _listing(device: int) -> Listing:
    properties = native.DeviceProperties()
    native.device_properties(device, properties)
    return Listing(device, native.device_backend(device), properties.description, properties.device_id)


def name_of(device: int) -> str:
    """Returns the name that the engine's log gives the device's buffers."""
    return str(native.buffer_type_name(native.device_buffer_type(device)).decode(errors="replace"))


@contextmanager
def claim(nodes: Sequence[str]) -> Iterator[list[int]]:
    """Yields every usable device, in the order that they get layers. No other model can take the nodes meanwhile."""
    start_engine()
    with ExitStack() as claims:
        remote = [device for address in dict.fromkeys(nodes) for device in _claim_node(address, claims)]
        yield remote + local_gpus()


def list_devices(nodes: Sequence[str]) -> list[Device]:
    with claim(nodes) as devices:
        return [measure(device) for device in devices]


def measure(device: int) -> Device:
    """Returns the device's name and its memory as it is now."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    native.device_memory(device, free, total)
    name, description = name_of(device), native.device_description(device).decode(errors="replace")
    shares_ram = native.device_type(device) == INTEGRATED_GPU or name.startswith("MTL")
    return Device(name, description, free.value, total.value, shares_ram)


def _claim_node(address: str, claims: ExitStack) -> list[int]:
    """Connects to a node and returns its devices. The connection stays open until `claims` is closed."""
    add_server = native.declare_in_backend("RPC", "ggml_backend_rpc_add_server", ctypes.c_void_p, ctypes.c_char_p)
    if not add_server:
        raise ModelUnavailable(no_rpc())
    _check_listening(address)
    devices: list[int] = []

    def connect() -> None:
        if node := add_server(address.encode()):
            devices.extend(native.backend_device(node, index) for index in range(native.backend_device_count(node)))
            # The engine keeps a connection open only while it has a buffer there.
            claims.callback(native.free_buffer, native.allocate_buffer(native.device_buffer_type(devices[0]), 1))

    # The engine waits for ever on a node that serves another client, and the call can't be interrupted.
    if wait([in_daemon_thread(connect)], NODE_SECONDS).not_done:
        raise ModelUnavailable(
            f"The node {one_line(address)} is held by another model: it takes connections but does not answer, and a "
            "node serves one model at a time. Stop that model, or start another node."
        )
    if not devices:
        raise ModelUnavailable(
            f"{one_line(address)} is not a node of this engine's version. Run `llamaserve node` there, "
            "with the same llamaserve as here."
        )
    return devices


def _check_listening(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        with socket.socket(socket.AF_INET) as probe:  # the engine speaks IPv4 only
            probe.settimeout(NODE_SECONDS)
            probe.connect((host, int(port)))
    except TimeoutError:
        # A held node queues only a connection or two, and then is as silent as a machine that is off.
        raise ModelUnavailable(
            f"The node {one_line(address)} does not answer: it is unreachable, or is held by another model. "
            "Check the machine and its firewall, or stop that model."
        ) from None
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise ModelUnavailable(
            f"The node {one_line(address)} is unreachable ({error}). Start `llamaserve node` there, "
            "or correct the entry's `rpc`."
        ) from None
