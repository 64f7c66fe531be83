"""Reads the sizes of the engine's buffers and caches from its log, the one source that every platform has.

A line that is missing or has changed raises EngineBroken, since a plan would otherwise take its bytes for free.
"""

from collections import Counter
from collections.abc import Iterable

from llamaserve.core.errors import EngineBroken
from llamaserve.core.machine.engine import install_command, pinned_version
from llamaserve.core.model.memory_profile import Cache
from llamaserve.llama.log import Transcript

HOST = "host"
MIB = 2**20

_CACHE_LINE = (
    r"(?P<cache>\w+)[:,] (?:"
    r"layer +(?P<layer>\d+): dev = "
    r"|size = +(?P<size>[\d.]+) MiB \( *(?P<cells>\d+) cells"
    r"|.* layers = \d+, size = +(?P<state_size>[\d.]+) MiB"  # DeepSeek V4's state, which has no cells
    r")"
)


def buffer_sizes(log: Transcript, devices: Iterable[str], purpose: str | None = None) -> Counter[str]:
    """Returns bytes by device, with all others under HOST, in all buffers or those of a purpose such as "model"."""
    purposes = purpose or r"[\w ]+"
    lines = log.find(rf"\w+: +(\S+) +{purposes} buffer size = +([\d.]+) MiB")
    if not lines:
        raise _unreadable(f"its {purpose} buffer" if purpose else "any buffer")
    sizes: Counter[str] = Counter()
    for line in lines:
        owner = next((name for name in devices if line[1] == name or line[1].startswith(f"{name}_")), HOST)
        sizes[owner] += round(float(line[2]) * MIB)
    return sizes


def compute_sizes(log: Transcript, devices: Iterable[str] = ()) -> Counter[str]:
    """Returns the working memory of a context by device: its compute and output buffers."""
    return buffer_sizes(log, devices, "compute") + buffer_sizes(log, devices, "output")


def caches(log: Transcript, context: int, blocks: int) -> tuple[Cache, ...]:
    """Returns the caches of a context that has some. Each logs its layers and then its size, also in a dry load."""
    found: list[Cache] = []
    layer_lines = []
    for line in log.find(_CACHE_LINE):
        if line["layer"]:
            layer_lines.append(line)
            continue
        size = float(line["size"] or line["state_size"]) * MIB
        if not layer_lines and not size:
            continue  # a cache that none of this model's layers uses
        if {each["cache"] for each in layer_lines} != {line["cache"]}:
            raise _unreadable("the KV cache")
        layers = tuple(min(int(each["layer"]), blocks - 1) for each in layer_lines)
        cells = int(line["cells"] or 1)
        found.append(Cache(layers, size / len(layers) / cells, cells if cells < context else None))
        layer_lines = []
    if layer_lines or not found:
        raise _unreadable("the KV cache")
    return tuple(found)


def _unreadable(what: str) -> EngineBroken:
    return EngineBroken(
        f"The engine's log does not give the size of {what}, so the model's memory can't be planned. "
        f"This engine differs from llama-cpp-python {pinned_version()}. To install that, run: {install_command()}"
    )
