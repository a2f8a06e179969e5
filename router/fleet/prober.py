"""Asking each pod, over and over, whether it is up, what it serves and how loaded it is."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from functools import partial

from ..engines.client import EngineClient, LocalError, NoAnswer, PodError
from ..engines.failures import Failure
from ..engines.load import Load, loads_by_rank, total_of
from ..net.upstream import ConnectionPool
from ..scheduling import constants
from .pod import Pod
from .stalls import Stalls

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
PODS_PER_INTERVAL = 50  # a larger fleet's pods are probed less often, to bound the cost
PODS_AT_ONCE = 20  # more probes together would stall requests
DESCRIBE_INTERVAL_S = 10.0  # adapters come and go while a pod runs
ADAPTER_WAIT_S = 1.0  # for pods to say whether they have just loaded an unknown `model`
ADAPTER_PAUSE_S = 0.05  # a pod, before they are asked again; so 20 such calls a second at most
ASLEEP = Failure("asleep", "its engine went to sleep")

OnModel = Callable[[str, str], None]  # is given a pod's base model, and its root


class Prober:
    """Probes all pods, on one timer."""

    def __init__(self, pool: ConnectionPool, on_model: OnModel = lambda *_: None) -> None:
        self._pool, self._on_model = pool, on_model
        self._probes: dict[Pod, _Probes] = {}  # a removed pod's too, while it has requests
        self._tasks = {asyncio.create_task(self._keep_ticking())}
        self._next_round: asyncio.Task[None] | None = None  # of asking for adapters
        self._ask_again_at = float("-inf")

    def start(self, pod: Pod) -> None:
        self._probes[pod] = _Probes(pod, partial(self._client, pod), self._on_model)

    def stop(self, pod: Pod) -> None:
        self._probes[pod].drain().add_done_callback(lambda _: self._probes.pop(pod))

    async def ask_for_adapters(self, pods: Callable[[], Iterable[Pod]]) -> None:
        """Ask pods for their adapters. Callers share a round of calls that is yet to begin."""
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._ask_in_turn(pods))
            self._tasks.add(self._next_round)
            self._next_round.add_done_callback(self._tasks.discard)
        await asyncio.wait([self._next_round], timeout=ADAPTER_WAIT_S)

    async def close(self) -> None:
        tasks = [*self._tasks, *(task for each in self._probes.values() for task in each.tasks)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _client(self, pod: Pod) -> EngineClient:
        return EngineClient(self._pool, pod.address.url, pod.address.authorization)

    async def _ask_in_turn(self, pods: Callable[[], Iterable[Pod]]) -> None:
        await asyncio.sleep(max(0, self._ask_again_at - time.monotonic()))
        asked, self._next_round = list(pods()), None
        self._ask_again_at = time.monotonic() + ADAPTER_PAUSE_S * len(asked)
        await asyncio.gather(*(pod.ask_for_adapters(self._client(pod)) for pod in asked))

    async def _keep_ticking(self) -> None:
        while True:
            listed = list(self._probes.items())
            pace, parts = max(1, len(listed) // PODS_PER_INTERVAL), 1 + len(listed) // PODS_AT_ONCE
            for part in range(parts):
                await asyncio.sleep(PROBE_INTERVAL_S / parts)
                for pod, probes in listed[part::parts]:
                    try:
                        probes.tick(pace)
                    except Exception:
                        log.exception("pod %s: checking its progress has failed", pod.name)


class _Probes:
    """Probes one pod, until its `tasks` are cancelled."""

    def __init__(self, pod: Pod, client: Callable[[], EngineClient], on_model: OnModel) -> None:
        self._pod, self._client, self._on_model = pod, client, on_model
        self._is_probe_due, self._is_load_due = asyncio.Event(), asyncio.Event()
        self._stalls = Stalls(pod, client)
        self._pace, self._ticks_left = 1, 0
        self._tasks: list[asyncio.Task[None]] = []
        if pod.config.url:
            self._tasks += map(asyncio.create_task, (self._watch(), self._watch_load()))
        else:
            on_model(pod.model or "", pod.root)
            pod.probed.set()

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [*self._tasks, *self._stalls.tests.values()]

    def tick(self, pace: int) -> None:
        """Call it once an interval. The pod's turn comes every `pace` intervals, on average."""
        self._pace, now = pace, time.monotonic()
        self._ticks_left -= 1
        if self._ticks_left <= 0 or self._pod.health.needs_probe():
            self._is_probe_due.set()
        self._pod.tick(now)
        if self._pod.config.url and self._stalls.tick(now):
            self._is_load_due.set()

    def drain(self) -> asyncio.Task[None]:
        """Watch a removed pod until its requests end, so that they are aborted if it freezes."""
        for task in self.tasks:
            task.cancel()
        self._tasks = [asyncio.create_task(self._drain())]
        return self._tasks[0]

    async def _drain(self) -> None:
        while await asyncio.sleep(PROBE_INTERVAL_S, True) and self._pod.health.aborts:
            try:
                await self._client().check_health()
                self._pod.health.probe_passed()
            except PodError as error:
                self._note_failure(error)

    async def _watch(self) -> None:
        while True:
            await self._probe()
            if self._ticks_left <= 0:
                self._is_load_due.set()  # now, while there is a connection
                self._ticks_left = random.randrange(1, 2 * self._pace)  # or turns would bunch
            self._is_probe_due.clear()
            await self._is_probe_due.wait()

    async def _probe(self) -> None:
        pod, ttl_s = self._pod, DESCRIBE_INTERVAL_S * self._pace
        try:
            await self._client().check_health()
            if not pod.healthy or time.monotonic() > pod.described_at + ttl_s:
                await pod.describe(self._client())
                self._on_model(pod.model or "", pod.root)
            pod.health.probe_passed()
        except Exception as error:
            problem = str(error) or repr(error)
            if not isinstance(error, PodError | ValueError) and problem != pod.problem:
                log.exception("pod %s: its health check has failed", pod.name)
            self._note_failure(error)
            if not pod.healthy:
                pod.report(problem)
        pod.probed.set()

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, NoAnswer):
            self._pod.health.probe_timed_out()
        elif not isinstance(error, LocalError):
            self._pod.health.probe_failed()

    async def _watch_load(self) -> None:
        pod = self._pod
        while await self._is_load_due.wait():
            self._is_load_due.clear()
            try:
                page = await self._client().metrics() if pod.healthy else b""
                self._take_loads(loads_by_rank(page, len(pod.engines) or 1))
                pod.learn_tier(page)
            except LocalError:
                continue
            except Exception as error:  # an engine that slept is taken to sleep on
                if not isinstance(error, PodError):
                    log.exception("pod %s: reading its load has failed", pod.name)
                elif not isinstance(error, NoAnswer):  # a pod that is only slow keeps its tier
                    pod.learn_tier(b"")
                await asyncio.sleep(DESCRIBE_INTERVAL_S if pod.healthy else 0)

    def _take_loads(self, loads: dict[int, Load]) -> None:
        pod, now = self._pod, time.monotonic()
        if loads and len(pod.engines) == 1:  # with no events, all ranks count as one engine
            loads = dict.fromkeys(pod.engines, total_of(loads.values()))
        for rank, engine in pod.engines.items():
            if load := loads.get(rank):
                engine.observe(load, now + self._pace * constants.READING_TTL_S)
                engine.progress.note_load(load)
            if (is_asleep := bool(load and load.is_asleep)) != engine.is_asleep:
                log.info("pod %s: its engine is %s", pod.name, "asleep" if is_asleep else "awake")
                engine.is_asleep = is_asleep
                engine.progress.reset()
                pod.on_change()
            if is_asleep:
                engine.progress.move_requests(ASLEEP, now)
