"""Sends one request in any dialect, and judges how it ended."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass

import httpx

# The words of each error that a disturbance may cause.
TOLD = {
    "made no progress": "told of a frozen worker",
    "was overwritten": "told of an overwritten file",
    "still being written": "told of a file being written",
    "died": "told of a killed worker",
}


class Fault(Exception):
    """The server broke its promise."""


@dataclass(frozen=True)
class Ask:
    kind: str
    path: str
    body: dict
    # Takes the reply's JSON objects, and whether they are all of it.
    is_right: Callable[[list[dict], bool], bool] | None = None
    refusal: str | None = None  # the code of the error that it must get
    pause: float = 0  # after each line that is read
    leaves_after: int | None = None  # lines


async def frames_of(client: httpx.AsyncClient, ask: Ask) -> list[dict] | None:
    """The JSON objects of a reply, or None when the client left first."""
    frames = []
    async with client.stream("POST", ask.path, json=ask.body) as response:
        async for line in response.aiter_lines():
            if len(frames) == ask.leaves_after:
                return None
            if (line := line.removeprefix("data: ")).startswith("{"):
                frames.append(json.loads(line))
                await asyncio.sleep(ask.pause)
    return frames


def judge(ask: Ask, frames: list[dict] | None) -> str:
    if frames is None:
        return "client left"
    error = json.dumps(frames[-1]["error"]) if frames and "error" in frames[-1] else ""
    if ask.refusal and ask.refusal in error:
        return "refused, rightly"
    told = next((outcome for words, outcome in TOLD.items() if words in error), None)
    if told and (len(frames) == 1 or (ask.is_right and ask.is_right(frames[:-1], False))):
        return told
    if not error and ask.is_right and ask.is_right(frames, True):
        return "whole"
    raise Fault(f"{ask.kind} {ask.path} {ask.body!s:.500} got {texts_of(frames)!s:.500} and {frames[-1:]!s:.800}")


def texts_of(frames: list[dict]) -> list[str]:
    texts: dict[int, str] = {}
    for frame in frames:
        for choice in frame.get("choices", [frame]):
            part = choice.get("delta") or choice.get("message") or choice
            content = part.get("content") or part.get("text") or ""
            text = content if isinstance(content, str) else "".join(block["text"] for block in content)
            texts[choice.get("index", 0)] = texts.get(choice.get("index", 0), "") + text
    return [" ".join(text.split()) for text in texts.values()]
