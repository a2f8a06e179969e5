"""Spreads one listener's connections evenly over the workers.

Left to the kernel, a burst of connections goes to whichever worker wakes first, and stays there.
So each worker shows the others how many it has, and one that is above the mean lets them go first.
"""

import asyncio
import contextlib
import mmap
import os
import select
import socket
import ssl
import time
from collections.abc import Callable, Collection
from tempfile import TemporaryFile
from typing import IO

BATCH = 256  # connections at a time, so that a flood of them stalls no stream
SLACK = 1.1  # times the mean, or the workers would take a large burst in lockstep
PAUSE_S = 0.001
PATIENCE_S = 0.05  # for the worker with the fewest to take one, after which the others go ahead
RETRY_S = 0.1  # after it has run out of files or memory


class ConnectionCounts:
    """One worker's place in a file that all of them map. Zero there means that it takes none."""

    def __init__(self, descriptor: int, place: int) -> None:
        self._counts, self._place = memoryview(mmap.mmap(descriptor, 0)).cast("q"), place

    @staticmethod
    def create_file(workers: int) -> IO[bytes]:
        has_memfd = hasattr(os, "memfd_create")  # which needs no writable folder
        file = os.fdopen(os.memfd_create("kvfold"), "r+b") if has_memfd else TemporaryFile()  # noqa: SIM115
        file.truncate(8 * workers)
        return file

    def show(self, connections: int) -> None:
        self._counts[self._place] = connections + 1

    def withdraw(self) -> None:
        self._counts[self._place] = 0

    def is_above_mean(self, connections: int) -> bool:
        counts = [each - 1 for each in self._counts if each]
        return connections * len(counts) > SLACK * sum(counts)

    def fewest(self) -> int:
        return min((each - 1 for each in self._counts if each), default=0)


class Acceptor:
    """Takes the place of an `asyncio.Server`. Call `show_count` often, as connections close."""

    def __init__(
        self,
        listener: socket.socket,
        counts: ConnectionCounts,
        connections: Collection[object],
        protocol: Callable[[], asyncio.Protocol],
        context: ssl.SSLContext | None,
    ) -> None:
        """`protocol` keeps its open instances in `connections`."""
        self._listener, self._counts, self._connections = listener, counts, connections
        self._protocol, self._context = protocol, context
        self._loop = asyncio.get_running_loop()
        self.opening: dict[asyncio.Protocol, asyncio.Task[None]] = {}  # as in a TLS handshake
        self._pause: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0  # since then, connections have waited and `_fewest` has not grown
        self._fewest = 0
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._on_readable)
        self.show_count()

    def show_count(self) -> int:
        # A connection is open a moment before its task ends.
        in_both = sum(map(self._connections.__contains__, self.opening))
        count = len(self._connections) + len(self.opening) - in_both
        if self._listener.fileno() >= 0:
            self._counts.show(count)
        return count

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._counts.withdraw()
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
        if self._pause:
            self._pause.cancel()

    async def wait_closed(self) -> None:
        for task in self.opening.values():
            task.cancel()

    def _on_readable(self) -> None:
        self._waiting_since = time.monotonic()
        if pause_s := self._accept_all():
            self._loop.remove_reader(self._listener.fileno())
            self._pause = self._loop.call_later(pause_s, self._after_pause)

    def _after_pause(self) -> None:
        if pause_s := self._accept_all():
            self._pause = self._loop.call_later(pause_s, self._after_pause)
        else:
            self._loop.add_reader(self._listener.fileno(), self._on_readable)

    def _accept_all(self) -> float | None:
        """Return the pause before the next try, if connections are left waiting."""
        count, now = self.show_count(), time.monotonic()
        before, self._fewest = self._fewest, self._counts.fewest()
        if self._fewest > before:
            self._waiting_since = now
        is_overdue = now > self._waiting_since + PATIENCE_S
        for _ in range(BATCH):
            if self._counts.is_above_mean(count) and not is_overdue:
                return PAUSE_S if self._poll.poll(0) else None
            try:
                client, _address = self._listener.accept()
            except BlockingIOError:
                return None
            except ConnectionError:
                continue
            except OSError:
                return RETRY_S
            connection = self._protocol()
            self.opening[connection] = self._loop.create_task(self._open(connection, client))
            self._counts.show(count := count + 1)
        return PAUSE_S

    async def _open(self, connection: asyncio.Protocol, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):  # a failed handshake
                await self._loop.connect_accepted_socket(
                    lambda: connection, client, ssl=self._context
                )
        finally:
            del self.opening[connection]
