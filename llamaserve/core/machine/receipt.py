"""What our installer knew of an engine. It lies in the engine's folder; one that pip installed has none."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from llamaserve.core.files import atomic_write
from llamaserve.core.machine.engine import engine_package
from llamaserve.core.machine.facts import read
from llamaserve.core.model.timing import Timing

CPU = "cpu"  # the name of the CPU's timing. Those of GPU engines have their back end's name.
_FILE = "llamaserve-engine.json"


class Receipt(BaseModel):
    version: Literal[1, 2] = 2  # version 1 lacks `postponed` and `timings`
    origin: Literal["prebuilt", "source"]
    chosen: str | None = None  # what the user asked `engine install` for
    own_flags: str = ""  # their CMAKE_ARGS
    processor: str | None = None  # a digest
    gpus: list[str] = []
    postponed: list[str] = []  # better prebuilt engines, by name, that failed for a cause that may pass
    timings: list[Timing] = []  # of this engine and its rival, where it was in doubt which is faster

    @property
    def fastest(self) -> str | None:
        """The name of the fastest timing. The first wins a tie."""
        return min(self.timings, key=lambda timing: timing.turn_seconds).name if self.timings else None


def read_receipt() -> Receipt | None:
    """Returns the receipt of the engine in use."""
    if package := engine_package():
        with suppress(ValidationError):
            return Receipt.model_validate_json(read(package.parent / _FILE))
    return None


def write_receipt(folder: Path, receipt: Receipt) -> None:
    with atomic_write(folder / _FILE) as file:
        file.write(receipt.model_copy(update={"version": 2}).model_dump_json().encode())


def update_receipt(**fields: object) -> None:
    """Changes the receipt of the engine in use, if it has one."""
    package, receipt = engine_package(), read_receipt()
    if package and receipt:
        write_receipt(package.parent, receipt.model_copy(update=fields))
