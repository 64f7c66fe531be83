"""`auto` gives at most 32,768 tokens at first. These models' tokens are single characters."""

import pytest

from llamaserve.core.errors import ContextOverflow
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.registry.planning import hardware
from llamaserve.service.reply import fold
from tests.support.scripts import chatml

pytestmark = pytest.mark.anyio

MODEL = chatml("Hi.", context=100_000)


async def context_after(service, tokens, **fields):
    request = ChatRequest(model="m", messages=(Message("user", "a" * tokens),), **fields)
    reply = await fold(service.generate(request))
    assert reply.choices[0].text == "Hi." and "ignored_field" not in [notice.code for notice in reply.notices]
    return (await service.models.describe("m")).context, reply.usage.cached_tokens


@pytest.mark.slow
async def test_the_context_grows_when_a_reply_would_have_no_room_and_the_cache_is_kept(service_of):
    async with service_of(m=MODEL) as service:
        assert await context_after(service, 32_000, max_tokens=10) == (32768, 0)
        context, cached = await context_after(service, 32_001)
        assert context == 65536 and cached > 32_000
        with pytest.raises(ContextOverflow, match="context length is 65536"):
            await context_after(service, 100_001)


async def test_a_written_context_stays(service_of):
    async with service_of(m={"path": MODEL, "context": 512}) as service:
        with pytest.raises(ContextOverflow, match="context length is 512"):
            await context_after(service, 600)


async def test_it_grows_only_as_far_as_fits_and_also_into_memory_that_has_become_free(service_of, monkeypatch):
    def free(mebibytes):
        monkeypatch.setattr(hardware, "ram_for_a_model", lambda *_: int(mebibytes * 2**20))

    async with service_of(m={"path": MODEL, "attention": "engine"}) as service:
        free(6)
        first, _ = await context_after(service, 10)
        with pytest.raises(ContextOverflow, match=f"context length is {first}"):
            await context_after(service, first + 600)
        free(9)
        second, _ = await context_after(service, first + 600)
        assert first + 600 < second < first + 8192
