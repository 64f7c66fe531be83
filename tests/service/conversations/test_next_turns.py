"""Reading ahead, through the whole pipeline."""

import asyncio

import pytest

from llamaserve.core import wire
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.registry.pool.worker_process import WorkerProcess
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings
from tests.support.scripts import agent
from tests.support.server import write_catalog

ANSWER = [f" word{number}" for number in range(40)]


@pytest.mark.anyio
async def test_a_follow_up_after_a_pause_finds_the_last_reply_read_as_the_template_writes_it(tmp_path, monkeypatch):
    told, ask = asyncio.Event(), WorkerProcess.ask

    async def watched(self, question):
        answer = await ask(self, question)
        if isinstance(question, wire.ReadAhead):
            told.set()
        return answer

    monkeypatch.setattr(WorkerProcess, "ask", watched)
    catalog = write_catalog(tmp_path, {"m": agent("<think>\n", "Hmm.", "\n</think>\n\n", *ANSWER)})

    async def prefilled_after(pause):
        """The tokens that a new conversation's follow-up does not find cached."""
        told.clear()
        question = Message("user", f"{pause}: go on.")
        answer = (await fold(service.generate(ChatRequest(messages=(question,))))).choices[0].text
        assert len(answer) > 30
        await asyncio.wait_for(told.wait(), 60)
        await asyncio.sleep(pause)
        messages = question, Message("assistant", answer), Message("user", "More.")
        usage = (await fold(service.generate(ChatRequest(messages=messages)))).usage
        return usage.prompt_tokens - usage.cached_tokens

    # A worker does not say when it has finished reading ahead, so a slow machine gets longer pauses.
    async with Service(Settings(catalog=catalog, threads=1)) as service:
        for pause in (0.1, 0.5, 2, 10):
            if await prefilled_after(pause) < 30:
                return
    pytest.fail("The follow-up never found the last reply cached.")
