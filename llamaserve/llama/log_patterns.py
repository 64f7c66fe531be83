"""Every pattern that is matched against the engine's log. Check each when the engine is upgraded.

The log is the one source of buffer and cache sizes that every platform has. If such a line is missing or has changed,
EngineBroken is raised, since a plan would otherwise take its bytes for free.
"""

import re
from collections import Counter
from collections.abc import Iterable

from llamaserve.core.errors import DoesNotFit, EngineBroken
from llamaserve.core.machine.engine import install_command, pinned_version
from llamaserve.core.model.memory_profile import Cache
from llamaserve.llama.log import Transcript

HOST = "host"
MIB = 2**20

_OUT_OF_MEMORY = re.compile("to alloc|out of memory|bad_alloc|cannot allocate|insufficient memory", re.IGNORECASE)
_CACHE_LINE = (
    r"(?P<cache>\w+)[:,] (?:"
    r"layer +(?P<layer>\d+): dev = "
    r"|size = +(?P<size>[\d.]+) MiB \( *(?P<cells>\d+) cells"
    r"|.* layers = \d+, size = +(?P<state_size>[\d.]+) MiB"  # DeepSeek V4's state, which has no cells
    r")"
)


def buffer_sizes(log: Transcript, devices: Iterable[str], purpose: str | None = None) -> Counter[str]:
    """Returns bytes by device, with all others under HOST, in all buffers or those of a purpose such as "model"."""
    kinds = f"{purpose} buffer" if purpose else r"[\w ]+ buffer|MoE cache"
    lines = log.find(rf"\w+: +(\S+) +(?:{kinds}) size = +([\d.]+) MiB")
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


def sliding_window_rope(log: Transcript) -> dict[str, float]:
    """Returns the rope "base" and "scale" of the sliding-window layers. It is empty for a model that has none."""
    return {line[1]: float(line[2]) for line in log.find(r"print_info: freq_(base|scale)_swa += (\S+)")}


def quantized_fraction(log: Transcript) -> float:
    """Returns the share of the tensors that a running quantization has finished."""
    counters = log.find(r"\[ *(\d+)/ *(\d+)\]")  # the number of the tensor that it has begun, and the total
    return (int(counters[-1][1]) - 1) / int(counters[-1][2]) if counters else 0


def raise_if_out_of_memory(log: Transcript, what: str) -> None:
    if any(map(_OUT_OF_MEMORY.search, log.errors)):
        raise DoesNotFit(
            f"There is not enough memory for the model's {what} ({log.reason}). "
            "Lower `context` or `gpu_layers`, or free some memory."
        )


def _unreadable(what: str) -> EngineBroken:
    return EngineBroken(
        f"The engine's log does not give the size of {what}, so the model's memory can't be planned. "
        f"This engine differs from llama-cpp-python {pinned_version()}. To install that, run: {install_command()}"
    )
