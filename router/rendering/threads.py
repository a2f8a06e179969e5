"""Rendering off the event loop, within a budget.

A job that overruns, counted from when it gets a thread, makes its lane slow. Nobody waits for a
slow lane: it takes one job at a time as a probe, until a job succeeds in time. So one bad request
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

THREADS = 2  # so that one stuck job leaves room for a probe
MAX_WAIT_S = 4.0  # for a thread; a burst of sound requests does not make a lane slow
REST_S = 10.0  # after a slow probe, since a busy template competes with the event loop for the GIL


@dataclass(slots=True)
class _Job:
    work: Callable[[], Any] | None  # None once nobody wants it
    waiter: asyncio.Future[None]
    is_probe: bool
    budget_s: float
    submitted: float
    started: float | None = None
    timer: asyncio.TimerHandle | None = None
    result: Any = None
    error: RenderError | None = None


class Lane:
    """Belongs to one event loop. Its threads are daemons: a stuck one cannot hold up the exit."""

    def __init__(self) -> None:
        self.is_slow = False
        self._next_probe = 0.0
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        for _ in range(THREADS):
            threading.Thread(None, _serve, "kvfold-render", [self._jobs], daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    async def run(self, work: Callable[[], T], budget_s: float) -> T:
        """`work` returns a true value or raises RenderError, and so does this."""
        if not self.is_slow:
            job = self._submit(work, budget_s)
            await job.waiter
            if job.error:
                raise job.error
            if result := job.result:  # even if late: it may be the event loop that was held up
                return result  # type: ignore[no-any-return]
        elif time.monotonic() >= self._next_probe:
            self._next_probe = float("inf")
            self._submit(work, budget_s)
        raise RenderError("slow", "the tokenizer or chat template is too slow, or too busy")

    def _submit(self, work: Callable[[], Any], budget_s: float) -> _Job:
        loop = asyncio.get_running_loop()
        job = _Job(work, loop.create_future(), self.is_slow, budget_s, time.monotonic())
        job.timer = loop.call_later(budget_s, self._check, job)

        def perform() -> None:
            job.started = time.monotonic()
            try:
                job.result = work() if (work := job.work) else None
            except RenderError as error:
                job.error = error
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._finish, job)

        self._jobs.put(perform)
        return job

    def _check(self, job: _Job) -> None:
        if job.result or job.error:
            return
        now, started = time.monotonic(), job.started
        if started is not None:
            left = started + job.budget_s - now
            self.is_slow |= left <= 0
        else:
            left = 0 if self.is_slow else min(job.submitted + MAX_WAIT_S - now, job.budget_s)
        if left > 0:
            job.timer = asyncio.get_running_loop().call_later(left, self._check, job)
        else:
            job.work = None
            _wake(job)

    def _finish(self, job: _Job) -> None:
        if job.timer:
            job.timer.cancel()
        if job.work and job.result:
            self.is_slow = False
        if job.is_probe:
            self._next_probe = 0.0 if job.work else time.monotonic() + REST_S
        _wake(job)


def _wake(job: _Job) -> None:
    if not job.waiter.done():
        job.waiter.set_result(None)


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while perform := jobs.get():
        perform()
        del perform  # it holds a request, and the lane
