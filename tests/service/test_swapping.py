"""Real workers on a machine with room for one model."""

import asyncio
from contextlib import aclosing

import pytest

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.requests import CompletionRequest
from llamaserve.registry.planning.planner import Planner
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings
from tests.support.scripts import chatml
from tests.support.server import write_catalog

pytestmark = pytest.mark.slow

SCRIPTS = {name: [f" {name}{i}" for i in range(50)] for name in ("left", "right")}


@pytest.mark.anyio
async def test_two_models_swap_under_concurrent_requests(tmp_path, monkeypatch):
    plan, alone = Planner.plan, set()

    def plan_for_one(self, spec, path, vram=None, *, loaded=(), unloading=(), starting=()):
        if loaded or starting:
            raise DoesNotFit("another model has the memory")
        return plan(self, spec, path)

    async def client(service, names):
        for name in names:
            reply = await fold(service.generate(CompletionRequest(model=name, prompts=(("Go:",),))))
            assert reply.choices[0].text == "".join(SCRIPTS[name])
            alone.add(sum(card.state == "loaded" for card in await service.models.describe_all()) <= 1)

    monkeypatch.setattr(Planner, "plan", plan_for_one)
    catalog = write_catalog(tmp_path, {name: chatml(*script) for name, script in SCRIPTS.items()})
    async with Service(Settings(catalog=catalog, threads=1)) as service:
        orders = [["left", "right", "left"], ["right", "left", "right"]] * 4
        await asyncio.gather(*(client(service, names) for names in orders))
    assert alone == {True}


@pytest.mark.anyio
async def test_a_load_that_waits_for_memory_holds_up_none_that_fits(tmp_path, monkeypatch, caplog):
    plan = Planner.plan

    def plan_with_no_room_for_large(self, spec, path, vram=None, *, loaded=(), unloading=(), starting=()):
        if spec.name == "large" and (loaded or starting):
            raise DoesNotFit("another model has the memory")
        return plan(self, spec, path)

    def ask(name, **fields):
        return service.generate(CompletionRequest(model=name, prompts=(("Go:",),), **fields))

    monkeypatch.setattr(Planner, "plan", plan_with_no_room_for_large)
    caplog.set_level("INFO", "llamaserve")
    busy = {"path": chatml(" tick", " tock", loop_from=0, context=10**5), "context": 10**5}
    catalog = write_catalog(tmp_path, {"busy": busy, "large": chatml("Large."), "small": chatml("Small.")})
    async with Service(Settings(catalog=catalog, threads=1)) as service, asyncio.timeout(120):
        async with aclosing(ask("busy", loop_guard=False)) as endless:
            await anext(endless)
            large = asyncio.create_task(fold(ask("large")))
            while "large waits for busy" not in caplog.text:
                await asyncio.sleep(0.03)
            assert (await fold(ask("small"))).choices[0].text == "Small." and not large.done()
        assert (await large).choices[0].text == "Large."
