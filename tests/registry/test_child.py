import asyncio
import threading

import pytest

from llamaserve.core.errors import RanOutOfMemory, ShuttingDown
from llamaserve.registry.child import ChildLimiter, run_in_child

pytestmark = pytest.mark.anyio


async def start_stuck_child(children, purpose):
    """Returns the task that waits for a child which never answers, once that work has its slot."""
    started = threading.Event()

    def work():
        started.set()
        run_in_child("time:sleep", 3600)

    task = asyncio.create_task(children.run(purpose, work))
    assert await asyncio.to_thread(started.wait, 60)
    return task


async def test_a_stuck_child_holds_up_only_its_own_purpose_until_its_caller_leaves():
    children = ChildLimiter()
    stuck = await start_stuck_child(children, "document")
    waiting = asyncio.create_task(children.run("document", lambda: "read"))
    async with asyncio.timeout(60):
        assert await children.run("list", lambda: "listed") == "listed"
        assert not waiting.done()
        stuck.cancel()
        assert await waiting == "read"


def test_a_child_that_holds_too_much_memory_is_killed():
    with pytest.raises(RanOutOfMemory):
        run_in_child("time:sleep", 3600, most_memory=2**20)


async def test_closing_ends_the_work_that_runs_and_the_work_that_waits():
    children = ChildLimiter()
    stuck = await start_stuck_child(children, "document")
    waiting = asyncio.create_task(children.run("document", lambda: "read"))
    await children.close()
    async with asyncio.timeout(60):
        errors = await asyncio.gather(stuck, waiting, return_exceptions=True)
    assert [type(error) for error in errors] == [ShuttingDown, ShuttingDown]
