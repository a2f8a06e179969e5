import asyncio
import contextlib
import errno
import socket
from types import SimpleNamespace

import pytest
import uvloop

from kvfold.router.net import acceptor
from kvfold.router.net.acceptor import Acceptor, ConnectionCounts


class Worker(set):
    """Its open connections."""

    def __init__(self, listener, counts):
        worker = self

        class Connection(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport = transport
                worker.add(self)

        self.acceptor = Acceptor(listener, counts, self, Connection, None)


class Port(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.file = self.enter_context(ConnectionCounts.create_file(4))
        self.workers = []

    def counts(self, place):
        return ConnectionCounts(self.file.fileno(), place)

    def add_worker(self, listener=None):
        worker = Worker(listener or self.listener.dup(), self.counts(len(self.workers)))
        self.workers.append(worker)
        self.callback(worker.acceptor.close)
        self.callback(lambda: [each.transport.abort() for each in worker])
        return worker

    async def connect(self, count):
        """Return each worker's number of connections, once these have been taken."""
        wanted = sum(map(len, self.workers)) + count
        for _ in range(count):
            self.enter_context(socket.create_connection(self.listener.getsockname()))
        async with asyncio.timeout(20):
            while sum(map(len, self.workers)) < wanted:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        return [len(each) for each in self.workers]


def run(scenario):
    async def main():
        with Port() as port:
            return await scenario(port)

    return uvloop.run(main())


@pytest.fixture
def endless_patience(monkeypatch):
    monkeypatch.setattr(acceptor, "PATIENCE_S", 3600)


@pytest.mark.usefixtures("endless_patience")
@pytest.mark.parametrize("at_once", [1, 200])
def test_no_worker_gets_much_more_than_its_share(at_once):
    async def scenario(port):
        for _ in range(4):
            port.add_worker()
        return [await port.connect(at_once) for _ in range(200 // at_once)][-1]

    assert max(run(scenario)) <= 55


def test_a_connection_counts_once_at_every_step_of_its_opening():
    async def scenario(port):
        worker, counts = port.add_worker(), set()
        connecting = asyncio.create_task(port.connect(1))
        while not connecting.done():
            await asyncio.sleep(0)
            counts.add(worker.acceptor.show_count())
        return max(counts)

    assert run(scenario) == 1


@pytest.mark.usefixtures("endless_patience")
def test_a_new_worker_catches_up_and_one_that_drains_is_not_waited_for():
    async def scenario(port):
        port.add_worker()
        assert await port.connect(40) == [40]
        new = port.add_worker()
        assert await port.connect(20) == [40, 20]
        new.acceptor.close()
        new.acceptor.show_count()
        assert await port.connect(20) == [60, 20]

    run(scenario)


def test_a_worker_that_hangs_keeps_no_connection_waiting():
    async def scenario(port):
        port.add_worker()
        port.counts(1).show(0)
        return await port.connect(300)

    assert run(scenario) == [300]


def test_a_slow_worker_is_waited_for_as_long_as_it_takes_connections(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(acceptor, "time", clock)

    async def scenario(port):
        quick, slow = port.add_worker(), port.counts(1)
        slow.show(0)
        for _ in range(100):
            port.enter_context(socket.create_connection(port.listener.getsockname()))
        for taken in range(1, 11):
            clock.now += 0.6 * acceptor.PATIENCE_S
            slow.show(taken)
            await asyncio.sleep(3 * acceptor.PAUSE_S)
        assert quick.acceptor.show_count() <= 13
        async with asyncio.timeout(20):  # now the slow one hangs
            while len(quick) < 100:
                clock.now += 0.6 * acceptor.PATIENCE_S
                await asyncio.sleep(acceptor.PAUSE_S)

    run(scenario)


def test_accepting_goes_on_once_there_are_files_again():
    errors = [OSError(errno.EMFILE, ""), ConnectionAbortedError()]

    class Listener(socket.socket):
        def accept(self):
            if errors:
                raise errors.pop()
            return super().accept()

    async def scenario(port):
        port.add_worker(Listener(fileno=port.listener.dup().detach()))
        return await port.connect(2)

    assert (run(scenario), errors) == ([2], [])
