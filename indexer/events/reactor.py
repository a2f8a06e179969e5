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
    """`send`, `call` and `close` are for any thread, and the rest for its own."""

    def __init__(self, after_reads: Callable[[], float | None]) -> None:
        """`after_reads` says in how many seconds it must be called again, if ever."""
        self.ready: set[Socket] = set()
        self._after_reads = after_reads
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._selector = selectors.DefaultSelector()
        self._readers: dict[Socket, Callable[[], None]] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="kvfold-subscriber", daemon=True)
        self._thread.start()

    def send(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        with contextlib.suppress(BlockingIOError):  # it is ringing already
            self._bell_push.send(b"\0")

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
        self._bell.close()
        self._bell_push.close()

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
        self._selector.register(self._bell, selectors.EVENT_READ)
        patience_s = None
        try:
            while self._wait(0 if self.ready else patience_s):
                for ready in list(self.ready):
                    if reader := self._readers.get(ready):
                        survive(reader)
                    else:
                        self.ready.discard(ready)
                patience_s = self._after_reads()
        finally:
            self._selector.close()
            self._context.destroy(linger=0)

    def _wait(self, seconds: float | None) -> bool:
        for key, _ in self._selector.select(seconds):
            if key.data is not None:
                self.ready.add(key.data)
            elif not self._obey():
                return False
        return True

    def _obey(self) -> bool:
        self._bell.recv(4096)
        for _ in range(self._commands.qsize()):  # later ones ring again, after the sockets' turn
            command = self._commands.get()
            if command is None:
                return False
            survive(command)
        return True


def survive(work: Callable[[], None]) -> None:
    """One pod's trouble, such as running out of sockets, must not stop the others' events."""
    try:
        work()
    except Exception:
        log.exception("the subscriber hit an error and carries on")
