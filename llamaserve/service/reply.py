"""A plain reply is the streamed one, folded."""

from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field

from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
    Event,
    Finished,
    Logprobs,
    Notice,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    Usage,
)
from llamaserve.core.requests import ToolCall


@dataclass
class Choice:
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finished: Finished | None = None
    _text: list[str] = field(default_factory=list)
    _reasoning: list[str] = field(default_factory=list)
    _calls: dict[int, tuple[CallStarted, list[str]]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, "".join(arguments)) for call, arguments in self._calls.values()]

    def add(self, event: Event) -> None:
        match event:
            case TextDelta():
                self._text.append(event.text)
            case ReasoningDelta():
                self._reasoning.append(event.text)
            case CallStarted():
                self._calls[event.index] = event, []
            case ArgumentsDelta():
                self._calls[event.index][1].append(event.text)
            case Logprobs():
                self.logprobs += event.tokens
            case Finished():
                self.finished = event


@dataclass
class Reply:
    model: str = ""
    choices: list[Choice] = field(default_factory=list)

    @property
    def usage(self) -> Usage:
        """The sum over the choices that have finished."""
        counts = [astuple(choice.finished.usage) for choice in self.choices if choice.finished]
        return Usage(*map(sum, zip(*counts, strict=True)))

    @property
    def notices(self) -> tuple[Notice, ...]:
        ends = [choice.finished for choice in self.choices if choice.finished]
        return tuple(dict.fromkeys(notice for end in ends for notice in end.notices))

    def add(self, event: Event) -> None:
        if isinstance(event, Accepted):
            self.model = event.model
            return
        while len(self.choices) <= event.choice:
            self.choices.append(Choice())
        self.choices[event.choice].add(event)


async def fold(events: AsyncIterator[Event]) -> Reply:
    reply = Reply()
    async for event in events:
        reply.add(event)
    return reply
