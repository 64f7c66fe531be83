"""Loads on the real engine, with a planner that is wrong on purpose."""

import pytest

from llamaserve.core import wire
from llamaserve.core.errors import DoesNotFit
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.child import ChildLimiter
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.carry_over import CarryOvers
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.worker_process import WorkerProcess
from tests.support.scripts import chatml

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    chatml("Hi.", context=32768).write(folder / "m.gguf")

    async def load(**settings):
        loader = Loader(
            ModelStore(folder), Planner(folder), wire.Resources(threads=1), ChildLimiter(), CarryOvers(folder)
        )
        spec = ModelSpec(name="m", path=folder / "m.gguf", **settings)
        return await loader.start(spec, await loader.plan(spec, ModelFiles.of(spec.path), (), ()), lambda *_: None)

    return load


@pytest.fixture(autouse=True)
def less_memory_than_planned(monkeypatch):
    start = WorkerProcess.start

    async def start_small(name, load, on_progress):
        if load.plan.options.context == 32768:
            raise DoesNotFit("failed to allocate the KV cache")
        return await start(name, load, on_progress)

    monkeypatch.setattr(WorkerProcess, "start", start_small)


async def test_an_auto_plan_that_fails_gives_way_to_a_smaller_one_and_says_so(load):
    model = await load()
    assert await model.worker.responds()
    model.worker.stop()
    await model.worker.wait()
    (message,) = [notice.message for notice in model.notices if notice.code == "smaller_plan"]
    assert "did not load with context 32768" in message
    assert f"runs with context {model.context}" in message


async def test_at_the_debug_level_the_engines_info_lines_reach_the_log(load, caplog):
    with caplog.at_level("DEBUG", "llamaserve"):
        model = await load(context=512)
        model.worker.stop()
        await model.worker.wait()
    assert any(line.startswith("m: ") and "compute buffer size" in line for line in caplog.messages)


async def test_what_the_user_wrote_is_not_made_smaller(load):
    with pytest.raises(DoesNotFit, match="KV cache"):
        await load(context=32768)
