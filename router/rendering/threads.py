"""Runs rendering off the event loop, within a time budget.

Work that overruns, counted from when it gets a thread, marks its pool as slow. Nobody waits for a
slow pool: it takes one item at a time as a probe, until one succeeds in time. So one bad request
costs the others next to nothing.
"""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from .errors import RenderError

T = TypeVar("T")

THREADS = 2  # so that one stuck item leaves a thread for a probe
MAX_WAIT_S = 4.0  # for a thread; a burst of sound requests does not make a pool slow
REST_S = 10.0  # after a slow probe, since a busy template competes with the event loop for the GIL


@dataclass(slots=True)
class _WorkItem:
    work: Callable[[], Any] | None  # None once nobody wants it
    waiter: asyncio.Future[None]
    is_probe: bool
    budget_s: float
    submitted: float
    started: float | None = None
    timer: asyncio.TimerHandle | None = None
    result: Any = None
    error: RenderError | None = None


class ThreadPool:
    """The threads of one event loop. They are daemons, so a stuck one cannot hold up the exit."""

    def __init__(self) -> None:
        self.is_slow = False
        self._next_probe = 0.0
        self._items: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        for _ in range(THREADS):
            threading.Thread(None, _serve, "kvfold-render", [self._items], daemon=True).start()
            weakref.finalize(self, self._items.put, None)

    async def run(self, work: Callable[[], T], budget_s: float) -> T:
        """Return the result of `work`, which must be true. Raises RenderError, as `work` may."""
        if not self.is_slow:
            item = self._submit(work, budget_s)
            await item.waiter
            if item.error:
                raise item.error
            if result := item.result:  # even if late: it may be the event loop that was held up
                return result  # type: ignore[no-any-return]
        elif time.monotonic() >= self._next_probe:
            self._next_probe = float("inf")
            self._submit(work, budget_s)
        raise RenderError("slow", "the tokenizer or chat template is too slow, or too busy")

    def _submit(self, work: Callable[[], Any], budget_s: float) -> _WorkItem:
        loop = asyncio.get_running_loop()
        item = _WorkItem(work, loop.create_future(), self.is_slow, budget_s, time.monotonic())
        item.timer = loop.call_later(budget_s, self._check, item)

        def perform() -> None:
            item.started = time.monotonic()
            try:
                item.result = work() if (work := item.work) else None
            except RenderError as error:
                item.error = error
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._finish, item)

        self._items.put(perform)
        return item

    def _check(self, item: _WorkItem) -> None:
        if item.result or item.error:
            return
        now, started = time.monotonic(), item.started
        if started is not None:
            left = started + item.budget_s - now
            self.is_slow |= left <= 0
        else:
            left = 0 if self.is_slow else min(item.submitted + MAX_WAIT_S - now, item.budget_s)
        if left > 0:
            item.timer = asyncio.get_running_loop().call_later(left, self._check, item)
        else:
            item.work = None
            _wake(item)

    def _finish(self, item: _WorkItem) -> None:
        if item.timer:
            item.timer.cancel()
        if item.work and item.result:
            self.is_slow = False
        if item.is_probe:
            self._next_probe = 0.0 if item.work else time.monotonic() + REST_S
        _wake(item)


def _wake(item: _WorkItem) -> None:
    if not item.waiter.done():
        item.waiter.set_result(None)


def _serve(items: SimpleQueue[Callable[[], None] | None]) -> None:
    while perform := items.get():
        perform()
        del perform  # it holds a request, and the pool
