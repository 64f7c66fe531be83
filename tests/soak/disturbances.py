"""What is done to the server while it serves."""

import contextlib
import random
import shutil
from collections import Counter
from collections.abc import Callable

import httpx
import psutil

from tests.soak.models import BASES, CONTEXTS, SCRIPTED, Models
from tests.support.server import Server, write_catalog


class Disturbances:
    def __init__(self, server: Server, models: Models, chance: random.Random) -> None:
        self._server, self._models, self._chance = server, models, chance
        self.counts: Counter[str] = Counter()
        self._kinds = [self.edit_catalog, self.kill_worker, self.unload_model, self.break_catalog, self.freeze_worker]
        if not psutil.WINDOWS:  # which lets nobody change a mapped file
            self._kinds += self.replace_file, self.overwrite_file, self.replace_companion

    async def next(self, client: httpx.AsyncClient) -> None:
        kind = self._kinds[self.counts.total() % len(self._kinds)]
        self.counts[kind.__name__] += 1
        await kind(client)
        (await client.get("/v1/models")).raise_for_status()

    async def edit_catalog(self, _: httpx.AsyncClient) -> None:
        contexts, model = self._models.contexts, self._chance.choice(SCRIPTED)
        contexts[model] = self._chance.choice([each for each in CONTEXTS if each != contexts[model]])
        write_catalog(self._models.folder, self._models.entries)

    async def break_catalog(self, _: httpx.AsyncClient) -> None:
        self._server.catalog.write_text("models:\n  red: {pth: oops}\n")

    async def kill_worker(self, _: httpx.AsyncClient) -> None:
        self._to_a_worker(psutil.Process.kill)

    async def freeze_worker(self, _: httpx.AsyncClient) -> None:
        self._to_a_worker(psutil.Process.suspend)

    async def unload_model(self, client: httpx.AsyncClient) -> None:
        await unload(client, self._chance.choice(list(self._models.entries)))

    async def replace_file(self, _: httpx.AsyncClient) -> None:
        model = self._chance.choice(SCRIPTED)
        (draft := self._models.folder / "new.draft").write_bytes(self._models.next_edition(model))
        draft.replace(self._models.folder / f"{model}.gguf")

    async def overwrite_file(self, _: httpx.AsyncClient) -> None:
        model = self._chance.choice(SCRIPTED)
        (self._models.folder / f"{model}.gguf").write_bytes(self._models.next_edition(model))

    async def replace_companion(self, _: httpx.AsyncClient) -> None:
        """With a copy of itself, so that the recorded replies still hold."""
        name = self._chance.choice(["{}/model.gguf", "{}/mmproj-F32.gguf", "{}-adapter.gguf"])
        path = self._models.folder / name.format(self._chance.choice(list(BASES)))
        shutil.copyfile(path, self._models.folder / "copy.draft").replace(path)

    def _to_a_worker(self, act: Callable[[psutil.Process], None]) -> None:
        if workers := sorted(self._server.workers(), key=lambda worker: worker.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                act(self._chance.choice(workers))


async def unload(client: httpx.AsyncClient, model: str) -> None:
    (await client.post("/api/generate", json={"model": model, "keep_alive": 0})).raise_for_status()
