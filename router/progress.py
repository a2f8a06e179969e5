"""Whether an engine gets on with its requests. No I/O and no clock.

Silence alone proves nothing: a long prefill is silent, and so is a reply that is not streamed. It
only says when to put the engine to a test.
"""

from typing import Literal, Protocol

from .failures import Failure

QUIET_S = 8.0  # with requests waiting and no sign of progress, before an engine is tested
DOUBT_S = 2.0  # the same, before its metrics and its requests are looked at more closely
SLOWEST_PREFILL = 500.0  # tokens a second, unless the engine has shown that it is slower
STEP_WORK = 8192  # during one step an engine answers nothing

# A request for one token would wait behind a long prefill, and /health_generate does not.
Test = Literal["one_token", "health_generate"]


class OpenRequest(Protocol):
    sent_at: float
    work: float  # of its prefill
    has_token: bool

    def prefill_has_advanced(self) -> bool:
        """Whether more of its prompt is cached than at the last call."""

    def move(self, failure: Failure) -> None:
        """Leave this engine, if another could take it."""


class Progress:
    def __init__(self) -> None:
        self.open: set[OpenRequest] = set()
        self.has_advanced = False  # since the last tick: a token came, or the engine counted one
        self.abandoned = 0  # requests that their clients left with no token, since it last advanced
        self.is_stalled = False
        self._quiet_since: float | None = None
        self._excused_until = 0.0
        self._generated: float | None = None

    def note_generated(self, tokens: float | None) -> None:
        """The engine's own count of the tokens that it has made."""
        self.has_advanced |= None not in (tokens, self._generated) and tokens != self._generated
        self._generated = tokens

    def is_in_doubt(self, now: float) -> bool:
        return self._quiet_since is not None and now >= self._quiet_since + DOUBT_S

    def tick(self, now: float, speed: float) -> Test | None:
        """The test that is due, if any. `speed` is that of the engine's prefills so far."""
        if self.has_advanced:
            self.reset()
        if not (self.open or self.abandoned or self.is_stalled):
            self._quiet_since = None
            return None
        if self._quiet_since is None:
            self._quiet_since = now
        if self.is_stalled:
            return "one_token"
        if not self.is_in_doubt(now):
            return None
        # Later requests excuse nothing, or steady traffic would hide a stall for ever.
        since = self._quiet_since
        first = [r for r in self.open if not r.has_token and r.sent_at < since + DOUBT_S]
        if sum(request.prefill_has_advanced() for request in first):
            self._excused_until = now + QUIET_S
        work = max((request.work for request in first), default=0.0)
        speed = min(SLOWEST_PREFILL, speed / 4)
        if now < max(since + QUIET_S, since + min(work, STEP_WORK) / speed, self._excused_until):
            return None
        return "health_generate" if now < since + work / speed else "one_token"

    def reset(self) -> None:
        self.has_advanced = self.is_stalled = False
        self.abandoned, self._quiet_since = 0, None

    def excuse(self, now: float) -> None:
        """It has passed a test that does not show progress."""
        self._excused_until = now + QUIET_S

    def move_requests(self, failure: Failure) -> None:
        for request in list(self.open):
            if not request.has_token:
                request.move(failure)
