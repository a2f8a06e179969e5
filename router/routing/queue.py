"""One model's `Scheduler` on the event loop: its timers, and the requests that wait for it."""

import asyncio
import math
from collections.abc import Callable

from ..net.errors import ApiError
from ..scheduling import constants
from ..scheduling.claim import Used
from ..scheduling.scheduler import QueuedRequest, QueueFull, Scheduler


class Queue:
    def __init__(self, scheduler: Scheduler, now: Callable[[], float]) -> None:
        self.scheduler, self._now = scheduler, now
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[QueuedRequest, asyncio.Event] = {}
        # When each is first rechecked, in order. Most end sooner, so they share one timer.
        self._unchecked: dict[QueuedRequest, float] = {}
        self._first_due_at = math.inf  # of that timer
        self._rechecks: dict[QueuedRequest, asyncio.TimerHandle] = {}
        self._tick: asyncio.TimerHandle | None = None
        self._gathering: asyncio.TimerHandle | None = None

    def submit(self, request: QueuedRequest) -> bool:
        """Return whether it must wait for its turn. However this ends, `finish` must follow."""
        if self.scheduler.admit(request, now := self._now()):
            if self._gathering:  # only then can the queue be without a tick
                self._wake([])
            return False
        try:
            self._wake(self.scheduler.enqueue(request, now))
        except QueueFull:
            message = "every pod is busy, and the queue is full; see `max_held_requests`"
            raise ApiError(429, message, "queue_full") from None
        if must_wait := request in self.scheduler.queue:
            self._waiting[request] = asyncio.Event()
        return must_wait

    async def wait_for_turn(self, request: QueuedRequest) -> None:
        """Return once it is assigned, or has no target."""
        since = self._now()
        await self._waiting[request].wait()
        request.queued_s = self._now() - since

    def watch_prefill(self, request: QueuedRequest) -> None:
        """Follow an assigned request's prefill in the index, as no stream will show its end."""
        due_at = self._unchecked[request] = self._loop.time() + constants.FIRST_RECHECK_S
        if self._first_due_at == math.inf:
            self._first_due_at = due_at
            self._loop.call_at(due_at, self._recheck_those_due)

    def first_token(self, request: QueuedRequest) -> None:
        self.scheduler.first_token(request, self._now())
        if self.scheduler.queue:
            self._dispatch()

    def settle(self, request: QueuedRequest, used: Used) -> None:
        self.scheduler.shares.settle(request.claim, used, self._now())

    def finish(self, request: QueuedRequest) -> None:
        if self._unchecked.pop(request, None) is None and request in self._rechecks:
            self._rechecks.pop(request).cancel()
        if self._waiting:
            self._waiting.pop(request, None)
        makes_way = (queue := self.scheduler.queue) and (request.assigned or request in queue)
        self.scheduler.finish(request, self._now())
        if makes_way:
            self._dispatch()

    def _recheck_those_due(self) -> None:
        now = max(self._loop.time(), self._first_due_at)  # the loop's clock is rounded
        due = [request for request, due_at in self._unchecked.items() if due_at <= now]
        for request in due:
            del self._unchecked[request]
        self._first_due_at = next(iter(self._unchecked.values()), math.inf)
        if self._unchecked:
            self._loop.call_at(self._first_due_at, self._recheck_those_due)
        for request in due:
            self._recheck(constants.FIRST_RECHECK_S, request)

    def _recheck_after(self, pause_s: float, request: QueuedRequest) -> None:
        self._rechecks[request] = self._loop.call_later(pause_s, self._recheck, pause_s, request)

    def _recheck(self, pause_s: float, request: QueuedRequest) -> None:
        if not request.is_prefilling:
            return
        self.scheduler.recheck(request, self._now())
        if request.is_prefilling:  # while others wait, a long pause would leave the pod idle
            longest = constants.TICK_S if self.scheduler.queue else constants.MAX_RECHECK_S
            self._recheck_after(min(pause_s * constants.RECHECK_BACKOFF, longest), request)
        else:
            self._dispatch()

    def _dispatch(self) -> None:
        if len(self.scheduler.queue) <= constants.LONG_QUEUE:
            self._dispatch_now()
        elif self._gathering is None:
            pause_s = constants.GATHER_S
            if self.scheduler.shares.has_waiting:  # each tenant may have a full queue
                pause_s *= max(1, len(self.scheduler.queue) / constants.GATHER_REQUESTS)
            self._gathering = self._loop.call_later(pause_s, self._on_gathered)

    def _on_gathered(self) -> None:
        self._gathering = None
        self._dispatch_now()

    def _dispatch_now(self) -> None:
        if self.scheduler.queue:
            self._wake(self.scheduler.dispatch(self._now()))

    def _wake(self, released: list[QueuedRequest]) -> None:
        for request in released:
            if turn := self._waiting.get(request):
                turn.set()
        if self.scheduler.queue and self._tick is None:
            self._tick = self._loop.call_later(constants.TICK_S, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self._dispatch()
