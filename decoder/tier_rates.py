"""What a cached token costs: the time to bring it from where it lies, against computing it.

A tier measures the rates, and a pod's /metrics carry them to the gateway. Both have one rule: a hit
in the pool is used if loading it saves time, and a hit is fetched into the pool if that takes less
than `FETCH_MARGIN` of the time that it would then save.
"""

from collections.abc import Mapping
from typing import NamedTuple

RATE_METRIC = "vllm:kvfold_tier_tokens_per_second"
QUEUE_METRIC = "vllm:kvfold_tier_queue_seconds"
# The media. The pool loads into the engine; the disk and other nodes fetch into the pool.
POOL, DISK, REMOTE = "CPU", "STORAGE", "REMOTE"
PULL_FIELD = "kvfold_pull_from"  # of a request's `kv_transfer_params`: the other node's tier
FETCH_MARGIN = 0.8  # a fetch is the less certain, so it must be clearly the sooner


class Rate(NamedTuple):
    tokens_per_s: float
    queue_s: float = 0.0

    def seconds_for(self, tokens: float) -> float:
        return self.queue_s + tokens / self.tokens_per_s


class TierRates(NamedTuple):
    """What a pod reports of its cache tier."""

    by_medium: Mapping[str, Rate]  # those that have been measured
    namespace: str = ""
    pull_address: str | None = None  # at which other tiers pull from it, if pulls are on
