"""Tells a worker how a conversation's next prompt will begin, so that it can prefill that while the user reads."""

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
from llamaserve.service.reply import Choice, Reply

_QUIET_SECONDS = 0.1  # a client that asks again at once must not wait for any of this
_SHORT_REPLY = 32  # tokens, which are as soon prefilled with the next prompt
_MOST_WAITING = 8
_NEXT_MESSAGE = f"Next{secrets.token_hex(8)}"  # stands for the message that the user has yet to write


class NextTurns:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._waiting: deque[tuple[int, Prompted, Choice]] = deque(maxlen=_MOST_WAITING)
        self._task: asyncio.Task[None] | None = None

    def expect(self, job: int, prompted: Prompted, reply: Reply) -> None:
        """Queues a finished chat reply, for its worker to read ahead once the server is quiet.

        A reply with calls is left out: their results come at once, and templates keep its reasoning.
        """
        request, choice = prompted.request, reply.choice(0)
        is_long = reply.usage.completion_tokens >= _SHORT_REPLY
        if isinstance(request, ChatRequest) and request.choices == 1 and is_long and not choice.calls:
            self._waiting.append((job, prompted, choice))
            if not self._task or self._task.done():
                self._task = asyncio.create_task(self._send_when_quiet())

    def close(self) -> None:
        self._waiting.clear()
        if self._task:
            self._task.cancel()

    async def _send_when_quiet(self) -> None:
        while self._waiting:
            await asyncio.sleep(_QUIET_SECONDS)
            if not self._is_busy():
                with contextlib.suppress(LlamaserveError):  # the next request will meet it, if it lasts
                    await _send_read_ahead(*self._waiting.pop())


async def _send_read_ahead(job: int, prompted: Prompted, reply: Choice) -> None:
    """Renders the conversation with this reply in it, and sends the worker all that precedes the next message."""
    request = prompted.request
    assert isinstance(request, ChatRequest)
    earlier, begun = request.messages, Message("assistant")
    if request.continue_last:
        earlier, begun = earlier[:-1], earlier[-1]

    async def render_start(reasoning: str) -> Prompt:
        answer = replace(begun, content=begun.content + reply.text, reasoning=reasoning)
        messages = (*earlier, answer, Message("user", _NEXT_MESSAGE))
        rendered = await prompted.format.render(replace(request, messages=messages, continue_last=False))
        return _before_next_message(rendered.prompts[0])

    # Most apps send back only the answer. One that has sent reasoning before will do so again.
    prompt = await render_start("")
    is_shown = reply.reasoning and request.shows_reasoning
    with_reasoning = await render_start(begun.reasoning + reply.reasoning) if is_shown else prompt
    if any(message.reasoning for message in earlier):
        prompt = with_reasoning
    if prompt.parts:
        await prompted.model.worker.ask(wire.ReadAhead(job, prompt, keeps_reply=prompt != with_reasoning))


def _before_next_message(prompt: Prompt) -> Prompt:
    """Returns the prompt up to the placeholder, or an empty one if the template has dropped or changed that."""
    for index, part in enumerate(prompt.parts):
        if isinstance(part, str) and _NEXT_MESSAGE in part:
            return replace(prompt, parts=(*prompt.parts[:index], part.partition(_NEXT_MESSAGE)[0]))
    return Prompt(())
