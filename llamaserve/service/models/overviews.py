"""What `show` knows of a model, in a server that may have models loaded."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.hardware import as_left_by, measure_ram, ram_for_a_model, room_on
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.probe import find_devices
from llamaserve.service.models.formats import Formats
from llamaserve.service.overview import Overview


class Overviews:
    """What the loaded models hold counts as free, since they give way to one that needs it."""

    def __init__(self, store: ModelStore, planner: Planner, pool: Pool, formats: Formats) -> None:
        self._store, self._planner, self._pool, self._formats = store, planner, pool, formats
        self._planning = ThreadPoolExecutor(2)  # each may run a child process

    async def of(self, spec: ModelSpec) -> Overview | None:
        """None until the model's files are on disk. A loaded model has the plan that it runs by."""
        if not (files := await asyncio.to_thread(self._store.local_files, spec)):
            return None
        running = [each.model for each in self._pool.models if spec.name in each.entries and not each.is_leaving]
        if running and (model := running[-1]):
            info, plan = model.info, model.plan
        else:
            planner, others = self._planner, self._pool.plans
            work = self._planning.submit(
                lambda: (planner.describe(files, spec), planner.plan(spec, files, unloading=others))
            )
            info, plan = await asyncio.wrap_future(work)
        format = (await self._formats.of(spec, files, info)).format if info.kind == "chat" else None
        return Overview(spec, info, plan, format)

    async def ram(self) -> int:
        """The bytes of RAM that one model may use."""
        return ram_for_a_model(await asyncio.to_thread(measure_ram), unloading=self._pool.plans)

    async def vram(self) -> int:
        """The bytes that one model may use on the GPUs that have memory of their own."""
        devices = await asyncio.wrap_future(self._planning.submit(find_devices))
        cards = [as_left_by(device, (), self._pool.plans) for device in devices if not device.shares_ram]
        return sum(room_on(cards, None, None).devices.values())
