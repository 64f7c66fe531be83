"""Asks a model a few questions with short answers, and looks at how the replies end."""

import json
import re
from collections.abc import Iterator, Sequence

from llamaserve.chat.markers.search import SHAPE
from llamaserve.cli.checks import Finding
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.core.sampling import Sampling
from llamaserve.service.reply import Choice

QUESTIONS = (
    "What is the capital of France? Answer in one sentence.",
    "Say hello in a few words.",
    "What is two plus three? Answer briefly.",
)
_MAX_TOKENS = 384
_THINKING_TOKENS = 128
_SPEAKER = re.compile(r"\n(?:#+ )?(?:User|USER|Human|Instruction|Question):")
_NEW_TURN = re.compile(f"{SHAPE}|{_SPEAKER.pattern}")


def build_requests(spec: ModelSpec) -> list[ChatRequest]:
    return [
        ChatRequest(
            model=spec.name,
            messages=(Message("user", question),),
            max_tokens=_MAX_TOKENS,
            reasoning_budget=_THINKING_TOKENS,
            sampling=Sampling(temperature=0),
            top_logprobs=0,  # they show the control tokens that the text leaves out
        )
        for question in QUESTIONS
    ]


def judge_replies(replies: Sequence[Choice], spec: ModelSpec, info: ModelInfo) -> Iterator[Finding]:
    endless = [reply for reply in replies if reply.finished and reply.finished.reason == "length"]
    empty = [reply for reply in replies if reply not in endless and not (reply.text.strip() or reply.calls)]
    inventing = [reply for reply in replies if _SPEAKER.search(reply.text)]
    total = len(replies)
    if len(endless) > total / 2:
        evidence = f"{len(endless)} of {total} short questions got a reply that did not end."
        yield _diagnose_endless(evidence, endless, info)
    elif len(inventing) > total / 2:
        evidence = f"{len(inventing)} of {total} replies went on with turns of their own."
        yield _diagnose_endless(evidence, inventing, info)
    elif len(empty) > total / 2:
        yield _diagnose_empty(f"{len(empty)} of {total} questions got an empty reply.", spec, info)
    else:
        good = [reply for reply in replies if reply not in endless and reply not in empty] or replies
        message = f"{len(good)} of {total} ended by themselves, such as {good[0].text.strip()[:80]!r}"
        yield Finding("ok" if len(good) == total else "note", "replies", message)


def _diagnose_endless(evidence: str, replies: Sequence[Choice], info: ModelInfo) -> Finding:
    markers = [marker for reply in replies for marker in _missed_markers(reply, info)]
    if markers:
        marker = markers[0]
        message = f"{evidence} The model writes {marker!r} and goes on."
        return Finding("fault", "never stops", message, (f"stop: [{json.dumps(marker, ensure_ascii=False)}]",))
    message = (
        f"{evidence} It writes nothing like an end marker, so it is likely a base model, and an instruct model is "
        "the cure. These lines curb and bound its replies."
    )
    return Finding("fault", "never stops", message, ("max_tokens: 512", "sampling: {repeat_penalty: 1.1}"))


def _missed_markers(reply: Choice, info: ModelInfo) -> list[str]:
    """Returns the control tokens and the starts of new turns in a reply, at which it should have ended."""
    controls = {token.id: text for text, token in info.vocabulary.special.items() if token.type == "control"}
    markers = [controls[token.id] for token in reply.logprobs if token.id in controls]
    return markers + [found[0] for found in _NEW_TURN.finditer(reply.text)]


def _diagnose_empty(evidence: str, spec: ModelSpec, info: ModelInfo) -> Finding:
    if spec.stop:
        message = f"{evidence} If the model opens with one of the catalog's `stop` texts, that ends it."
        return Finding("fault", "stops at once", message, ("stop: []",))
    if spec.template == "plain" or not (spec.template or info.template):
        message = (
            f"{evidence} A plain transcript does not draw it out. Use an instruct model; if this is one, "
            "name the template that it was trained with, such as this."
        )
        return Finding("fault", "stops at once", message, ("template: chatml",))
    message = f"{evidence} A base model does this with a chat prompt. Use an instruct model, or a plain transcript."
    return Finding("fault", "stops at once", message, ("template: plain",))
