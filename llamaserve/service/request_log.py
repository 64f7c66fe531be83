"""Writes one line in the log for each request. It holds counts and causes, never a prompt or a reply."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from cachetools import LRUCache

from llamaserve.core.errors import ContextOverflow, InputTooLong, InvalidRequest, LimitExceeded, LlamaserveError
from llamaserve.core.events import Encoded, Notice
from llamaserve.core.requests import ChatRequest
from llamaserve.core.text import one_line
from llamaserve.service.progress import RequestProgress
from llamaserve.service.reply import Reply

log = logging.getLogger(__name__)

_FEW_TOKENS = 3  # the speed of a reply this short is mostly noise, so it is not logged
_ONLY_COUNTS = ContextOverflow, InputTooLong, LimitExceeded  # refusals whose messages quote nothing
# A message may quote the request: between quotes, or after a colon, where a template or a grammar has its say.
_QUOTED = re.compile(r"(?<!\w)(['\"]).*\1(?!\w)|(?<!\w)['\"].*")
_DETAILS = re.compile(r"(?<!`): |\. |\n| \(")


@dataclass(eq=False)
class RequestRecord:
    """What became of one request. The log and the metrics read it when the request is over."""

    runs_model: bool  # it generates or encodes, where others only load the model or use its vocabulary
    model: str = "request"  # until the name has been found in the catalog
    reply: Reply = field(default_factory=Reply)  # without its logprobs
    progress: RequestProgress | None = None  # of one that generates
    logged_before: frozenset[Notice] = frozenset()  # warnings that an earlier turn of its conversation had too
    encoded: Encoded | None = None
    encoding_seconds: float = 0
    load_notices: tuple[Notice, ...] = ()
    error: BaseException | None = None


class LoggedWarnings:
    """Remembers the warnings of recent conversations, so that the log need not repeat them at each turn."""

    def __init__(self) -> None:
        self._by_conversation: LRUCache[int, set[int]] = LRUCache(256)

    def repeated(self, model: str, request: ChatRequest, notices: tuple[Notice, ...]) -> frozenset[Notice]:
        """Adds a reply's warnings, and returns those that its conversation had before."""
        # A conversation is known by all that precedes its first reply.
        opening = [message.content for message in takewhile(lambda each: each.role != "assistant", request.messages)]
        key = hash((model, *opening))
        if len(opening) == len(request.messages) or key not in self._by_conversation:
            self._by_conversation[key] = set()
        logged = self._by_conversation[key]
        repeated = frozenset(notice for notice in notices if hash(notice) in logged)
        logged.update(map(hash, notices))
        return repeated


def log_request(record: RequestRecord) -> None:
    if record.error:
        _log_failure(record.model, record.error)
    elif record.reply.ends:
        _log_reply(record.model, record.reply, record.logged_before)
    elif record.encoded:
        size = f"a batch of {len(record.encoded.rows)}, {record.encoded.tokens} tokens"
        _log(record.model, f"{size} in {record.encoding_seconds:.2f} s", record.encoded.notices)
    elif record.load_notices:  # the load itself has a line already
        _log(record.model, "asked to load", record.load_notices)


def _log_reply(model: str, reply: Reply, logged_before: frozenset[Notice]) -> None:
    ends, usage = reply.ends, reply.usage
    prompt, cached, written = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    first = min(end.timings.prompt_seconds for end in ends)
    seconds = max(end.timings.prompt_seconds + end.timings.reply_seconds for end in ends) - first
    speed = ""
    if written > _FEW_TOKENS * len(ends) and seconds > 0:
        speed = f" at {(written - len(ends)) / seconds:.1f}/s"  # each choice's first token comes from the prefill
    causes = ", ".join(dict.fromkeys(end.cause for end in ends))
    summary = f"{prompt} prompt tokens ({cached} cached) in {first:.2f} s, {written} reply tokens{speed}, {causes}"
    _log(model, summary, (notice for notice in reply.notices if notice not in logged_before))


def _log_failure(model: str, error: BaseException) -> None:
    """Logs a request that failed. Of a refusal it logs only the first clause, without anything in quotes."""
    if not isinstance(error, Exception):
        _log(model, "cancelled")
    elif isinstance(error, InvalidRequest) and not isinstance(error, _ONLY_COUNTS):
        reason = _DETAILS.split(_QUOTED.sub("...", error.message[:1000]))[0].rstrip(". ")[:200]
        log.warning("%s", one_line(f"{model}: refused, {error.code} in {error.param or 'the request'}: {reason}"))
    elif isinstance(error, LlamaserveError):
        log.warning("%s: failed, %s: %s", one_line(model), error.code, one_line(error.message))
    else:
        log.error("%s: failed, %s", one_line(model), type(error).__name__)


def _log(model: str, summary: str, notices: Iterable[Notice] = ()) -> None:
    warnings = "".join(f" [{notice.code}] {notice.message}" for notice in dict.fromkeys(notices))
    log.log(logging.WARNING if warnings else logging.INFO, "%s", one_line(f"{model}: {summary}{warnings}"))
