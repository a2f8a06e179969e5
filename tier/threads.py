"""Runs blocking calls in threads, and hands their results to the server's loop.

`ThreadPoolExecutor` will not do: the interpreter joins its threads, so a hung read would keep the
server from stopping.
"""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

_T = TypeVar("_T")


class Results:
    """Callbacks for the loop. `descriptor` is readable while there are any."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._callbacks: deque[Callable[[float], None]] = deque()

    def put(self, callback: Callable[[float], None]) -> None:
        self._callbacks.append(callback)
        os.eventfd_write(self.descriptor, 1)

    def deliver(self, now: float) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()(now)


class Threads:
    """Threads that take work in order, for as long as the process lives."""

    def __init__(self, name: str, count: int, results: Results) -> None:
        self._results = results
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(
        self, work: Callable[[], _T], then: Callable[[Future[_T], float], None]
    ) -> Future[_T]:
        """Do `work`. Once it has ended or been cancelled, the loop calls `then(future, now)`."""
        future: Future[_T] = Future()
        future.add_done_callback(lambda done: self._results.put(partial(then, done)))
        self._queue.put((future, work))
        return future

    def _run(self) -> None:
        while True:
            _settle(*self._queue.get())


def _settle(future: Future[_T], work: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error.with_traceback(None))  # which would make a cycle
