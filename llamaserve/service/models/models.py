"""Finds, downloads, describes and deletes the catalog's models, and owns the pool that runs them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cachetools import TTLCache

from llamaserve.core import wire
from llamaserve.core.errors import (
    BadModelFile,
    FileChanging,
    InvalidRequest,
    LlamaserveError,
    ModelUnavailable,
    TooManyFiles,
    UnknownModel,
    WorkerDied,
    is_out_of_files,
)
from llamaserve.core.files import ModelFiles, file_version
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.child import ChildLimiter, Purpose
from llamaserve.registry.downloads.downloads import Download, Downloads
from llamaserve.registry.downloads.removal import ModelInUse
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.carry_over import CarryOvers
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.search_words import is_ollama_name, search_command
from llamaserve.service.admission import find_model, without_surrogates
from llamaserve.service.models.card import ModelCard, expected_kind
from llamaserve.service.models.formats import ThreadedFormat
from llamaserve.service.models.task_cache import TaskCache, has_result
from llamaserve.service.models.undownloaded import Undownloaded
from llamaserve.service.overview import Overview
from llamaserve.service.pictures import no_vision_message
from llamaserve.settings import Settings

log = logging.getLogger(__name__)

# How long a description waits for dry loads. The least patient app gives the model list 3 s.
_PATIENCE_SECONDS: dict[Purpose, float] = {"list": 2, "describe": 8}
# The rest were chosen by hand.
_SWEEP_SECONDS = 1
_QUIET_SECONDS = 0.75  # a file that has not been written for this long counts as whole
_MOST_QUIET_WAITS = 8
_PROJECTOR_RETRY_SECONDS = 60  # an agent's every request has its screenshots, and must not wait for the network


@dataclass
class _DryLoadResult:
    info: ModelInfo | None = None
    auto_context: int | None = None
    is_final: bool = True  # False after an error that may pass, so that the next request tries again


class Models:
    """One run of the server's models. Once closed it stays closed, so an app makes a new one each time it starts."""

    def __init__(self, settings: Settings, catalog: CatalogSource, store: ModelStore) -> None:
        self._settings = settings
        self._catalog = catalog
        self._store = store
        self._planner = Planner(settings.cache_dir, settings.ram_cache)
        resources = wire.Resources(
            threads=settings.threads,
            disk_cache=settings.cache_dir / "prompts" if settings.disk_cache else None,
            disk_cache_bytes=settings.disk_cache,
            stall_seconds=settings.stall_seconds,
            debug=settings.log_level == "debug",
        )
        self.children = ChildLimiter()
        self._carry_overs = CarryOvers(settings.cache_dir)
        self.pool = Pool(Loader(store, self._planner, resources, self.children, self._carry_overs))
        self._downloads = Downloads(store, self.children)
        self.undownloaded = Undownloaded(catalog, store, self.children, self.pool)
        self._formats: TaskCache[ThreadedFormat] = TaskCache()
        # One cache for each purpose, so that one model's card never shares a task that is queued behind a long list.
        self._dry_loads = {
            purpose: TaskCache[_DryLoadResult](lambda result: result.is_final) for purpose in _PATIENCE_SECONDS
        }
        self._projector_errors: TTLCache[str, str] = TTLCache(1024, _PROJECTOR_RETRY_SECONDS)
        self._sweeper = asyncio.create_task(self._sweep_forever())

    async def close(self) -> None:
        """Stops every worker, download and child process. A request that still runs or waits gets ShuttingDown."""
        self._sweeper.cancel()
        await asyncio.gather(self.pool.close(), self._downloads.close(), self.children.close())
        self._formats.keep_only(())  # which ends their threads
        self._carry_overs.close()

    async def find(self, name: str | None) -> ModelSpec:
        """Returns the catalog entry that a request for `name` gets. None asks for the default model."""
        spec, _ = await asyncio.to_thread(lambda: find_model(name, self._catalog.current(), self._settings))
        return spec

    async def files(self, spec: ModelSpec) -> Loadable:
        """Returns the entry with all its files. Downloads what is missing, and waits for a file being written."""
        loadable = await self.files_if_complete(spec)
        for _ in range(_MOST_QUIET_WAITS):
            if not loadable:
                loadable = await asyncio.to_thread(Loadable, spec, await self._downloads.fetch(spec))
            newest = max((loadable.files, *loadable.files.companions), key=lambda files: files.modified)
            age = time.time() - newest.modified
            if abs(age) >= _QUIET_SECONDS:
                return loadable
            await asyncio.sleep(_QUIET_SECONDS - age)
            after_waiting = await self.files_if_complete(spec)
            if after_waiting == loadable:
                return loadable
            loadable = after_waiting
        raise FileChanging(f"{newest.path} is still being written. Send the request again when that has finished.")

    async def files_if_complete(self, spec: ModelSpec) -> Loadable | None:
        """Returns the entry with all its files, or None if `files` would have to download or convert any."""

        def look() -> Loadable | None:
            files = self._store.files_if_complete(spec)
            return Loadable(spec, files) if files else None

        return await asyncio.to_thread(look)

    async def with_projector(self, loadable: Loadable) -> Loadable:
        """Fetches the projector of a model that was downloaded without it. The result has none if that fails."""
        spec = loadable.spec
        if not loadable.files.projector and spec.hf and spec.name not in self._projector_errors:
            try:
                return await asyncio.to_thread(Loadable, spec, await self._downloads.fetch(spec, for_pictures=True))
            except ModelUnavailable as error:
                self._projector_errors[spec.name] = error.message
        return loadable

    async def explain_no_vision(self, spec: ModelSpec) -> str:
        """Returns the message that says why a model takes no pictures, and which models do."""
        catalog = await asyncio.to_thread(self._catalog.current)
        downloaded = await self._with_weights_on_disk(catalog.models.values())
        vision_models = [name for name, loadable in downloaded.items() if loadable.files.projector]
        return await asyncio.to_thread(no_vision_message, spec, self._projector_errors.get(spec.name), vision_models)

    async def chat_format(self, spec: ModelSpec, files: ModelFiles, info: ModelInfo | None = None) -> ThreadedFormat:
        """Returns a model's chat format, which is built once and again after an edit. `info` saves a dry load."""

        async def build() -> ThreadedFormat:
            known = info or await self.children.run("describe", partial(self._planner.describe, files))
            return await ThreadedFormat.build(spec, known)

        template = file_version(spec.template) if isinstance(spec.template, Path) else None
        return await asyncio.shield(self._formats.get(spec.name, (spec, files, template), build))

    async def describe_all(self) -> list[ModelCard]:
        catalog = await asyncio.to_thread(self._catalog.current)
        specs = list(catalog.models.values())
        return await self._make_cards(specs, await self._with_weights_on_disk(specs), "list")

    async def describe(self, name: str | None) -> ModelCard:
        """Returns one model's card. Unlike those in a list, it has the chat format."""
        spec = await self.find(name)
        downloaded = await self._with_weights_on_disk([spec])
        (card,) = await self._make_cards([spec], downloaded, "describe")
        if downloaded and card.info and card.info.kind == "chat":
            with suppress(LlamaserveError):  # a broken template fails the model's replies, not its description
                card.chat_format = (await self.chat_format(spec, downloaded[spec.name].files)).format
        return card

    async def overview(self, spec: ModelSpec) -> Overview | None:
        """Returns a model's settings and memory plan, or None if it is not downloaded.

        A loaded model has the plan that it runs by. For any other, the memory of the loaded models counts as free,
        since they would be unloaded for it.
        """
        files = await asyncio.to_thread(self._store.files_if_weights_exist, spec)
        if not files:
            return None
        running = [pooled.model for pooled in self.pool.models if spec.name in pooled.entries and not pooled.is_leaving]
        if running and running[-1]:
            info, plan = running[-1].info, running[-1].plan
        else:
            make_plan = partial(self._planner.plan, spec, files, unloading=self.pool.plans)
            info = await self.children.run("describe", partial(self._planner.describe, files, spec))
            plan = await self.children.run("describe", make_plan)
        chat_format = (await self.chat_format(spec, files)).format if info.kind == "chat" else None
        return Overview(spec, info, plan, chat_format)

    async def find_to_pull(self, name: str) -> ModelSpec:
        """Returns the entry that pulling `name` would download. It may be a repo that is not in the catalog yet."""
        spec = await asyncio.to_thread(self._catalog.to_pull, name)
        if not spec:
            example = f"hf.co/{name if '/' in name and not is_ollama_name(name) else 'owner/repo:Q4_K_M'}"
            raise UnknownModel(
                f"{name[:200]!r} is not in the catalog, and this server does not pull from Ollama's registry. Pull a "
                f"GGUF repo from Hugging Face, named as {example[:200]}, or a name from `llamaserve list`. "
                f"`{search_command(name)}` finds such repos. To serve what Ollama has pulled, add its store to "
                f"`folders` in {self._catalog.path}.",
                "model",
            )
        return spec

    async def pull(self, name: str) -> AsyncGenerator[Download, None]:
        """Downloads a model, and yields the download's progress a few times a second."""
        async with aclosing(self._downloads.pull(await self.find_to_pull(name))) as progress:
            async for download in progress:
                yield download

    async def download(self, name: str) -> None:
        """Downloads a model, and returns when it is on disk."""
        async for _ in self.pull(name):
            pass

    async def unload(self, name: str | None, reason: str = "on request") -> None:
        """Stops a model's download, and unloads it once its running replies have ended."""
        await self._unload(await self._find_even_if_unfinished(name), reason)

    async def delete(self, name: str, *, force: bool = False) -> None:
        """Deletes a download, finished or not. Unless it is forced, it refuses if other entries use the files."""
        catalog = await asyncio.to_thread(self._catalog.current)
        spec = await self._find_even_if_unfinished(name)
        if spec.path:
            raise InvalidRequest(
                f"'{spec.name}' is a file of your own, or of another program, and only what llamaserve downloaded can "
                f"be deleted here. To stop serving it, edit {catalog.path}.",
                "model",
            )
        entries = catalog.models.values()
        dependents = await asyncio.to_thread(self._store.users, spec, entries)
        if dependents and not force:
            raise ModelInUse(spec.name, dependents)
        for each in (spec, *map(catalog.find, dependents)):
            await self._unload(each, "to delete it")
        if spec.hf not in self._store.pulled_list.read().models:
            raise UnknownModel(f"'{spec.name}' is not downloaded, so there is nothing to delete.", "model")
        await asyncio.to_thread(self._store.remove, spec, entries, force=force)

    async def _unload(self, spec: ModelSpec, reason: str) -> None:
        await self._downloads.stop(spec)
        await self.pool.unload(spec.name, reason)

    async def _find_even_if_unfinished(self, name: str | None) -> ModelSpec:
        """Returns a listed entry, or that of a pull that has begun. The catalog lists a repo only once it is whole."""

        def look(name: str | None) -> ModelSpec:
            spec = self._catalog.to_pull(name) if name else None
            has_begun = spec and spec.hf in self._store.pulled_list.read().models
            return spec if spec and has_begun else self._catalog.current().find(name)

        return await asyncio.to_thread(look, without_surrogates(name))

    async def _with_weights_on_disk(self, specs: Iterable[ModelSpec]) -> dict[str, Loadable]:
        """Returns, by name, the entries whose weights are on disk. Their other files may be missing."""

        def look() -> dict[str, Loadable]:
            return {
                spec.name: Loadable(spec, files)
                for spec in specs
                if (files := self._store.files_if_weights_exist(spec))
            }

        return await asyncio.to_thread(look)

    async def _make_cards(
        self, specs: Sequence[ModelSpec], downloaded: dict[str, Loadable], purpose: Purpose
    ) -> list[ModelCard]:
        """Returns a card for each entry. A dry load that takes too long goes on, and shows in a later answer."""
        dry_loads = {name: self._start_dry_load(loadable, purpose) for name, loadable in downloaded.items()}
        pooled_names = {name for pooled in self.pool.models for name in pooled.entries}
        pending = [task for name, task in dry_loads.items() if name not in pooled_names and not task.done()]
        if pending:
            await asyncio.wait(pending, timeout=_PATIENCE_SECONDS[purpose])
        results = {name: task.result() for name, task in dry_loads.items() if has_result(task)}

        def from_disk(spec: ModelSpec) -> ModelCard:
            result = results.get(spec.name, _DryLoadResult())
            files = downloaded[spec.name].files if spec.name in downloaded else None
            return ModelCard(
                spec=spec,
                state="on_disk" if files else "not_downloaded",
                context=result.auto_context if spec.context == "auto" else spec.context,
                info=result.info,
                expected_kind=None if result.info else expected_kind(spec, files),
                has_vision=bool(files and files.projector),
                is_default=spec.name == default,
                modified=files.modified if files else 0,
            )

        default = (await asyncio.to_thread(self._catalog.current)).default
        cards = await asyncio.to_thread(lambda: [from_disk(spec) for spec in specs])
        for card in cards:
            download = self._downloads.running_for(card.spec)
            if download and (download.stage or card.state == "not_downloaded"):
                card.state = download.stage or "downloading"
                card.progress = download.fraction
                card.requests = download.waiters
            in_pool = [pooled for pooled in self.pool.models if card.spec.name in pooled.entries]
            if in_pool:
                card.set_pool_state(in_pool, downloaded.get(card.spec.name))
        return cards

    def _start_dry_load(self, loadable: Loadable, purpose: Purpose) -> asyncio.Future[_DryLoadResult]:
        """Returns the shared task that reads a model's metadata and plans its context."""
        spec, files = loadable.spec, loadable.files

        def dry_load(loaded: Sequence[Plan]) -> _DryLoadResult:
            result = _DryLoadResult()
            try:
                result.info = self._planner.describe(files, spec)
                if spec.context == "auto":
                    result.auto_context = self._planner.plan(spec, files, unloading=loaded).options.context
            except LlamaserveError as error:  # one bad file must not fail the list. A request for it gets the error.
                child_crashed = isinstance(error.__cause__, WorkerDied)  # which may not happen again
                result.is_final = isinstance(error, BadModelFile) and not child_crashed
            return result

        async def run() -> _DryLoadResult:
            return await self.children.run(purpose, partial(dry_load, self.pool.plans))

        return self._dry_loads[purpose].get(spec.name, (loadable.settings, loadable.identity), run)

    async def _sweep_forever(self) -> None:
        """Unloads the models that are idle or were edited, and forgets those that have left the catalog."""

        async def look_up(names: Collection[str]) -> dict[str, Loadable]:
            specs = (await asyncio.to_thread(self._catalog.current)).models
            self._formats.keep_only(specs)
            for cache in self._dry_loads.values():
                cache.keep_only(specs)
            return await self._with_weights_on_disk([specs[name] for name in names if name in specs])

        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                await self.pool.sweep(look_up)
            except Exception as error:  # one failure must not end the sweeping
                if not (isinstance(error, TooManyFiles) or is_out_of_files(error)):  # the server logs that once
                    log.exception("The catalog could not be read")
