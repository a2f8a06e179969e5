"""Measures the ways to get KV: reading, loading and computing it. No I/O and no clock."""

import math
from collections import deque
from dataclasses import dataclass

DECAY = 0.9  # of earlier reads' weight, at each new one
HUNG_S = 2.0  # with no read ending
LONG_PREFILL = 256  # tokens; the time of a shorter one is mostly a step's fixed cost
RECENT_LOADS = 4  # of each rank
QUICK_LOAD_S = 0.02  # a shorter time may be mostly round trips and waits for the engine's GIL
LOAD_TTL_S = 30.0  # after which a hit is loaded whatever the rate, so as to measure it again


class ReadRate:
    """A source's queue, and its rate over the time in which it had reads to do."""

    def __init__(self) -> None:
        self.reads = self.queued_bytes = 0
        self.changed_at = -math.inf  # when it last began to work, or finished a read
        self._bytes = self._seconds = self._decay = 0.0

    @property
    def bytes_per_s(self) -> float:
        """Return the rate, or 0 if it is not known."""
        return self._bytes / self._seconds if self._seconds else 0.0

    def seconds_for(self, size: int, now: float) -> float:
        """Return when a new read would end. A source that has stalled is taken to go on so."""
        if not self.bytes_per_s:
            return math.inf
        return self._stalled_s(now) + (self.queued_bytes + size) / self.bytes_per_s

    def falls_short_of(self, bytes_per_s: float, now: float) -> bool:
        """Return whether it is hung, or was slower than that. Reads in flight count only later."""
        if self.reads:
            return self._stalled_s(now) > HUNG_S
        return 0 < self.bytes_per_s < bytes_per_s

    def begin(self, size: int, now: float) -> None:
        if not self.reads:
            self.changed_at = now
        self.reads += 1
        self.queued_bytes += size

    def end(self, size: int, has_read: bool, now: float) -> None:
        self.reads -= 1
        self.queued_bytes -= size
        if has_read:
            self._bytes = self._decay * self._bytes + size
            self._seconds = self._decay * self._seconds + now - self.changed_at
            self.changed_at, self._decay = now, DECAY

    def measure_afresh(self) -> None:
        """Let the next read that ends replace all earlier ones."""
        self._decay = 0.0

    def _stalled_s(self, now: float) -> float:
        return now - self.changed_at if self.reads else 0.0


class LoadRate:
    """How fast one engine loads from the pool, at its recent best. One stall changes nothing."""

    def __init__(self, ranks: int = 1) -> None:
        self._ranks = ranks  # each reports every load
        self._recent: deque[float] = deque(maxlen=RECENT_LOADS * ranks)
        self._measured_at = -math.inf

    @property
    def tokens_per_s(self) -> float:
        """Return the rate, or 0 if it is not known."""
        return max(self._recent) if len(self._recent) > self._ranks else 0.0

    def add(self, tokens: float, seconds: float, now: float) -> None:
        """A quick load says too little of longer ones to lower the rate, or to decline them."""
        if tokens < LONG_PREFILL or seconds <= 0:
            return
        if seconds < QUICK_LOAD_S:
            self._recent.append(max(tokens / seconds, self.tokens_per_s))
        else:
            self._recent.append(tokens / seconds)
            self._measured_at = now

    def is_slower_than(self, computing: float, now: float) -> bool:
        return 0 < self.tokens_per_s <= computing and now < self._measured_at + LOAD_TTL_S

    def rate_to_beat(self, computing: float) -> float:
        """Return the rate at which a fetch and the load after it would be as fast as computing."""
        loading = self.tokens_per_s
        return computing * loading / (loading - computing) if loading > computing else computing


@dataclass
class Prefill:
    """The steps so far of one request's prefill."""

    began: float = math.inf
    own_tokens: int = 0
    all_tokens: int = 0  # with those of the other requests in the same steps

    def add_step(self, own_tokens: int, all_tokens: int, now: float) -> None:
        self.began = min(self.began, now)
        self.own_tokens += own_tokens
        self.all_tokens += all_tokens


class PrefillRate:
    """An engine's best rates, by the prefill's length. So a doubt is settled for computing."""

    def __init__(self) -> None:
        self._best: dict[int, float] = {}  # by the length's number of bits

    def add(self, prefill: Prefill, now: float) -> None:
        if now > prefill.began:
            bits, rate = prefill.own_tokens.bit_length(), prefill.all_tokens / (now - prefill.began)
            self._best[bits] = max(rate, self._best.get(bits, 0.0))

    def tokens_per_s(self, tokens: int) -> float:
        """Return the rate for a prefill of that length, or 0 if none like it has been timed."""
        for least in (tokens, min(tokens, LONG_PREFILL)):
            if rates := [rate for bits, rate in self._best.items() if bits >= least.bit_length()]:
                return max(rates)
        return 0.0
