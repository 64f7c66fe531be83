"""Steps that reshape a conversation into one that a template accepts, without losing any of its text."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from llamaserve.chat.parsing.formats import GENERIC, CallFormat
from llamaserve.chat.rendering.tool_prompt import END_OF_RESULT, write_calls
from llamaserve.core.requests import Message

Step = Callable[[Sequence[Message]], Iterable[Message]]

SYSTEM_ROLES = ("system", "developer")
JOIN_MARK = f"Joint{secrets.token_hex(8)}"  # ends a text after which the renderer removes the end of the turn


def developer_as_system(messages: Sequence[Message]) -> Iterator[Message]:
    return (replace(m, role="system") if m.role == "developer" else m for m in messages)


def add_empty_system(messages: Sequence[Message]) -> list[Message]:
    return [*messages] if leading_system_messages(messages) else [Message("system"), *messages]


def merge_leading_system(messages: Sequence[Message]) -> list[Message]:
    leading = leading_system_messages(messages)
    return [_merge_messages(leading), *messages[len(leading) :]] if leading else [*messages]


def fold_late_system(messages: Sequence[Message]) -> list[Message]:
    """Turns a system message in mid-conversation into user text.

    Moving it to the top would change the cached prefix.
    """
    leading = leading_system_messages(messages)
    return [*leading, *system_as_user(messages[len(leading) :])]


def system_as_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Merges each system message with the user messages next to it, into one user message."""
    for is_input, group in groupby(messages, lambda m: m.role in ("user", *SYSTEM_ROLES)):
        run = list(group)
        if is_input and any(m.role != "user" for m in run):
            yield replace(_merge_messages(run), role="user")
        else:
            yield from run


def system_as_user_mid_turn(messages: Sequence[Message]) -> Iterable[Message]:
    """Applies `system_as_user` unless the user spoke last. Some templates show the system message only then."""
    return messages if messages and messages[-1].role == "user" else system_as_user(messages)


def merge_same_role(messages: Sequence[Message]) -> Iterator[Message]:
    """Merges neighbouring user messages, and neighbouring assistant messages, so that turns alternate."""
    for role, group in groupby(messages, lambda m: m.role):
        run = list(group)
        yield from [_merge_messages(run)] if role in ("user", "assistant") else run


def add_empty_first_user(messages: Sequence[Message]) -> list[Message]:
    start = len(leading_system_messages(messages))
    if start < len(messages) and messages[start].role == "user":
        return [*messages]
    return [*messages[:start], Message("user"), *messages[start:]]


def pair_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts tool results in the order of their calls, and gives each its call's id and name.

    Some dialects leave those out. Clients send results as they come in, but most templates show no ids, so the model
    pairs them by order.
    """
    for first, results in _group_calls_with_results(messages):
        waiting = dict(enumerate(first.calls))  # by their place in the turn
        places = {call.id: place for place, call in reversed(waiting.items())}
        paired: dict[int, Message] = {}
        others = []
        for m in results:
            if m.call_id:
                place = places.get(m.call_id, -1)
            else:  # the first unanswered call of that name, or else of any name
                by_name = (place for place, call in waiting.items() if m.name in (None, call.name))
                place = next(by_name, next(iter(waiting), -1))
            if place in waiting:
                call = waiting.pop(place)
                paired[place] = replace(m, call_id=call.id, name=m.name or call.name)
            else:
                others.append(m)
        yield from (first, *(paired[place] for place in sorted(paired)), *others)


def shorten_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Replaces call ids with nine letters and digits, numbered in order so that the cached prefix stays the same."""
    ids: dict[str | None, str] = {}

    def short(call_id: str | None) -> str:
        return ids.setdefault(call_id, f"call{len(ids):05}")

    for m in messages:
        calls = tuple(replace(call, id=short(call.id)) for call in m.calls)
        yield replace(m, calls=calls, call_id=short(m.call_id) if m.role == "tool" else None)


def split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a turn of its own, followed by its result."""
    for first, results in _group_calls_with_results(messages):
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
    """Moves the text of a turn with calls into a turn before it, for templates that show only one of the two."""
    for m in messages:
        if m.calls and m.content.strip():
            yield Message("assistant", m.content + end)
            m = replace(m, content="")
        yield m


def text_joined_to_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Applies `text_before_calls`, and has the renderer join the two turns again.

    This is for templates that would put a turn's text after its results.
    """
    return text_before_calls(messages, end=JOIN_MARK)


def add_answer_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts a blank assistant turn between a tool's result and a user message, as some templates demand."""
    for before, m in zip([None, *messages], messages, strict=False):
        if before and before.role == "tool" and m.role == "user":
            yield Message("assistant", " ")  # some refuse an empty answer
        yield m


def calls_as_text(messages: Sequence[Message], format: CallFormat = GENERIC) -> Iterator[Message]:
    """Writes each message's calls into its text, in the given format."""
    for m in messages:
        yield (
            replace(m, content=f"{m.content}\n{write_calls(format, m.calls)}".lstrip("\n"), calls=()) if m.calls else m
        )


def results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Turns each run of tool results into one user message."""
    for are_results, group in groupby(messages, lambda m: m.role == "tool"):
        if are_results:
            yield Message("user", "\n".join(f"<tool_response>\n{m.content}{END_OF_RESULT}" for m in group))
        else:
            yield from group


def stray_results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Turns results whose call is missing, as after an app has cut the conversation, into user messages."""
    for first, results in _group_calls_with_results(messages):
        called = {call.id for call in first.calls}
        yield from results_as_text([first])
        yield from (result for result in results if result.call_id in called)
        yield from results_as_text([result for result in results if result.call_id not in called])


def _group_calls_with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Returns each message with the tool results that follow it. Only a message with calls has any."""
    turns: list[tuple[Message, list[Message]]] = []
    for m in messages:
        if m.role == "tool" and turns and turns[-1][0].calls:
            turns[-1][1].append(m)
        else:
            turns.append((m, []))
    return turns


def leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda m: m.role in SYSTEM_ROLES, messages))


def _merge_messages(run: Sequence[Message]) -> Message:
    return replace(
        run[0],
        content=_join_paragraphs(m.content for m in run),
        reasoning=_join_paragraphs(m.reasoning for m in run),
        calls=tuple(call for m in run for call in m.calls),
    )


def _join_paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
