"""The main process's side of `workers`: it starts them, serves them, and replaces any that ends."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import FastAPI

from ...config import ConfigError, Settings
from ..net.acceptor import ConnectionCounts
from ..net.uvicorn_adapter.server import AFTER_DRAIN_S
from ..rendering.renderer import RenderingStatus
from ..routing.messages import Abort
from ..workers.counts import count_batch, show_decisions
from ..workers.fleet import FleetService
from ..workers.link import Link, LinkError
from ..workers.quotas import QuotaService
from ..workers.reports import Report, WorkersStatus, counts_of, summed
from ..workers.router import RouterService
from ..workers.routes import serve_routes
from .worker import Start

log = logging.getLogger(__name__)

ANSWER_S = 1.0  # for which a worker's report is awaited
CHECK_S = 5.0
MAX_UNANSWERED = 6  # checks in a row, after which a worker is taken to hang
MAX_STARTING = 24  # checks, for its start
RETRY_S = 2.0  # after a worker that could not start
LAST_S = 5.0  # after its drain, for its last spans and its exit
# Each worker numbers its requests in a range of its own. JavaScript is exact up to 9e15.
NUMBERS, RANGES = 10**12, range(1, 9000)
_VERSION = version("kvfold")


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def kill(self) -> None: ...

    async def wait(self) -> int: ...


# Gets the worker's end of the link, the listener, and the file of `ConnectionCounts`. It must
# duplicate what it keeps of the two sockets.
StartWorker = Callable[[socket.socket, socket.socket, int], Awaitable[Process]]


class _Worker:
    def __init__(self, process: Process, link: Link, router: RouterService, serial: int) -> None:
        self.process, self.link, self.router, self.serial = process, link, router, serial
        self.has_joined = False  # it gets reloads, and takes connections
        self.report: Report | None = None
        self.reporting: asyncio.Task[None] | None = None  # until it has answered
        self.unanswered = 0

    async def ask_for_report(self) -> None:
        with contextlib.suppress(LinkError):
            self.report = await self.link.call("report")
        self.reporting, self.unanswered = None, 0

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class Supervisor:
    """Create it while the application's parts run. It takes the renderer's place in the status."""

    def __init__(self, settings: Settings, app: FastAPI, count: int, start: StartWorker) -> None:
        self._settings, self._app, self._count, self._start = settings, app, count, start
        self._parts = parts = app.state
        self._workers: list[_Worker] = []
        self._serials = itertools.cycle(RANGES)
        self._fleet = FleetService(parts.fleet, parts.owners)
        self._started = asyncio.get_running_loop().create_future()
        self._may_accept = asyncio.Event()
        self._is_stopping, self._replaced = False, 0
        self._ended = counts_of(parts.renderer.status())
        self._ended_cpu_s = self._caught_up_at = 0.0
        self._catching_up = asyncio.Lock()
        self._abort_own, parts.router.on_abort = parts.router.on_abort, self._abort
        parts.reloader.follow_ups.insert(0, self._reload)
        parts.reporter.renderer = self
        parts.reporter.optional["workers"] = self._workers_status

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket) -> AsyncIterator[None]:
        """Have workers serve for the length of the block, and then drain. Closes `listener`."""
        self._counts_file = ConnectionCounts.create_file(self._count)
        keeping = [asyncio.create_task(self._keep_one(listener, n)) for n in range(self._count)]
        checking = asyncio.create_task(self._kill_those_that_hang())
        try:
            await self._started
            self._may_accept.set()
            yield
        finally:
            self._is_stopping = True
            self._may_accept.set()
            checking.cancel()
            listener.close()
            for worker in self._workers:
                worker.link.tell("drain") if worker.has_joined else worker.kill()
            await asyncio.wait(keeping, timeout=self._settings.drain_s + AFTER_DRAIN_S + LAST_S)
            for worker in self._workers:
                worker.kill()
            await asyncio.wait(keeping)
            self._counts_file.close()

    def status(self) -> RenderingStatus:
        own = self._parts.renderer.status()
        return summed([own, self._ended, *(report.rendering for report in self._reports())])

    def not_ready(self) -> str | None:
        reasons = (self._parts.renderer.not_ready(), *(each.not_ready for each in self._reports()))
        return next(filter(None, reasons), None)

    async def _keep_one(self, listener: socket.socket, place: int) -> None:
        while not self._is_stopping:
            try:
                problem = await self._run_one(listener, place)
            except OSError as error:
                problem = str(error)
            if problem and not self._started.done():
                self._started.set_exception(ConfigError(f"a worker cannot start: {problem}"))
                self._is_stopping = True
            if problem and not self._is_stopping:
                log.error("a worker cannot start: %s", problem)
                await asyncio.sleep(RETRY_S)

    async def _run_one(self, listener: socket.socket, place: int) -> str | None:
        """Return when it has ended: with the reason, if it has never served."""
        counts_file, parts = self._counts_file.fileno(), self._parts
        counts = ConnectionCounts(counts_file, place)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process, link = await self._start(theirs, listener, counts_file), Link()
            end = ours.dup()
        taken = {each.serial for each in self._workers}
        serial = next(each for each in self._serials if each not in taken)
        worker = _Worker(process, link, RouterService(link, parts.router), serial)
        quotas = QuotaService(link, parts.quotas, self._catch_up)
        self._fleet.serve(link)
        serve_routes(link, self._app, self._before_route)
        link.handlers["count"] = partial(count_batch, parts.counts)
        link.handlers["version"] = lambda: _VERSION
        link.handlers["start"] = lambda: self._start_of(worker, place)
        link.handlers["join"] = lambda: self._join(worker, counts)
        await link.open(end)
        self._workers.append(worker)
        if self._is_stopping:
            worker.kill()
        await link.closed.wait()
        self._workers.remove(worker)
        counts.withdraw()
        lost = worker.router.close()
        quotas.close()
        if worker.report:
            self._ended = summed([self._ended, counts_of(worker.report.rendering)])
            self._ended_cpu_s += worker.report.cpu_s
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), LAST_S)
        worker.kill()
        status = await process.wait()
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        if not worker.has_joined:
            return f"it ended with {how}; see the log"
        if not self._is_stopping:
            self._replaced += 1
            said = "worker %d ended with %s and %d requests open, and is replaced"
            log.log(logging.ERROR if status else logging.INFO, said, process.pid, how, lost)
        return None

    def _start_of(self, worker: _Worker, place: int) -> Start:
        numbers = self._count, worker.serial * NUMBERS + 1, place
        return Start(self._settings, self._parts.guard.admin_key, *numbers, self._started.done())

    async def _join(self, worker: _Worker, counts: ConnectionCounts) -> Settings:
        """All begin together, or the first would take every connection that a restart has held."""
        worker.has_joined, worker.unanswered = True, 0
        counts.show(0)
        if sum(each.has_joined for each in self._workers) == self._count:
            with contextlib.suppress(asyncio.InvalidStateError):
                self._started.set_result(None)
        await self._may_accept.wait()
        return self._settings

    def _abort(self, abort: Abort) -> None:
        self._abort_own(abort)  # the picker's requests are the main process's
        for worker in self._workers:
            worker.router.abort(abort)

    async def _reload(self, _: Settings, settings: Settings) -> None:
        self._settings = settings
        await self._call_all("reload", settings)

    async def _call_all(self, name: str, *arguments: object) -> list[Any]:
        """The answers that come in time. A worker that is late still gets the call."""

        async def call(link: Link) -> Any:
            with contextlib.suppress(LinkError):
                return await link.call(name, *arguments)

        calls = [asyncio.create_task(call(each.link)) for each in self._workers if each.has_joined]
        done, _ = await asyncio.wait(calls, timeout=ANSWER_S) if calls else ((), ())
        return [each.result() for each in done]

    async def _before_route(self, path: str) -> None:
        """Bring up to date what that route shows of the workers."""
        if path in ("/metrics", "/ready") or path.startswith("/kv/v1/"):
            await self._catch_up()
        if path.startswith("/kv/v1/decisions"):
            answers = await self._call_all("open_decisions")
            counts = self._parts.counts
            own = [each for each in counts.open.values() if each.number < NUMBERS]
            show_decisions(counts, own + [each for some in answers for each in some or ()])

    async def _catch_up(self) -> None:
        """Return once all that the workers had said has been heard, and their reports with it."""
        asked_at = time.monotonic()
        async with self._catching_up:
            if self._caught_up_at > asked_at:
                return
            began, asked = time.monotonic(), []
            for worker in self._workers:
                if worker.has_joined and not worker.reporting:  # else it has been late before
                    worker.reporting = asyncio.create_task(worker.ask_for_report())
                    asked.append(worker.reporting)
            if asked:
                await asyncio.wait(asked, timeout=ANSWER_S)
            self._caught_up_at = began

    async def _kill_those_that_hang(self) -> None:
        """It counts checks and not time, in case it is the main process that was held up."""
        while True:
            await asyncio.sleep(CHECK_S)
            await self._catch_up()
            for worker in self._workers:
                worker.unanswered += bool(worker.reporting) or not worker.has_joined
                if worker.unanswered >= (MAX_UNANSWERED if worker.has_joined else MAX_STARTING):
                    log.error("worker %d does not answer, and is killed", worker.process.pid)
                    worker.kill()

    def _reports(self) -> list[Report]:
        return [each.report for each in self._workers if each.report]

    def _workers_status(self) -> WorkersStatus:
        return WorkersStatus(
            self._count,
            [each.process.pid for each in self._workers if each.has_joined],
            self._replaced,
            sum(each.buffered_bytes for each in self._reports()),
            round(self._ended_cpu_s + sum(each.cpu_s for each in self._reports()), 3),
        )
