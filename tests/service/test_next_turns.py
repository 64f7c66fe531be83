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
        if isinstance(question, wire.Expect):
            told.set()
        return answer

    monkeypatch.setattr(WorkerProcess, "ask", watched)
    catalog = write_catalog(tmp_path, {"m": agent("<think>\n", "Hmm.", "\n</think>\n\n", *ANSWER)})
    async with Service(Settings(catalog=catalog, threads=1)) as service:
        question = Message("user", "Go on.")
        first = await fold(service.generate(ChatRequest(messages=(question,))))
        await asyncio.wait_for(told.wait(), 60)
        await asyncio.sleep(1)
        messages = question, Message("assistant", first.choices[0].text), Message("user", "More.")
        usage = (await fold(service.generate(ChatRequest(messages=messages)))).usage
    assert usage.prompt_tokens - usage.cached_tokens < 30 < len(first.choices[0].text)
