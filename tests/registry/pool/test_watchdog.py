"""When a worker counts as stalled. No test waits for a clock."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from llamaserve.core import wire
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.registry.pool.watchdog import Watchdog
from llamaserve.registry.pool.worker_process import WorkerProcess
from tests.support.scripts import chatml


def load_message(path, **resources):
    return wire.Load(Plan(LoadOptions(files=ModelFiles.of(path), context=512)), "off", wire.Resources(**resources))


@pytest.mark.parametrize("uses_the_cpu", [True, False])
def test_a_slow_step_is_not_taken_for_a_frozen_one(uses_the_cpu):
    activity = SimpleNamespace(has_worked=lambda: uses_the_cpu)
    watchdog = Watchdog("m", load_message(Path("m.gguf"), stall_seconds=2), activity)
    errors = [watchdog.check(is_loaded=True) for _ in range(100)]
    assert any(errors) != uses_the_cpu


@pytest.mark.anyio
@pytest.mark.skipif(os.name == "nt", reason="Wine can't suspend a process")
async def test_a_machine_that_wakes_from_sleep_loses_no_answer(tmp_path, monkeypatch):
    chatml("Hi.").write(tmp_path / "m.gguf")
    before = set(psutil.Process().children())
    worker = await WorkerProcess.start("m", load_message(tmp_path / "m.gguf", threads=1), lambda _: None)
    (process,) = set(psutil.Process().children()) - before
    process.suspend()
    answer = asyncio.ensure_future(worker.responds())
    await asyncio.sleep(0)

    loop = asyncio.get_running_loop()
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + 3600)
    for _ in range(100):  # lets every timer that is now due run
        await asyncio.sleep(0)
    process.resume()

    assert await answer
    worker.stop()
    await worker.wait()
