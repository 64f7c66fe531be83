"""Where the engine put its bytes. It tells only its log, in a form that every platform can read."""

from collections import Counter
from collections.abc import Iterable

from llamaserve.core.model.costs import Cache
from llamaserve.llama.log import Transcript

HOST = "host"
MIB = 2**20


def buffer_sizes(log: Transcript, devices: Iterable[str], purpose: str = r"[\w ]+") -> Counter[str]:
    """Bytes by device, with all others under HOST, in buffers whose purpose matches: "model", "compute" and so on."""
    sizes: Counter[str] = Counter()
    for line in log.find(rf"\w+: +(\S+) +(?:{purpose}) buffer size = +([\d.]+) MiB"):
        owner = next((name for name in devices if line[1] == name or line[1].startswith(f"{name}_")), HOST)
        sizes[owner] += round(float(line[2]) * MIB)
    return sizes


def caches(log: Transcript, context: int, blocks: int) -> tuple[Cache, ...]:
    """Each cache lists its layers and then its size. A dry load's sizes are real, though its buffers are empty."""
    found: list[Cache] = []
    layers: list[int] = []
    for line in log.find(r"\w+[:,] (?:layer +(\d+): dev = |(?:.*, )?size = +([\d.]+) MiB(?: \( *(\d+) cells)?)"):
        layer, size, cells = line.groups()
        if layer:
            layers.append(min(int(layer), blocks - 1))
        elif layers:
            count = int(cells or 1)
            found.append(
                Cache(tuple(layers), float(size) * MIB / len(layers) / count, count if count < context else None)
            )
            layers = []
    return tuple(found)
