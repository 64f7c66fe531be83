"""Tells a worker how a conversation's next prompt will begin, so that it can read that while the user reads."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from llamaserve.core import wire
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.jobs import Prompt
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.service.jobs import Prompted
from llamaserve.service.reply import Choice

_QUIET_SECONDS = 0.1  # a client that asks again at once must not wait for any of this
_SHORT_REPLY = 32  # tokens, which are as soon read with the next prompt
_MOST_WAITING = 8
_NEXT_MESSAGE = f"Next{secrets.token_hex(8)}"


class NextTurns:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._waiting: deque[tuple[int, Prompted, Choice]] = deque(maxlen=_MOST_WAITING)
        self._task: asyncio.Task[None] | None = None

    def expect(self, job: int, prompted: Prompted, reply: Choice) -> None:
        """After a call comes its result, at once and with the reasoning kept, so there is nothing to read ahead."""
        request, tokens = prompted.request, reply.finished.usage.completion_tokens if reply.finished else 0
        if isinstance(request, ChatRequest) and request.choices == 1 and tokens >= _SHORT_REPLY and not reply.calls:
            self._waiting.append((job, prompted, reply))
            if not self._task or self._task.done():
                self._task = asyncio.create_task(self._tell_all())

    def close(self) -> None:
        self._waiting.clear()
        if self._task:
            self._task.cancel()

    async def _tell_all(self) -> None:
        while self._waiting:
            await asyncio.sleep(_QUIET_SECONDS)
            if not self._is_busy():
                with contextlib.suppress(LlamaserveError):  # the next request will meet it, if it lasts
                    await _tell(*self._waiting.pop())


async def _tell(job: int, prompted: Prompted, reply: Choice) -> None:
    request = prompted.request
    assert isinstance(request, ChatRequest)
    earlier = request.messages[: -1 if request.continue_last else None]
    said = request.messages[-1] if request.continue_last else Message("assistant")

    async def opening(reasoning: str) -> Prompt:
        answer = replace(said, content=said.content + reply.text, reasoning=reasoning)
        messages = (*earlier, answer, Message("user", _NEXT_MESSAGE))
        rendered = await prompted.format.render(replace(request, messages=messages, continue_last=False))
        return _before_next_message(rendered.prompts[0])

    # Most apps send back only the answer. One that has sent reasoning before will do so again.
    prompt = await opening("")
    as_written = await opening(said.reasoning + reply.reasoning) if reply.reasoning else prompt
    if any(message.reasoning for message in earlier):
        prompt = as_written
    if prompt.parts:
        await prompted.model.worker.ask(wire.Expect(job, prompt, keeps_reply=prompt != as_written))


def _before_next_message(prompt: Prompt) -> Prompt:
    for index, part in enumerate(prompt.parts):
        if isinstance(part, str) and _NEXT_MESSAGE in part:
            return replace(prompt, parts=(*prompt.parts[:index], part.partition(_NEXT_MESSAGE)[0]))
    return Prompt(())
