"""Stall detection: whether an engine makes progress on its requests. No I/O and no clock.

Silence alone proves nothing: a long prefill is silent, and so is a reply that is not streamed. It
only says when to put the engine to a test. One that fails the test may still be in a long prefill,
so it has stalled only once that should have ended.
"""

from typing import Protocol

from ..engines.failures import Failure
from ..engines.load import Load

QUIET_S = 8.0  # with requests waiting and no sign of progress, before an engine is tested
SUSPECT_S = 2.0  # the same, before its metrics and its requests are looked at more closely
OVERDUE_S = 4.0  # a client that leaves sooner with no token was only impatient
STUCK_S = 16.0  # with no token, after which a stream leaves an engine that has no queue
SLOWEST_PREFILL = 500.0  # work a second, unless the engine has shown that it is slower
SLOWEST_DECODE = 10.0  # tokens a second
UNKNOWN_WORK = 60_000.0  # is allowed for a prompt whose body does not show its length
UNLIMITED_REPLY_TOKENS = 1200  # are allowed for where a request sets no limit
NO_PROGRESS = Failure("stalled", "a request made no progress")


class OpenRequest(Protocol):
    sent_at: float
    has_token: bool

    @property
    def work(self) -> float:
        """Of its prefill."""

    @property
    def unseen_tokens(self) -> int:
        """That the engine may make before it sends any."""

    def prefill_has_advanced(self) -> bool:
        """Whether more of its prompt is cached than at the last call."""

    def move(self, failure: Failure, *, may_fail: bool = True) -> None:
        """Move to another engine, if there is one. If it `may_fail`, even with no retry left."""


class Progress:
    """One engine's open requests, and how long it has shown no progress on them."""

    def __init__(self) -> None:
        self.open: set[OpenRequest] = set()
        self.has_advanced = False  # since the last tick: a token came, or the engine counted one
        self.was_abandoned = False  # by a request with no token, since it last advanced
        self.is_silent = False  # it has failed its test
        self.is_stalled = False  # and no prefill explains that
        self._quiet_since: float | None = None
        self._grace_until = 0.0
        self._generated: float | None = None
        self._has_queue = False
        self._speed = SLOWEST_PREFILL

    def note_load(self, load: Load) -> None:
        tokens, self._has_queue = load.generated_tokens, load.waiting > 0
        self.has_advanced |= None not in (tokens, self._generated) and tokens != self._generated
        self._generated = tokens

    def is_suspect(self, now: float) -> bool:
        return self._quiet_since is not None and now >= self._quiet_since + SUSPECT_S

    def tick(self, now: float, speed: float) -> bool:
        """Whether a test is due. `speed` is that of the engine's prefills so far."""
        self._speed = min(SLOWEST_PREFILL, speed / 4)
        if self.has_advanced:
            self.reset()
        if not (self.open or self.was_abandoned or self.is_silent):
            self._quiet_since = None
            return False
        if self._quiet_since is None:
            self._quiet_since = now
        if self.is_stalled or not self.is_suspect(now):
            return self.is_stalled
        # Later requests add no time, or steady traffic would hide a stall for ever.
        since = self._quiet_since
        first = [r for r in self.open if not r.has_token and r.sent_at < since + SUSPECT_S]
        if sum(request.prefill_has_advanced() for request in first):
            self._grace_until, self.is_silent = now + QUIET_S, False
        work = max((request.work for request in first), default=0.0)
        self.is_stalled = self.is_silent and now >= since + work / self._speed
        return now >= max(since + QUIET_S, self._grace_until)

    def fail_test(self, now: float) -> None:
        if self.is_suspect(now) and now >= self._grace_until and not self.has_advanced:
            self.is_silent = True

    def reset(self) -> None:
        self.has_advanced = self.was_abandoned = self.is_silent = self.is_stalled = False
        self._quiet_since = None

    def abandon(self, request: OpenRequest, now: float) -> bool:
        """Note a client that left with no token. Return whether that is the engine's fault."""
        self.was_abandoned = True
        is_queued = self._has_queue and not self.is_suspect(now)
        return not is_queued and self._is_overdue(request, now, OVERDUE_S)

    def move_requests(self, failure: Failure, now: float) -> None:
        """Move the requests with no token. Without a token counter, only those that are overdue."""
        is_sure = self._generated is not None or failure.kind != "stalled"
        for request in [each for each in self.open if not each.has_token]:
            if is_sure or now >= request.sent_at + request.unseen_tokens / SLOWEST_DECODE:
                request.move(failure)

    def move_stuck_streams(self, now: float) -> None:
        """Move streams that get no token, as when one rank hangs and the others pass the test."""
        waiting = (each for each in self.open if not (each.has_token or each.unseen_tokens))
        for request in [] if self._has_queue else list(waiting):
            if self._is_overdue(request, now, STUCK_S):
                self.was_abandoned = True
                request.move(NO_PROGRESS, may_fail=False)

    def _is_overdue(self, request: OpenRequest, now: float, least_s: float) -> bool:
        if now < max(request.sent_at + least_s, self._grace_until):
            return False
        ahead = (r.work for r in self.open if not r.has_token and r.sent_at < request.sent_at)
        prefill_s = (request.work + sum(ahead)) / self._speed
        return now >= request.sent_at + prefill_s + request.unseen_tokens / SLOWEST_DECODE
