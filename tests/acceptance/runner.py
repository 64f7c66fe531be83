"""Runs scripted-model cases against any OpenAI-compatible server. Needs `openai`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import openai

from tests.support.puppet import Puppet

HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Case:
    """`expect` maps a key of the reply (see `ask`) to its value, or to a test of its value."""

    group: str
    name: str
    model: Puppet
    expect: Mapping[str, Any]
    request: Mapping[str, Any] = field(default_factory=dict)


def ask(client: openai.OpenAI, case: Case, stream: bool) -> dict[str, Any]:
    body = dict(case.request)
    if "prompt" in body:
        create, first = client.completions.create, {"prompt": body.pop("prompt")}
    else:
        create, first = client.chat.completions.create, {"messages": body.pop("messages", HELLO)}
    if stream:
        body["stream_options"] = {"include_usage": True}
    reply: dict[str, Any] = {"status": 200, "content": "", "reasoning": "", "finish": None}
    calls: dict[int, list[str]] = {}
    try:
        response = create(model=case.name, stream=stream, temperature=0, extra_body=body, **first)
        for chunk in response if stream else [response]:
            data = chunk.model_dump(warnings=False)
            reply |= data.get("usage") or {}
            for choice in data["choices"] or []:
                part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                reply["content"] += part.get("content") or ""
                reply["reasoning"] += part.get("reasoning_content") or part.get("reasoning") or ""
                reply["finish"] = choice.get("finish_reason") or reply["finish"]
                for position, call in enumerate(part.get("tool_calls") or []):
                    slot = calls.setdefault(call["index"] if stream else position, ["", ""])
                    slot[0] += call["function"].get("name") or ""
                    slot[1] += call["function"].get("arguments") or ""
    except openai.APIStatusError as error:
        return {"status": error.status_code, "message": error.message}
    except openai.APIError as error:
        return {"status": "broken", "message": str(error)}
    reply["calls"] = [(name, as_json(arguments)) for name, arguments in calls.values()]
    return reply


def as_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def fault(client: openai.OpenAI, case: Case) -> str | None:
    for stream in (False, True):
        reply, mode = ask(client, case, stream), "streamed" if stream else "plain"
        for key, wanted in ({"status": 200} | dict(case.expect)).items():
            got = reply.get(key)
            if got is None or not (wanted(got) if callable(wanted) else got == wanted):
                return f"{mode}: {key} is {got!r:.90} {reply.get('message', '')[:110]}"
    return None
