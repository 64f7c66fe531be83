"""Requests to scripted models. Each asks for its own length or its own secret, so that another's text would show."""

import json
import random
from functools import partial

from tests.soak.exchange import Ask, texts_of
from tests.soak.models import CALL, SCRIPTED, WORDS, Models, script

CHAT = "/v1/chat/completions"


def text_ask(chance: random.Random, models: Models) -> Ask:
    model, length = chance.choice(SCRIPTED), chance.randrange(1, WORDS - 1)
    text = chance.choice(["", "A shared beginning. " * 8]) + f"{chance.random()} " * chance.randrange(1, 8)
    messages = [{"role": "user", "content": text}]
    body = {"model": model, "messages": messages, "max_tokens": length, "stream": chance.random() < 0.6}
    secret, oldest = f"{chance.getrandbits(64):x}", models.editions[model]

    def words(frames: list[dict], is_whole: bool, choices: int = 1) -> bool:
        """A file that was replaced before the request was sent must not speak."""
        allowed = ("".join(script(model, each)[:length]).strip() for each in range(oldest, models.editions[model] + 1))
        return any(_says(expected, frames, is_whole, choices) for expected in allowed)

    ask = partial(Ask, "text")
    kinds = [
        (15, ask(CHAT, body | {"max_tokens": None, "grammar": f'root ::= "{secret}"'}, partial(_says, secret))),
        (30, ask(CHAT, body, words)),
        (10, ask(CHAT, body | {"max_tokens": None, "stop": f"{script(model, 0)[length]} "}, words)),
        (5, ask(CHAT, body | {"n": 3, "logprobs": True, "top_logprobs": 3}, partial(words, choices=3))),
        (10, ask("/v1/completions", body | {"prompt": text}, words)),
        (8, ask("/v1/messages", body, words)),
        (8, ask("/api/chat", body | {"options": {"num_predict": length}}, words)),
        (8, ask(CHAT, body | {"stream": True}, words, pause=0.02)),
        (12, ask(CHAT, body | {"stream": True}, words, leaves_after=chance.randrange(length))),
        (
            3,
            ask(
                CHAT, body | {"messages": [{"role": "user", "content": "x" * 9000}]}, refusal="context_length_exceeded"
            ),
        ),
        (3, ask(CHAT, body | {"model": "nobody"}, refusal="model_not_found")),
        (3, ask(CHAT, body | {"temperature": "hot"}, refusal="invalid_request")),
    ]
    return chance.choices([ask for _, ask in kinds], [weight for weight, _ in kinds])[0]


def tool_ask(chance: random.Random) -> Ask:
    """The model makes its scripted call, or one that the schema forces on it."""
    key = chance.choice([CALL[2], f"{chance.getrandbits(64):x}"])
    schema = {"type": "object", "properties": {"key": {"const": key}}, "required": ["key"]}
    function = {"name": "note", "parameters": schema | {"additionalProperties": False}, "strict": key != CALL[2]}
    body = {
        "model": "caller",
        "messages": [{"role": "user", "content": f"Note {chance.random()}"}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "auto" if key == CALL[2] else "required",
        "parallel_tool_calls": False,
        "stream": chance.random() < 0.6,
    }

    def is_right(frames: list[dict], is_whole: bool) -> bool:
        parts = [choice.get("delta") or choice.get("message", {}) for frame in frames for choice in frame["choices"]]
        calls = [call["function"] for part in parts for call in part.get("tool_calls") or ()]
        arguments = "".join("".join(call.get("arguments", "") for call in calls).split())
        expected = json.dumps({"key": key}, separators=(",", ":"))
        return arguments == expected and calls[0]["name"] == "note" if is_whole else expected.startswith(arguments)

    return Ask("tools", CHAT, body, is_right)


def _says(expected: str, frames: list[dict], is_whole: bool, choices: int = 1) -> bool:
    texts = texts_of(frames)
    return texts == [expected] * choices if is_whole else all(map(expected.startswith, texts))
