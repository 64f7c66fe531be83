"""Notices when much of a prompt that the model had seen is prefilled again, and finds what differed first.

Of each recent request it keeps an outline: a hash of each sentence of each tool and message, and no text.
"""

import json
import re
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from llamaserve.core.events import Notice, Usage
from llamaserve.core.requests import ChatRequest, Message

# These were chosen by hand.
MUCH = 1000  # tokens
_MOST_OUTLINES = 32
_SENTENCE = re.compile(r"[^\n.]{0,4000}[\n.]*")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool result"}


@dataclass(frozen=True)
class _Part:
    """A tool or a message, as its sentences' hashes, lengths and lines."""

    name: str
    hashes: "array[int]"
    lengths: "array[int]"
    lines: "array[int]"  # where each starts, counted from 1


@dataclass(frozen=True)
class Outline:
    model: str
    settings: int  # a hash of what else reaches the template
    tools: tuple[_Part, ...]
    messages: tuple[_Part, ...]

    @property
    def parts(self) -> tuple[_Part, ...]:
        return self.tools + self.messages


@dataclass(frozen=True)
class Comparison:
    """How a request relates to the recent one that is most like it."""

    seen_share: float  # of its text
    difference: str

    def notices(self, usage: Usage, seconds: float) -> tuple[Notice, ...]:
        """Returns a warning if many of the prefilled tokens had been prefilled before."""
        read = usage.prompt_tokens - usage.cached_tokens
        again = min(read, round(self.seen_share * usage.prompt_tokens) - usage.cached_tokens)
        if again < MUCH:
            return ()
        message = (
            f"{read} of the prompt's {usage.prompt_tokens} tokens were read, in {seconds:.1f} s, though an earlier "
            f"request had about {round(again, -2)} of them too. {self.difference}"
        )
        return (Notice("prompt_read_again", message),)


class Rereads:
    """The outlines of the latest long requests. `compare` may run on any thread."""

    def __init__(self) -> None:
        self._outlines: deque[Outline] = deque(maxlen=_MOST_OUTLINES)

    def remember(self, outline: Outline) -> None:
        self._outlines.append(outline)

    def compare(self, model: str, request: ChatRequest) -> tuple[Outline, Comparison | None]:
        """Returns the request's outline, and its comparison if the model has had another long request."""
        outline = _outline_of(model, request)
        lengths: dict[int, int] = {}
        for part in outline.parts:
            for sentence, length in zip(part.hashes, part.lengths, strict=True):
                lengths[sentence] = lengths.get(sentence, 0) + length

        def seen_characters(earlier: Outline) -> int:
            shared = lengths.keys() & {sentence for part in earlier.parts for sentence in part.hashes}
            return sum(map(lengths.__getitem__, shared))

        candidates = [earlier for earlier in reversed(self._outlines.copy()) if earlier.model == model]
        if not candidates or not lengths:
            return outline, None
        nearest = max(candidates, key=seen_characters)
        return outline, Comparison(seen_characters(nearest) / sum(lengths.values()), _difference(outline, nearest))


def _outline_of(model: str, request: ChatRequest) -> Outline:
    def as_json(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, default=dict)

    tools = (
        _part(f"tool {number}", f"{tool.name}.{tool.description}{as_json(tool.parameters)}")
        for number, tool in enumerate(request.tools, start=1)
    )
    messages = (
        _part(f"message {number} ({_ROLES[message.role]})", _text_of(message))
        for number, message in enumerate(request.messages, start=1)
    )
    settings = request.template_variables, request.reasoning_effort, request.tool_choice, request.documents
    return Outline(model, hash(as_json(settings)), tuple(tools), tuple(messages))


def _text_of(message: Message) -> str:
    """Returns what a message says. A picture's mark is new in each request, so it is left out."""
    text = message.content
    for picture in message.pictures:
        text = text.replace(picture.mark, "")
    return "\n".join([text, *(f"{call.name}.{call.arguments}" for call in message.calls)])


def _part(name: str, text: str) -> _Part:
    part, line = _Part(name, array("q"), array("I"), array("I")), 1
    for sentence in filter(None, _SENTENCE.findall(text)):
        part.hashes.append(hash(sentence))
        part.lengths.append(len(sentence))
        part.lines.append(line)
        line += sentence.count("\n")
    return part


def _difference(outline: Outline, earlier: Outline) -> str:
    """Returns a sentence that names the first tool and the first message that differ, and quotes neither."""
    found = [*_first_difference(outline.tools, earlier.tools), *_first_difference(outline.messages, earlier.messages)]
    if not found and len(outline.tools) != len(earlier.tools):
        found = [f"the number of tools, {len(outline.tools)} against {len(earlier.tools)}"]
    if not found and outline.settings != earlier.settings:
        found = ["the thinking settings, `tool_choice`, `documents` or the template's variables"]
    if found:
        return f"The first difference is in {' and in '.join(found)}."
    return (
        "No tool or message differs. Either the earlier prompt had left the cache, or the template writes it "
        "differently now, as when it drops old reasoning."
    )


def _first_difference(parts: tuple[_Part, ...], earlier: tuple[_Part, ...]) -> Iterator[str]:
    for part, old in zip(parts, earlier, strict=False):
        if (part.name, part.hashes) != (old.name, old.hashes):
            pairs = enumerate(zip_longest(part.hashes, old.hashes))
            index = next((index for index, (ours, theirs) in pairs if ours != theirs), 0)
            line = part.lines[min(index, len(part.lines) - 1)] if part.lines else 1
            yield f"{part.name}, at line {line}" if line > 1 else part.name
            return
