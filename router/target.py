"""What the policy knows of one pod's load. No I/O and no clock.

Prefill is measured in *work*: tokens, each dearer the more tokens come before it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..indexer import PodCache

ATTENTION_TOKENS = 50_000  # a whole prompt of this length costs twice as much a token
SPEED_MEMORY = 0.99  # the weight that past prefills keep at each new one
OVERDUE = 2.0  # a prefill that takes this many times its estimate is stuck, or ended unseen
READING_LIFE_S = 5.0  # several polls; after that, a reading says nothing


def work(cached: float, length: int) -> float:
    return (length - cached) * (1 + (cached + length) / ATTENTION_TOKENS)


class Load(NamedTuple):
    """One reading of a pod's /metrics."""

    requests: int  # running and waiting
    waiting: int
    used_share: float | None = None  # of the KV cache, by running requests
    capacity_tokens: int | None = None


@dataclass(eq=False)
class Prefill:
    work: float  # that is left
    started: float
    overdue_at: float
    alone: bool  # nothing was ahead of it, so its time shows the pod's speed


@dataclass(eq=False)
class Target:
    """Somewhere a request can go: a pod, or one of its data-parallel ranks."""

    name: str
    dp_rank: int
    model: str
    cache: PodCache | None = None
    in_flight: int = 0
    context_tokens: int = 0  # in the prompts of those requests
    prefixes: Counter[int] = field(default_factory=Counter)  # how many of them have each
    prefills: set[Prefill] = field(default_factory=set)
    last_booking: int = -1
    speed: float = 40_000.0  # work a second. A fast GPU's, so an unknown pod holds little up
    foreign: int = 0  # requests that came from elsewhere
    foreign_waiting: int = 0
    foreign_until: float = 0.0
    capacity_tokens: int | None = None
    _timed_s: float = 0.025  # behind `speed`; so little that the first prefill outweighs it
    _backlog: float = 0.0  # as of `_since`
    _since: float = 0.0
    _peak: int = 0  # of `in_flight`, since the last reading

    def backlog(self, now: float) -> float:
        """Prefill work that is left. It drains by the clock, as some pods never show progress."""
        if not self._backlog:
            return 0.0
        return max(0.0, self._backlog - self.speed * max(0.0, now - self._since))

    def start(self, tokens: int, work: float, now: float) -> Prefill:
        self.in_flight += 1
        self.context_tokens += tokens
        self._peak = max(self._peak, self.in_flight)
        ahead = self.backlog(now)
        self._backlog, self._since = ahead + work, now
        prefill = Prefill(work, now, now + OVERDUE * self._backlog / self.speed, alone=not ahead)
        self.prefills.add(prefill)
        return prefill

    def advance(self, prefill: Prefill, left: float, now: float, *, timed: bool) -> None:
        """Some or all of a prefill is done. `timed` says that this happened just now."""
        if timed and prefill.alone and now > prefill.started:
            past_s = SPEED_MEMORY * self._timed_s
            self._timed_s = past_s + now - prefill.started
            self.speed = (self.speed * past_s + prefill.work - left) / self._timed_s
        prefill.work, prefill.started = left, now
        if not left:
            self.prefills.remove(prefill)
        rest = sum(other.work for other in self.prefills if other.overdue_at > now)
        self._backlog, self._since = rest if timed else min(rest, self.backlog(now)), now

    def end(self, tokens: int) -> None:
        self.in_flight -= 1
        self.context_tokens -= tokens

    def observe(self, load: Load, now: float) -> None:
        """The reading was taken some time since the last, so our most since then may be in it."""
        self.foreign = max(0, load.requests - self._peak)
        self.foreign_waiting = min(self.foreign, load.waiting)
        self.foreign_until = now + READING_LIFE_S
        self.capacity_tokens = load.capacity_tokens or self.capacity_tokens
        self._peak = self.in_flight
