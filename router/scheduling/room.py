"""Whether an engine could start a tenant's request at once. No I/O and no clock.

An engine serves its own queue in order of arrival, so what waits there is beyond fairness. It makes
a request wait when its KV cache is full, or when it runs as many sequences as it may.
"""

import math
from typing import Protocol

from ...cext.cost.prefixes import Prompts
from . import constants
from .claim import Claim


class Reading(Protocol):
    """Of an engine's /metrics, as router/engines/load.py makes it."""

    @property
    def requests(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    @property
    def used_share(self) -> float | None: ...
    @property
    def capacity_tokens(self) -> int | None: ...
    @property
    def generated_tokens(self) -> float | None: ...


class Room:
    """One engine's claims. Readings of its /metrics correct what they are taken to need."""

    def __init__(self) -> None:
        self.waiting = 0  # in the engine, at the last reading
        self._sequences = 0
        self._peak = 0  # of those, since the last reading
        self._others = 0  # sequences that are not among them
        self._missing = 0  # of ours, at the last reading
        self._ended = 0  # missing at two readings: only their clients are yet to read them
        self._prompts = Prompts()
        self._reply_tokens = 0
        self._starting: set[Claim] = set()  # streams with no token yet
        self._memory, self._limit = _Memory(), _SequenceLimit()
        self._read_until = -math.inf

    def fits(self, claim: Claim, now: float) -> bool:
        """Whether its first sequence could start. Room for all of them may never come."""
        ours = self._sequences - self._ended
        if ours <= 0 or now >= self._read_until:
            return True
        if self._is_starting_many(claim, ours):
            return False
        sequences = ours + 1 + self._others
        # Others' load counts a little less, so that replicas come to equal parts of a full engine.
        spared = (1 - constants.OTHERS_WEIGHT) * self._others
        if sequences - spared > self._limit.allowed:
            return False
        usual = (self._prompts.tokens + self._reply_tokens) / self._sequences
        own = self._prompts.unshared(claim.prefixes, claim.prompt_tokens)
        needed = own / claim.prompts + claim.reply_tokens / 2
        if self._sequences == self._peak:  # none has made way, and replies may have filled a gap
            needed = max(needed, min(usual, needed + constants.GROWTH_TOKENS * ours))
        return self._memory.used_share(usual * ours + needed) * (1 - spared / sequences) <= 1

    def add(self, claim: Claim, *, streams: bool) -> None:
        self._sequences += claim.sequences
        self._peak = max(self._peak, self._sequences)
        self._prompts.add(claim.prefixes, claim.prompt_tokens)
        self._reply_tokens += _mean_reply(claim)
        if streams:
            self._starting.add(claim)

    def first_token(self, claim: Claim) -> None:
        self._starting.discard(claim)

    def remove(self, claim: Claim) -> None:
        self._starting.discard(claim)
        self._sequences -= claim.sequences
        self._ended = min(self._ended, self._sequences)
        self._prompts.remove(claim.prefixes, claim.prompt_tokens)
        self._reply_tokens -= _mean_reply(claim)

    def observe(self, load: Reading, good_until: float) -> None:
        running = load.requests - load.waiting
        self.waiting, self._read_until = load.waiting, good_until
        self._others = max(0, min(load.requests - self._peak, running))
        begun = running / max(self._sequences + self._others, load.requests, 1)
        self._memory.observe(load, begun * self._prompts.tokens, begun * self._reply_tokens)
        starting = sum(claim.sequences for claim in self._starting)
        missing = max(0, self._sequences - starting - load.requests)
        self._ended, self._missing = min(missing, self._missing), missing
        # With no prefill under way and memory to spare, only the limit can make a request wait.
        needed = max((claim.prompt_tokens for claim in self._starting), default=0)
        spare = 1 - (load.used_share or 0) - needed / (load.capacity_tokens or math.inf)
        is_at_limit = starting <= load.waiting > 0 and spare > constants.SPARE_MEMORY
        self._limit.observe(load, self._peak - self._ended + self._others, is_at_limit=is_at_limit)
        self._peak = self._sequences

    def _is_starting_many(self, claim: Claim, ours: int) -> bool:
        """As in slow start, a burst waits for tokens or readings to show that it runs."""
        unproven = min(len(self._starting), ours - self._limit.most_seen)
        window = max(constants.FIRST_WINDOW, (ours - unproven) / 2)
        return claim.reply_tokens >= constants.SHORT_REPLY_TOKENS and unproven >= window


def _mean_reply(claim: Claim) -> int:
    """Over a request's life, half of its reply is in the cache on average."""
    return int(claim.sequences * claim.reply_tokens / 2)


class _Memory:
    """The KV cache in use, from the tokens that are expected in it.

    Less than expected is a property of the model, such as a sliding window, so it scales what a
    request needs. More than expected belongs to the requests that run, so it is added.
    """

    def __init__(self) -> None:
        self._capacity, self._scale, self._extra = math.inf, 1.0, 0.0

    def used_share(self, tokens: float) -> float:
        return (self._scale * tokens + self._extra) / self._capacity

    def observe(self, load: Reading, prompts: float, replies: float) -> None:
        if load.used_share is None or not load.capacity_tokens:
            self._capacity = math.inf
            return
        self._capacity = load.capacity_tokens
        used, expected = load.used_share * self._capacity, prompts + replies
        if used >= prompts:  # the engine keeps every token, so a shortfall is of young replies
            used = max(used, expected)
        if not expected:
            self._extra = used
            return
        # It rises at once and falls slowly, which leaves room for replies to grow.
        used += constants.PEAK_MEMORY * max(0.0, self._scale * expected + self._extra - used)
        self._scale, self._extra = min(1.0, used / expected), max(0.0, used - expected)


class _SequenceLimit:
    """The most sequences that an engine runs at once, which its /metrics do not say."""

    def __init__(self) -> None:
        self._forget()
        self._generated = 0.0

    def _forget(self) -> None:
        self.most_seen, self.allowed = 0, math.inf
        self._pauses, self._readings_left = iter(constants.LIMIT_READINGS), 0

    def observe(self, load: Reading, sent: int, *, is_at_limit: bool) -> None:
        running, generated = load.requests - load.waiting, load.generated_tokens or 0.0
        if generated < self._generated:  # it has restarted, perhaps with another limit
            self._forget()
        self._generated = generated
        if running > self.most_seen:
            self._forget()
            self.most_seen = running
        elif is_at_limit and running == self.most_seen > 0:
            if self.allowed > running:
                self._readings_left = next(self._pauses, constants.LIMIT_READINGS[-1])
            self.allowed = running
        elif sent >= self.allowed and not load.waiting:
            self._readings_left -= 1
            if self._readings_left <= 0:  # the limit may be mistaken, so try one more
                self.allowed += 1
