"""The pool's policy, against a loader whose models are numbers. Nothing here waits for a clock."""

import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from llamaserve.core.errors import BadModelFile, DoesNotFit, ShuttingDown, WorkerDied
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import Footprint, LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import LoadHints
from llamaserve.core.sampling import Sampling
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import PoolState, RunningModel

pytestmark = pytest.mark.anyio

MEMORY = 10


def spec(name, size=4, **settings):
    """A model that needs `size` of the memory's 10. With "auto" it would like 8, and makes do with 2."""
    return ModelSpec(name=name, context=size, **{"path": Path(name)} | settings)


def loadable(spec):
    return Loadable(spec, ModelFiles.of(spec.path))


class FakeWorker:
    def __init__(self):
        self.gone = asyncio.Event()
        self.killed = False
        self.dying = False

    @property
    def alive(self):
        return not self.gone.is_set()

    async def responds(self):
        if self.dying:
            self.kill()
        return self.alive

    def kill(self):
        self.killed = True
        self.gone.set()

    def stop(self, carries_over):
        self.gone.set()

    async def wait(self):
        await self.gone.wait()
        if self.killed:
            raise WorkerDied("last lines")


@dataclass
class FakeLoader:
    starts: list = field(default_factory=list)
    may_start: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None

    async def check(self, loadable):
        pass

    async def lengthen_context(self, loadable, wanted, others):
        fits = loadable.spec.context == "auto" and 8 < wanted <= MEMORY
        return loadable.spec.model_copy(update={"context": wanted}) if fits else loadable.spec

    async def can_have_context(self, loadable, context, others):
        return loadable.spec.context == "auto" and context <= MEMORY

    async def plan(self, spec, files, loaded, unloading, starting=()):
        await asyncio.sleep(0)
        free = MEMORY - sum(plan.host_bytes for plan in (*loaded, *starting))
        size = max(2, min(8, free)) if spec.context == "auto" else spec.context
        if size > free:
            raise DoesNotFit("too big")
        return Plan(
            LoadOptions(files=files, context=size), Footprint(size), reduced=spec.context == "auto" and size < 8
        )

    async def start(self, spec, plan, report):
        self.starts.append(spec.name)
        await (asyncio.Event() if spec.name == "stuck" else self.may_start).wait()
        if self.error:
            raise self.error
        return RunningModel(FakeWorker(), plan, SimpleNamespace(trained_context=100))


class Rig:
    def __init__(self):
        self.now = 0
        self.loader = FakeLoader()
        self.loader.may_start.set()
        self.pool = Pool(self.loader, lambda: self.now)

    async def use(self, spec, *, replies=True, **hints):
        self.now += 1
        async with self.pool.lease(loadable(spec), LoadHints(**hints)) as model:
            if replies:
                self.pool.replied(loadable(spec))
            return model

    async def sweep(self, specs):
        async def look_up(names):
            return {name: loadable(specs[name]) for name in names if name in specs}

        await self.pool.sweep(look_up)

    async def hold(self, spec):
        self.now += 1
        lease = AsyncExitStack()
        return await lease.enter_async_context(self.pool.lease(loadable(spec))), lease

    async def begin(self, spec):
        task = asyncio.create_task(self.use(spec))
        await settle()
        return task

    async def loaded(self):
        await settle()
        return [pooled.name for pooled in self.pool.models if pooled.model]


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    await rig.pool.close()
    assert rig.pool.models == []


async def test_requests_share_one_load(rig):
    rig.loader.may_start.clear()
    requests = [await rig.begin(spec("a")) for _ in range(3)]
    requests.pop(0).cancel()  # the one that began the load may leave
    rig.loader.may_start.set()
    first, second = await asyncio.gather(*requests)
    assert first is second
    assert rig.loader.starts == ["a"]


async def test_a_failed_load_fails_all_who_wait_and_is_tried_again(rig):
    rig.loader.may_start.clear()
    rig.loader.error = BadModelFile("cut")
    requests = [await rig.begin(spec("a")) for _ in range(2)]
    rig.loader.may_start.set()
    assert await asyncio.gather(*requests, return_exceptions=True) == [rig.loader.error] * 2
    rig.loader.error = None
    await rig.use(spec("a"))
    assert await rig.loaded() == ["a"]


async def test_the_least_recently_used_makes_room(rig):
    for name in "abac":
        await rig.use(spec(name))
    assert await rig.loaded() == ["a", "c"]


async def test_only_as_many_go_as_must(rig):
    for name in "abcde":
        await rig.use(spec(name, 2))
    await rig.use(spec("big", 4))
    assert await rig.loaded() == ["c", "d", "e", "big"]


async def test_an_idle_model_goes_before_an_older_busy_one(rig):
    _, lease = await rig.hold(spec("a"))
    await rig.use(spec("b"))
    await rig.use(spec("c"))
    assert await rig.loaded() == ["a", "c"]
    await lease.aclose()


async def test_an_idle_model_goes_to_spare_the_newcomer_a_reduced_plan(rig):
    await rig.use(spec("a"))
    assert (await rig.use(spec("b", "auto"))).context == 8
    assert await rig.loaded() == ["b"]


async def test_a_model_that_can_never_fit_evicts_nobody(rig):
    await rig.use(spec("a"))
    with pytest.raises(DoesNotFit):
        await rig.use(spec("huge", 11))
    assert await rig.loaded() == ["a"]


async def test_a_busy_model_is_waited_for_and_steady_traffic_cannot_keep_it(rig):
    model, lease = await rig.hold(spec("a", 8))
    newcomer = await rig.begin(spec("b", 8))
    latecomer = await rig.begin(spec("a", 8))
    assert model.worker.alive
    assert not newcomer.done()
    await lease.aclose()
    await asyncio.gather(newcomer, latecomer)
    assert rig.loader.starts == ["a", "b", "a"]


async def test_whichever_busy_model_finishes_first_makes_room(rig):
    slow, slow_lease = await rig.hold(spec("slow"))
    _, quick_lease = await rig.hold(spec("quick"))
    newcomer = await rig.begin(spec("c"))
    await quick_lease.aclose()
    await newcomer
    await slow_lease.aclose()
    assert await rig.use(spec("slow")) is slow


async def test_a_load_that_nobody_waits_for_any_more_evicts_nobody(rig):
    model, lease = await rig.hold(spec("a", 8))
    (await rig.begin(spec("b", 8))).cancel()
    await settle()
    await lease.aclose()
    assert await rig.use(spec("a", 8)) is model


async def test_idle_unload_counts_from_the_last_reply(rig):
    specs = {"a": spec("a", idle_unload=60), "b": spec("b")}
    await rig.use(specs["b"])
    _, lease = await rig.hold(specs["a"])
    rig.now = 1000
    await rig.sweep(specs)
    await lease.aclose()
    rig.now = 1059
    await rig.sweep(specs)
    assert await rig.loaded() == ["b", "a"]
    rig.now = 1060
    await rig.sweep(specs)
    assert await rig.loaded() == ["b"]


async def test_unload_lets_a_reply_finish(rig):
    model, lease = await rig.hold(spec("a"))
    await rig.pool.unload("a")
    assert model.worker.alive
    await lease.aclose()
    assert await rig.loaded() == []


async def test_unload_ends_a_load_that_nobody_waits_for(rig):
    rig.loader.may_start.clear()
    (await rig.begin(spec("a"))).cancel()
    await settle()
    await rig.pool.unload("a")
    assert rig.pool.models == []


async def test_an_edit_loads_anew_while_the_old_reply_goes_on(rig):
    old, lease = await rig.hold(spec("a", 4))
    assert (await rig.use(spec("a", 5))).context == 5
    assert old.worker.alive
    await lease.aclose()
    assert await rig.loaded() == ["a"]


async def test_an_edited_model_waits_for_the_node_that_its_old_self_holds(rig):
    _, lease = await rig.hold(spec("a", 4, rpc=("node:1",)))
    request = await rig.begin(spec("a", 5, rpc=("node:1",)))
    assert not request.done()
    await lease.aclose()
    assert (await request).context == 5


async def test_an_edit_that_needs_no_reload_gets_none(rig):
    edited = spec("a", sampling=Sampling(temperature=0), max_tokens=5, origins={"path": "models.yaml:9"})
    assert await rig.use(spec("a")) is await rig.use(edited)


async def test_a_replaced_file_is_loaded_anew(rig, tmp_path):
    entry = spec("a", path=tmp_path / "a.gguf")
    entry.path.write_text("old")
    old = await rig.use(entry)
    entry.path.write_text("newer")
    assert await rig.use(entry) is not old


async def test_a_replaced_second_part_is_loaded_anew(rig, tmp_path):
    first, second = (tmp_path / f"a-0000{part}-of-00002.gguf" for part in (1, 2))
    first.write_text("one")
    second.write_text("old")
    old = await rig.use(spec("a", path=first))
    assert await rig.use(spec("a", path=first)) is old
    second.write_text("newer")
    assert await rig.use(spec("a", path=first)) is not old


async def test_a_model_goes_through_its_states(rig):
    rig.loader.may_start.clear()
    holding = asyncio.create_task(rig.hold(spec("a", 8)))
    await settle()
    (pooled,) = rig.pool.models
    states = [pooled.state]

    async def note(result=None):
        await settle()
        states.append(pooled.state)
        return result

    rig.loader.may_start.set()
    _, lease = await note(await holding)
    other = await note(await rig.begin(spec("b", 8)))
    other.cancel()
    await note()
    await note(await rig.pool.unload("a"))
    await note(await lease.aclose())
    assert [state.name for state in states] == ["LOADING", "READY", "PAUSED", "READY", "DRAINING", "STOPPING"]
    with pytest.raises(AssertionError):
        pooled.move(PoolState.READY)


async def test_an_edit_during_a_load_lets_those_who_wait_have_their_reply(rig):
    rig.loader.may_start.clear()
    old, new = await rig.begin(spec("a", 4)), await rig.begin(spec("a", 5))
    rig.loader.may_start.set()
    assert [model.context for model in await asyncio.gather(old, new)] == [4, 5]
    assert await rig.loaded() == ["a"]


async def test_a_model_that_leaves_the_catalog_is_unloaded(rig):
    await rig.use(spec("a"))
    await rig.sweep({})
    assert await rig.loaded() == []


async def test_a_death_while_idle_costs_no_request_even_before_it_is_noticed(rig):
    (await rig.use(spec("a"))).worker.dying = True
    assert (await rig.use(spec("a"))).worker.alive


async def test_a_model_that_keeps_dying_backs_off_for_longer_each_time(rig):
    rig.loader.error = WorkerDied("GGML_ASSERT failed")

    async def complaint(entry):
        with pytest.raises(WorkerDied, match="GGML_ASSERT") as error:
            async with rig.pool.lease(loadable(entry)):
                pass
        return error.value.message

    for _ in range(3):
        await complaint(spec("a"))
    assert "3 times in a row, so it is not loaded again for 5 s" in await complaint(spec("a"))
    assert len(rig.loader.starts) == 3
    rig.now += 5
    await complaint(spec("a"))
    assert "for 10 s" in await complaint(spec("a"))
    assert "in a row" not in await complaint(spec("a", 2))  # an edit may be the cure


async def test_deaths_with_good_replies_between_do_not_add_up(rig):
    for _ in range(5):
        (await rig.use(spec("a"))).worker.kill()
        await settle()
    assert len(rig.loader.starts) == 5


async def test_closing_tells_those_who_wait_and_those_who_come(rig):
    rig.loader.may_start.clear()
    waiting = await rig.begin(spec("a"))
    await rig.pool.close()
    for request in waiting, rig.use(spec("a")):
        with pytest.raises(ShuttingDown):
            await request


async def test_only_a_reply_ends_a_run_of_deaths(rig):
    for _ in range(3):
        (await rig.use(spec("a"), replies=False)).worker.kill()
        await settle()
    with pytest.raises(WorkerDied, match="3 times in a row"):
        await rig.use(spec("a"))


async def test_a_stuck_load_holds_up_none_that_fits_and_keeps_its_memory(rig):
    stuck = await rig.begin(spec("stuck", 6))
    assert (await rig.use(spec("a", 4))).worker.alive
    large = await rig.begin(spec("b", 5))
    assert not large.done()
    stuck.cancel()
    await settle()
    await rig.pool.unload("stuck")
    assert (await large).context == 5


async def test_a_load_that_waits_for_memory_holds_up_none_that_fits(rig):
    _, lease = await rig.hold(spec("a", 6))
    waiting = await rig.begin(spec("b", 6))
    await rig.use(spec("small", 2))
    assert not waiting.done()
    await lease.aclose()
    await waiting


async def test_loads_that_come_together_never_take_more_than_there_is(rig):
    async def use(name):
        async with rig.pool.lease(loadable(spec(name))):
            assert sum(pooled.plan.host_bytes for pooled in rig.pool.models if pooled.plan) <= MEMORY

    await asyncio.gather(*map(use, "abcdefabc"))
    assert set(rig.loader.starts) == set("abcdef")


async def test_entries_that_load_alike_share_a_worker_until_the_last_goes(rig):
    specs = {"a": spec("a", idle_unload=10), "b": spec("b", path=Path("a"), system="Be brief.", idle_unload=60)}
    assert await rig.use(specs["a"]) is await rig.use(specs["b"])
    for rig.now, left in (5, ["a, b"]), (20, ["b"]), (70, []):
        await rig.sweep(specs)
        assert await rig.loaded() == left


async def test_an_edit_to_one_entry_leaves_the_others_their_worker(rig):
    shared = await rig.use(spec("a"))
    await rig.use(spec("b", path=Path("a")))
    assert await rig.use(spec("b", 5, path=Path("a"))) is not shared
    assert await rig.use(spec("a")) is shared


@pytest.mark.parametrize(("keep_alive", "left"), [(5, []), (500, ["a"]), (math.inf, ["a"])])
async def test_keep_alive_overrides_the_catalog_until_the_model_goes(rig, keep_alive, left):
    entry = spec("a", idle_unload=60)
    await rig.use(entry, keep_alive=keep_alive)
    await rig.use(entry)
    rig.now += 30 if keep_alive < 60 else 100
    await rig.sweep({"a": entry})
    assert await rig.loaded() == left


async def test_keep_alive_0_unloads_after_the_reply(rig):
    await rig.use(spec("a"), keep_alive=0)
    assert await rig.loaded() == []


async def test_a_model_on_auto_is_loaded_again_only_for_a_longer_context_that_fits(rig):
    contexts = [(await rig.use(spec("a", "auto"), context=wanted)).context for wanted in (4, 11, 9, 8, 11)]
    assert (contexts, rig.loader.starts) == ([8, 8, 9, 9, 9], ["a", "a"])
    assert (await rig.use(spec("fixed", 1), context=9)).context == 1
