"""Reshapes a conversation into one that a template takes, without losing any of its text."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from llamaserve.chat.parsing.formats import GENERIC, CallFormat
from llamaserve.chat.rendering.tool_prompt import END_OF_RESULT, write_calls
from llamaserve.core.requests import Message

Step = Callable[[Sequence[Message]], Iterable[Message]]

INSTRUCTING = ("system", "developer")
JOINT = f"Joint{secrets.token_hex(8)}"


def developer_as_system(messages: Sequence[Message]) -> Iterator[Message]:
    return (replace(m, role="system") if m.role == "developer" else m for m in messages)


def system_first(messages: Sequence[Message]) -> list[Message]:
    return [*messages] if _leading_instructions(messages) else [Message("system"), *messages]


def one_system(messages: Sequence[Message]) -> list[Message]:
    leading = _leading_instructions(messages)
    return [_merged(leading), *messages[len(leading) :]] if leading else [*messages]


def fold_late_system(messages: Sequence[Message]) -> list[Message]:
    """Moving a late system message to the top would change the cached prefix, so it stays where it is."""
    leading = _leading_instructions(messages)
    return [*leading, *system_as_user(messages[len(leading) :])]


def system_as_user(messages: Sequence[Message]) -> Iterator[Message]:
    for spoken_to_model, group in groupby(messages, lambda m: m.role in ("user", *INSTRUCTING)):
        run = list(group)
        if spoken_to_model and any(m.role != "user" for m in run):
            yield replace(_merged(run), role="user")
        else:
            yield from run


def system_as_user_mid_turn(messages: Sequence[Message]) -> Iterable[Message]:
    """For templates that put the system message in the last turn, and only if that is the user's."""
    return messages if messages and messages[-1].role == "user" else system_as_user(messages)


def merge_repeats(messages: Sequence[Message]) -> Iterator[Message]:
    for role, group in groupby(messages, lambda m: m.role):
        run = list(group)
        yield from [_merged(run)] if role in ("user", "assistant") else run


def user_first(messages: Sequence[Message]) -> list[Message]:
    start = len(_leading_instructions(messages))
    if start < len(messages) and messages[start].role == "user":
        return [*messages]
    return [*messages[:start], Message("user"), *messages[start:]]


def pair_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each result the id and the name of its call, which some dialects leave out, and its call's place.

    Clients send results as they come in, but most templates show no ids, and the model pairs them by order.
    """
    for first, results in _with_results(messages):
        waiting, paired, others = dict(enumerate(first.calls)), {}, []
        places = {call.id: place for place, call in reversed(waiting.items())}
        for m in results:
            by_name = (place for place, call in waiting.items() if m.name in (None, call.name))
            place = places.get(m.call_id, -1) if m.call_id else next(by_name, next(iter(waiting), -1))
            if call := waiting.pop(place, None):
                paired[place] = replace(m, call_id=call.id, name=m.name or call.name)
            else:
                others.append(m)
        yield from (first, *(paired[place] for place in sorted(paired)), *others)


def short_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Nine letters and digits, numbered in order so that a growing conversation keeps its prefix."""
    ids: dict[str | None, str] = {}

    def short(call_id: str | None) -> str:
        return ids.setdefault(call_id, f"call{len(ids):05}")

    for m in messages:
        calls = tuple(replace(call, id=short(call.id)) for call in m.calls)
        yield replace(m, calls=calls, call_id=short(m.call_id) if m.role == "tool" else None)


def one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call gets a turn of its own, followed by its result."""
    for first, results in _with_results(messages):
        answers: dict[str | None, list[Message]] = {}
        for result in results:
            answers.setdefault(result.call_id, []).append(result)
        yield replace(first, calls=first.calls[:1])
        for index, call in enumerate(first.calls):
            if index:
                yield Message("assistant", calls=(call,))
            yield from answers.pop(call.id, ())
        yield from (result for unasked in answers.values() for result in unasked)


def text_before_calls(messages: Sequence[Message], end: str = "") -> Iterator[Message]:
    """For templates that show a turn's calls or its text, but not both."""
    for m in messages:
        if m.calls and m.content.strip():
            yield Message("assistant", m.content + end)
            m = replace(m, content="")
        yield m


def text_joined_to_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """For templates that put a turn's text after its results. The renderer takes out the end of the turn between."""
    return text_before_calls(messages, end=JOINT)


def answer_results(messages: Sequence[Message]) -> Iterator[Message]:
    """For templates that let the user speak only after the assistant has answered a tool's result."""
    for before, m in zip([None, *messages], messages, strict=False):
        if before and before.role == "tool" and m.role == "user":
            yield Message("assistant", " ")  # some refuse an empty answer
        yield m


def calls_as_text(messages: Sequence[Message], format: CallFormat = GENERIC) -> Iterator[Message]:
    for m in messages:
        yield (
            replace(m, content=f"{m.content}\n{write_calls(format, m.calls)}".lstrip("\n"), calls=()) if m.calls else m
        )


def results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, group in groupby(messages, lambda m: m.role == "tool"):
        if are_results:
            yield Message("user", "\n".join(f"<tool_response>\n{m.content}{END_OF_RESULT}" for m in group))
        else:
            yield from group


def stray_results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """For templates that drop or refuse a result whose call is not in the conversation, as after an app has cut it."""
    for first, results in _with_results(messages):
        called = {call.id for call in first.calls}
        yield from results_as_text([first])
        yield from (result for result in results if result.call_id in called)
        yield from results_as_text([result for result in results if result.call_id not in called])


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    turns: list[tuple[Message, list[Message]]] = []
    for m in messages:
        if m.role == "tool" and turns and turns[-1][0].calls:
            turns[-1][1].append(m)
        else:
            turns.append((m, []))
    return turns


def _leading_instructions(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda m: m.role in INSTRUCTING, messages))


def _merged(run: Sequence[Message]) -> Message:
    return replace(
        run[0],
        content=_joined(m.content for m in run),
        reasoning=_joined(m.reasoning for m in run),
        calls=tuple(call for m in run for call in m.calls),
    )


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
