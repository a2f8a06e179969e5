"""The policy on the event loop: it gets the time, and held requests wait for its word."""

import asyncio
import time

from ..net.errors import ApiError
from ..scheduling.scheduler import (
    LONG_QUEUE,
    TICK_S,
    Candidate,
    QueuedRequest,
    QueueFull,
    Scheduler,
)

FIRST_RECHECK_S = 0.02
RECHECK_BACKOFF = 1.5  # so a long reply costs only a few lookups
MAX_RECHECK_S = 1.0
GATHER_S = 0.005  # with a long queue, all that happens in this time shares one dispatch


class Dispatcher:
    def __init__(self, policy: Scheduler) -> None:
        self._policy = policy
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[QueuedRequest, asyncio.Event] = {}
        self._rechecks: dict[QueuedRequest, asyncio.TimerHandle] = {}
        self._tick: asyncio.TimerHandle | None = None
        self._gathering: asyncio.TimerHandle | None = None

    async def book(self, ticket: QueuedRequest) -> Candidate | None:
        """With no target left, None. However this ends, `finish` must follow."""
        try:
            self._wake(self._policy.submit(ticket, time.monotonic()))
        except QueueFull:
            message = "every pod is busy, and the queue is full; see `max_held_requests`"
            raise ApiError(429, message, "queue_full") from None
        if ticket in self._policy.held:
            self._waiting[ticket] = turn = asyncio.Event()
            since = time.monotonic()
            try:
                await turn.wait()
            finally:
                ticket.held_s = time.monotonic() - since
        if ticket.offer and ticket.prompts and not ticket.streams:
            self._recheck_after(FIRST_RECHECK_S, ticket)
        return ticket.offer

    def finish(self, ticket: QueuedRequest) -> None:
        self._waiting.pop(ticket, None)
        if timer := self._rechecks.pop(ticket, None):
            timer.cancel()
        was_refused = ticket.offer is None and ticket not in self._policy.held
        self._policy.finish(ticket, time.monotonic())
        if not was_refused:
            self._dispatch()

    def first_token(self, ticket: QueuedRequest) -> None:
        self._policy.first_token(ticket, time.monotonic())
        self._dispatch()

    def _recheck_after(self, pause: float, ticket: QueuedRequest) -> None:
        self._rechecks[ticket] = self._loop.call_later(pause, self._recheck, pause, ticket)

    def _recheck(self, pause: float, ticket: QueuedRequest) -> None:
        if not ticket.is_prefilling:
            return
        self._policy.recheck(ticket, time.monotonic())
        if ticket.is_prefilling:
            longest = TICK_S if self._policy.held else MAX_RECHECK_S  # or the pod would idle
            self._recheck_after(min(pause * RECHECK_BACKOFF, longest), ticket)
        else:
            self._dispatch()

    def _dispatch(self) -> None:
        if len(self._policy.held) <= LONG_QUEUE:
            self._dispatch_now()
        elif self._gathering is None:
            self._gathering = self._loop.call_later(GATHER_S, self._on_gathered)

    def _on_gathered(self) -> None:
        self._gathering = None
        self._dispatch_now()

    def _dispatch_now(self) -> None:
        if self._policy.held:
            self._wake(self._policy.dispatch(time.monotonic()))

    def _wake(self, released: list[QueuedRequest]) -> None:
        for ticket in released:
            if turn := self._waiting.get(ticket):
                turn.set()
        if self._policy.held and self._tick is None:
            self._tick = self._loop.call_later(TICK_S, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self._dispatch()
