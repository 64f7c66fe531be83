"""Writes a reply as a series of blocks that each start, grow and end, which is how Responses and Messages send it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from llamaserve.api.replies.writer import Writer
from llamaserve.core.events import ArgumentsDelta, CallStarted, Event, Finished, ReasoningDelta, TextDelta
from llamaserve.service.reply import Choice

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    call_id: str = ""
    name: str = ""
    is_truncated: bool = False  # the reply reached a limit inside this block

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    def __init__(self) -> None:
        self.blocks: list[Block] = []

    @abstractmethod
    def block_started(self, block: Block) -> str: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def block_ended(self, block: Block) -> str: ...

    def block_frames(self, event: Event) -> str:
        """Adds an event to `blocks`, and returns the frames for the blocks that it ends, starts or grows."""
        match event:
            case TextDelta():
                return self._grow("text", event.text)
            case ReasoningDelta():
                return self._grow("reasoning", event.text)
            case CallStarted():
                return self._start(Block(len(self.blocks), "call", call_id=event.id, name=event.name))
            case ArgumentsDelta():
                return self._grow("call", event.text)
            case Finished() if self.blocks:
                self.blocks[-1].is_truncated = event.reason == "length"
                return self.block_ended(self.blocks[-1])
        return ""

    def fold(self, choice: Choice) -> Finished:
        """Fills `blocks` from a plain reply, as its stream would."""
        assert choice.finished
        for event in (*choice.deltas, choice.finished):
            self.block_frames(event)
        return choice.finished

    def _grow(self, kind: Kind, text: str) -> str:
        continues = self.blocks and self.blocks[-1].kind == kind
        start = "" if continues else self._start(Block(len(self.blocks), kind))
        self.blocks[-1].pieces.append(text)
        return start + self.block_grew(self.blocks[-1], text)

    def _start(self, block: Block) -> str:
        end = self.block_ended(self.blocks[-1]) if self.blocks else ""
        self.blocks.append(block)
        return end + self.block_started(block)
