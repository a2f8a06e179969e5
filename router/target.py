"""What the policy knows of one pod's load. No I/O and no clock.

Prefill is measured in *work*: tokens, each dearer the more tokens come before it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..indexer import PodCache

ATTENTION_TOKENS = 50_000  # a whole prompt of this length costs twice as much a token
SPEED_MEMORY = 0.99  # the weight that past prefills keep at each new one
LEAST_TIMED_S = 0.05  # a quicker first token is mostly overhead, and says little of speed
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
    is_watched: bool  # a first token or KV events will show its end


@dataclass(eq=False)
class Target:
    """Somewhere a request can go: a pod, or one of its data-parallel ranks."""

    name: str
    dp_rank: int
    model: str
    cache: PodCache | None = None
    in_flight: int = 0
    context_tokens: int = 0  # in the prompts of those requests
    prefixes: Counter[int] = field(default_factory=Counter)  # that they add to the cache
    prefills: list[Prefill] = field(default_factory=list)
    last_booking: int = -1
    speed: float = 40_000.0  # work a second. A fast GPU's, so an unknown pod holds little up
    _foreign: int = 0  # requests that came from elsewhere
    _foreign_waiting: int = 0
    _read_until: float = 0.0
    _capacity: int = 0
    _free_beside_ours: float = 0.0
    _timed_s: float = 0.003  # busy time behind `speed`; so little that one prefill outweighs it
    _timed_at: float = 0.0
    _backlog: float = 0.0  # as of `_since`
    _since: float = 0.0
    _peak: int = 0  # of `in_flight`, since the last reading

    def backlog(self, now: float) -> float:
        """Prefill work that is left. It drains by the clock, as some pods never show progress."""
        if not self._backlog:
            return 0.0
        return max(0.0, self._backlog - self.speed * max(0.0, now - self._since))

    def watched_backlog(self, now: float) -> float:
        """Only this is waited for. The rest is a guess, which could leave the pod idle."""
        backlog = self.backlog(now)
        return backlog and min(backlog, sum(each.work for each in self.prefills if each.is_watched))

    def load(self, now: float, typical_tokens: float) -> tuple[float, int, float]:
        """Backlog, requests and their context. Those from elsewhere are taken to be typical."""
        if not self._foreign or now >= self._read_until:
            return self.backlog(now), self.in_flight, self.context_tokens
        backlog = self.backlog(now) + self._foreign_waiting * typical_tokens
        context = self.context_tokens + self._foreign * typical_tokens
        return backlog, self.in_flight + self._foreign, context

    def free_tokens(self, now: float) -> float:
        """Cache that running requests leave, by the last reading and by what changed since."""
        if not self._capacity or now >= self._read_until:
            return math.inf
        if not (self.in_flight or self._foreign):
            return self._capacity
        return min(max(0.0, self._free_beside_ours - self.context_tokens), self._capacity)

    def start(self, tokens: int, work: float, now: float, *, is_watched: bool) -> Prefill:
        self.in_flight += 1
        self.context_tokens += tokens
        self._peak = max(self._peak, self.in_flight)
        self._backlog, self._since = self.backlog(now) + work, now
        prefill = Prefill(work, now, now + OVERDUE * self._backlog / self.speed, is_watched)
        self.prefills.append(prefill)
        return prefill

    def advance(self, prefill: Prefill, left: float, now: float, *, timed: bool) -> None:
        """Some or all of a prefill is done. `timed` says that this happened just now."""
        if timed and now - prefill.started >= LEAST_TIMED_S:
            past_s = SPEED_MEMORY * self._timed_s
            self._timed_s = past_s + now - max(prefill.started, self._timed_at)
            self._timed_at = now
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
        self._foreign = max(0, load.requests - self._peak)
        self._foreign_waiting = min(self._foreign, load.waiting)
        self._read_until = now + READING_LIFE_S
        self._capacity = load.capacity_tokens or 0
        self._free_beside_ours = self._capacity * (1 - (load.used_share or 0)) + self.context_tokens
        self._peak = self.in_flight
