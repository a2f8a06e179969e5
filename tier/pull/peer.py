"""One other tier, as a source: its measured rate, its queue, and whether it has lately failed."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from .. import protocol as p
from ..catalog import Chunk, NamespaceCache
from ..rates import ReadRate
from ..source import Cancel, Wanted
from ..threads import Threads
from .link import Corrupt, Link

log = logging.getLogger(__name__)

READS_AT_ONCE = 2  # so that a frozen peer holds only some of the threads
MAX_LOOKUPS = 64  # that wait
MIN_PAUSE_S, MAX_PAUSE_S = 2.0, 60.0  # between probes; it doubles until a pull comes in time


class Shared(NamedTuple):
    """What all peers share."""

    lookup_threads: Threads
    read_threads: Threads
    rate: ReadRate  # of all pulls
    counters: p.PullCounters


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    then: Callable[[Future[Any] | None, float], None]  # with None if the work was never begun
    is_wanted: bool = True

    def cancel(self) -> None:
        self.is_wanted = False

    def end(self, future: Future[Any] | None, now: float) -> None:
        self.then(future, now)
        del self.then  # which may refer to the job, and would keep its chunks in a cycle


class _Queue:
    """Gives jobs to shared threads, a few at a time."""

    def __init__(self, threads: Threads, at_once: int) -> None:
        self._threads, self._at_once = threads, at_once
        self._waiting: deque[_Job] = deque()
        self._running = 0

    def __len__(self) -> int:
        return self._running + len(self._waiting)

    def add(self, job: _Job, now: float) -> None:
        self._waiting.append(job)
        self.advance(now)

    def advance(self, now: float) -> None:
        while self._waiting and (self._running < self._at_once or not self._waiting[0].is_wanted):
            if (job := self._waiting.popleft()).is_wanted:
                self._running += 1
                self._threads.submit(job.work, partial(self._finish, job))
            else:
                job.end(None, now)

    def cancel_waiting(self) -> None:
        for job in self._waiting:
            job.cancel()

    def _finish(self, job: _Job, future: Future[Any], now: float) -> None:
        self._running -= 1
        job.end(future, now)
        self.advance(now)


class Peer:
    def __init__(self, name: str, link: Link, shared: Shared) -> None:
        self.rate = ReadRate()
        self.is_measured = False  # since it last failed
        self.probing_since: float | None = None
        self.used_at = -math.inf
        self._name, self._link, self._shared = name, link, shared
        self._lookups = _Queue(shared.lookup_threads, 1)  # and probes
        self._reads = _Queue(shared.read_threads, READS_AT_ONCE)
        self._probe_at, self._pause_s = -math.inf, MIN_PAUSE_S

    @property
    def is_idle(self) -> bool:
        return not (self._lookups or self._reads)

    def probe(self, now: float) -> None:
        """Measure the link afresh, unless it is in use, or was measured or failed only just now."""

        def finish(future: Future[tuple[int, float]] | None, now: float) -> None:
            self.probing_since = None
            self._pause(now)
            if future and self._has_worked(future, now):
                size, seconds = future.result()
                self.is_measured = True
                self.rate.measure_afresh()
                for rate in (self.rate, self._shared.rate):
                    if not rate.reads:
                        rate.begin(size, now - seconds)
                        rate.end(size, True, now)

        if self.is_idle and now >= self._probe_at:
            self.probing_since = now
            self._lookups.add(_Job(self._link.probe, finish), now)

    def look_up(
        self,
        cache: NamespaceCache,
        hashes: list[bytes],
        answer: Callable[[list[Chunk | None], float], None],
        now: float,
    ) -> Cancel | None:
        """Ask which chunks it has, after any probe. Return None if too many lookups wait."""

        def finish(future: Future[list[Chunk | None]] | None, now: float) -> None:
            answer(future.result() if future and self._has_worked(future, now) else [], now)

        if len(self._lookups) >= MAX_LOOKUPS:
            return None
        self._lookups.add(job := _Job(partial(self._link.look_up, cache, hashes), finish), now)
        return job.cancel

    def read(
        self,
        cache: NamespaceCache,
        parts: Sequence[Wanted],
        done: Callable[[bool], None],
        now: float,
    ) -> Cancel:
        rates = self.rate, self._shared.rate
        size = sum([cache.sizes[each.part] for each in parts])

        def finish(future: Future[bool] | None, now: float) -> None:
            is_good = bool(future and self._has_worked(future, now) and future.result())
            for rate in rates:
                rate.end(size, is_good, now)
            self._shared.counters.read_bytes += size * is_good
            if future and not job.is_wanted:  # a probe may be quicker than a pull, so trust none
                self._pause(now)
            elif is_good:
                self._pause_s = MIN_PAUSE_S
            done(is_good)

        for rate in rates:
            rate.begin(size, now)
        names = [(each.chunk.hash, each.part) for each in parts]
        request = p.PeerRetrieve(cache.namespace.digest, names)
        job = _Job(partial(self._link.read, request, [each.slot for each in parts]), finish)
        self._reads.add(job, now)
        return job.cancel

    def advance(self, now: float) -> None:
        """Hand back the slots of reads that were given up before they began."""
        self._reads.advance(now)

    def close(self) -> None:
        self._link.close()

    def _has_worked(self, future: Future[Any], now: float) -> bool:
        if (error := future.exception()) is None:
            return True
        log.warning("no pull from %s: %s", self._name, error)
        if isinstance(error, Corrupt):
            self._shared.counters.corrupt_reads += 1
        else:
            self._shared.counters.failed_reads += 1
        self.is_measured = False
        self._lookups.cancel_waiting()
        self._reads.cancel_waiting()
        self._pause(now)
        return False

    def _pause(self, now: float) -> None:
        if now >= self._probe_at:  # faults that come together count once
            self._probe_at = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, MAX_PAUSE_S)
