"""Notices a reply that has fallen into an exact cycle."""

MIN_TOKENS = 512
MIN_REPEATS = 4
_CHECK_EVERY = 8  # tokens


class LoopGuard:
    def __init__(self) -> None:
        self._reply = ""  # one character a token, so that str's fast search finds runs of tokens

    def completes_loop(self, token: int) -> bool:
        """Adds the token, and returns whether the reply is now seen to be in a loop."""
        self._reply += chr(token)
        return len(self._reply) % _CHECK_EVERY == 0 and ends_in_cycle(self._reply)


def ends_in_cycle(reply: str) -> bool:
    """Returns whether the reply ends in one run repeated at least `MIN_REPEATS` times, over at least `MIN_TOKENS`."""
    if len(reply) < MIN_TOKENS:
        return False
    # Any such cycle repeats this tail one period earlier, so its earlier copies are the only periods to try.
    tail = reply[-(MIN_TOKENS - MIN_TOKENS // MIN_REPEATS) :]
    tail_start = found = len(reply) - len(tail)
    earliest = max(0, tail_start - len(reply) // MIN_REPEATS)
    while (found := reply.rfind(tail, earliest, found + len(tail) - 1)) >= 0:
        period = tail_start - found
        span = max(MIN_TOKENS, MIN_REPEATS * period)
        if reply.endswith(reply[-span:-period]):
            return True
    return False
