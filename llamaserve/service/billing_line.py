"""Removes the header for Anthropic's billing that Claude Code puts in its system prompt.

It changes from request to request, so it would defeat the prefix cache. Proxies carry it into every dialect.
"""

import re
from dataclasses import replace

from llamaserve.core.requests import Message

_NAME = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(
    rf"""
    (?: \A \s* {_NAME} | ^ {_NAME} (?= \ cc_version= ) )   # first, or below a proxy's own instructions
    (?: (?: \ * \w+ = [^;\s]* ;? )+ \ * | .* )             # only its fields, since a proxy may join blocks on one line
    [\r\n]*
    """,
    re.VERBOSE | re.MULTILINE,
)


def without_billing_line(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Returns the messages without that line, and without a system message that held nothing else."""
    kept = []
    for message in messages:
        if message.role not in ("system", "developer") or _NAME not in message.content:
            kept.append(message)
            continue
        content = _BILLING_LINE.sub("", message.content, count=1)
        if content or len(messages) == 1:
            kept.append(replace(message, content=content))
    return tuple(kept)
