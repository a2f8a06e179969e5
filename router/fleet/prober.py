"""Asking each pod, over and over, whether it is up, what it serves and how loaded it is."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Collection

from ..engines.client import EngineClient, NoAnswer, OwnTrouble, PodError
from ..engines.failures import Failure
from ..engines.load import loads_by_rank, total_of
from ..scheduling.scheduler import Load, Scheduler
from .pod import Pod
from .stalls import Stalls

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
PODS_PER_INTERVAL = 50  # a larger fleet's pods are probed less often, to bound the cost
PODS_AT_ONCE = 20  # more probes together would stall requests
DESCRIBE_INTERVAL_S = 10.0  # adapters come and go while a pod runs
ASLEEP = Failure("asleep", "its engine went to sleep")


class Prober:
    """To one pod, until its `tasks` are cancelled."""

    def __init__(
        self,
        pod: Pod,
        inquiry: Callable[[], EngineClient],
        policy: Scheduler,
        on_described: Callable[[Pod], None],
    ) -> None:
        self._pod, self._inquiry, self._policy = pod, inquiry, policy
        self._on_described = on_described
        self._is_probe_due, self._is_load_due = asyncio.Event(), asyncio.Event()
        self._stalls = Stalls(pod, inquiry)
        self._pace, self._ticks_left = 1, 0
        self._tasks: list[asyncio.Task[None]] = []
        if pod.config.url:
            self._tasks += map(asyncio.create_task, (self._watch(), self._watch_load()))
        else:
            on_described(pod)
            pod.probed.set()

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [*self._tasks, *self._stalls.tests.values()]

    def tick(self, pace: int) -> None:
        """Once an interval. Its turn comes every `pace` intervals, on average."""
        self._pace = pace
        self._ticks_left -= 1
        if self._ticks_left <= 0 or self._pod.health.is_in_doubt():
            self._is_probe_due.set()
        now = time.monotonic()
        self._pod.check_tier(now)
        if not self._pod.config.url:
            self._pod.check_publishers(now)
        elif self._stalls.tick(now):
            self._is_load_due.set()
        for feed in self._pod.feeds.values():
            feed.stream.cache.sent.expire(now)

    def see_out(self) -> asyncio.Task[None]:
        """After its removal: a pod that freezes then must not keep its open requests for ever."""
        for task in self.tasks:
            task.cancel()
        self._tasks = [asyncio.create_task(self._see_out())]
        return self._tasks[0]

    async def _see_out(self) -> None:
        while await asyncio.sleep(PROBE_INTERVAL_S, True) and self._pod.health.give_ups:
            try:
                await self._inquiry().check_health()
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
        pod, life_s = self._pod, DESCRIBE_INTERVAL_S * self._pace
        try:
            await self._inquiry().check_health()
            if not pod.healthy or time.monotonic() > pod.described_at + life_s:
                await pod.ask_what_it_is(self._inquiry())
                self._on_described(pod)
            pod.health.probe_passed()
        except (PodError, ValueError) as error:
            self._note_failure(error)
            if not pod.healthy:
                pod.report(str(error))
        pod.probed.set()

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, NoAnswer):
            self._pod.health.probe_timed_out()
        elif not isinstance(error, OwnTrouble):
            self._pod.health.probe_failed()

    async def _watch_load(self) -> None:
        pod = self._pod
        while await self._is_load_due.wait():
            self._is_load_due.clear()
            try:
                page = await self._inquiry().metrics() if pod.healthy else b""
            except OwnTrouble:
                continue
            except PodError:  # an engine that slept is taken to sleep on
                await asyncio.sleep(DESCRIBE_INTERVAL_S if pod.healthy else 0)
                continue
            self._take_loads(loads_by_rank(page, len(pod.targets) or 1))

    def _take_loads(self, loads: dict[int, Load]) -> None:
        pod = self._pod
        if loads and len(pod.targets) == 1:  # with no events, a data-parallel pod is one target
            loads = dict.fromkeys(pod.targets, total_of(loads.values()))
        for rank, target in pod.targets.items():
            engine, load = pod.engines[rank], loads.get(rank)
            if load:
                self._policy.observe(target, load, time.monotonic(), self._pace)
                engine.progress.note_load(load)
            if (is_asleep := bool(load and load.is_asleep)) != engine.is_asleep:
                log.info("pod %s: its engine is %s", pod.name, "asleep" if is_asleep else "awake")
                engine.is_asleep = is_asleep
                engine.progress.reset()
                pod.on_change()
            if is_asleep:
                engine.progress.move_requests(ASLEEP, time.monotonic())


async def keep_ticking(visits: Collection[Prober]) -> None:
    """`visits` may change. One timer serves all, and takes them a few at a time."""
    while True:
        listed = list(visits)
        pace, parts = max(1, len(listed) // PODS_PER_INTERVAL), 1 + len(listed) // PODS_AT_ONCE
        for part in range(parts):
            await asyncio.sleep(PROBE_INTERVAL_S / parts)
            for each in listed[part::parts]:
                each.tick(pace)
