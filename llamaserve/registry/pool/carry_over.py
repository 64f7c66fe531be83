"""Keeps a model's prompt cache from one worker to the next, for as long as the server runs.

It is in temporary files that the system deletes when their last holder closes them, even if that one is killed. So no
conversation stays on the disk after the server. `worker/carry_over.py` writes and reads them.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO

from llamaserve.core import wire

# These were chosen by hand.
_MOST_MODELS = 4
_MOST_BYTES = 8 * 2**30  # for each model, and at most a quarter of the free disk


class CarryOvers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Hashable, IO[bytes]] = {}  # by the identity of a model's files, the oldest first

    def lend(self, model: Hashable) -> tuple[wire.CarryOver | None, Callable[[], None]]:
        """Returns the files for a new worker, and a function to call once that has gone.

        Without a writable folder there are no files, and an unload loses the cache.
        """
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            most_bytes = min(_MOST_BYTES, shutil.disk_usage(self._folder).free // 4)
            new = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (`take_back` or `close` closes it)
        except OSError:
            return None, lambda: None
        old = self._files.pop(model, None)

        def take_back() -> None:
            kept, dropped = (new, old) if os.fstat(new.fileno()).st_size else (old, new)
            if dropped:
                dropped.close()
            if kept:
                self._keep(model, kept)

        return wire.CarryOver(old.name if old else None, new.name, most_bytes), take_back

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _keep(self, model: Hashable, file: IO[bytes]) -> None:
        if model in self._files:  # two workers had the same files, with other settings
            self._files.pop(model).close()
        self._files[model] = file
        if len(self._files) > _MOST_MODELS:
            self._files.pop(next(iter(self._files))).close()
