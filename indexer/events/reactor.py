"""One thread that owns many ZMQ sockets, and carries out other threads' commands between reads.

It waits on the sockets' descriptors, since ZMQ's own poll visits every socket at each wake. A
descriptor signals only a change: a socket stays in `ready` until a read has found it empty.
"""

import contextlib
import logging
import queue
import selectors
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import zmq

from ...cext.wire.zmq_recv import receive
from .wire import options_for

log = logging.getLogger(__name__)

MAX_SOCKETS = 16384  # a publisher takes three, and a fourth during a replay

Socket = zmq.Socket[bytes]
_Result = TypeVar("_Result")


class Reactor:
    """Any thread may use `send`, `call` and `close`. Only the reactor's own may use the rest."""

    def __init__(self, after_reads: Callable[[], float | None]) -> None:
        """`after_reads` returns the seconds until it must be called again, or None."""
        self.ready: set[Socket] = set()
        self._after_reads = after_reads
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._selector = selectors.DefaultSelector()
        self._readers: dict[Socket, Callable[[], None]] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="kvfold-subscriber", daemon=True)
        self._thread.start()

    def send(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        with contextlib.suppress(BlockingIOError):  # a wake-up is pending already
            self._waker.send(b"\0")

    def call(self, work: Callable[[], _Result]) -> "Future[_Result]":
        future: Future[_Result] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self.send(run)
        return future

    def close(self) -> None:
        self.send(None)
        self._thread.join()
        self._wakeup.close()
        self._waker.close()

    def new_socket(self, kind: int, endpoint: str) -> Socket:
        made = self._context.socket(kind)
        for option, value in options_for(kind, endpoint).items():
            made.set(option, value)
        return made

    def watch(self, watched: Socket, reader: Callable[[], None]) -> None:
        self._readers[watched] = reader
        self._selector.register(watched.fileno(), selectors.EVENT_READ, watched)
        self.ready.add(watched)

    def discard(self, watched: Socket | None) -> None:
        if watched is not None:
            del self._readers[watched]
            self._selector.unregister(watched.fileno())
            watched.close()

    def receive(self, source: Socket) -> list[bytes] | None:
        if (frames := receive(source)) is None:
            self.ready.discard(source)
        return frames

    def _run(self) -> None:
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        timeout_s = None
        try:
            while self._wait(0 if self.ready else timeout_s):
                for ready in list(self.ready):
                    if reader := self._readers.get(ready):
                        run_guarded(reader)
                    else:
                        self.ready.discard(ready)
                timeout_s = self._after_reads()
        finally:
            self._selector.close()
            self._context.destroy(linger=0)

    def _wait(self, seconds: float | None) -> bool:
        for key, _ in self._selector.select(seconds):
            if key.data is not None:
                self.ready.add(key.data)
            elif not self._run_commands():
                return False
        return True

    def _run_commands(self) -> bool:
        self._wakeup.recv(4096)
        for _ in range(self._commands.qsize()):  # later ones wait until the sockets have been read
            command = self._commands.get()
            if command is None:
                return False
            run_guarded(command)
        return True


def run_guarded(work: Callable[[], None]) -> None:
    """Run `work` and log any error, so that one pod's trouble stops no other pod's events."""
    try:
        work()
    except Exception:
        log.exception("the subscriber hit an error and carries on")
