"""Hides a disk from routers while the tier would decline its hits. No I/O and no clock."""

import logging
import math
from dataclasses import dataclass

from ..decoder.tier_rates import FETCH_MARGIN
from .announcer import Announcer
from .catalog import NamespaceCache
from .protocol import Fetch
from .source import Level

log = logging.getLogger(__name__)

HOLD_S = 10.0  # for which a disk must keep up before it is shown again, as that takes many events


@dataclass
class _Demand:
    length_bits: int = 0  # of the longest prefills so far, which are the slowest for each token
    bytes_per_s: float = 0.0  # at which a read would only just be worth it for them
    hidden_until: float = -math.inf


class DiskWatch:
    def __init__(self, disk: Level, announcer: Announcer) -> None:
        self._disk, self._announcer = disk, announcer
        self._demands: dict[NamespaceCache, _Demand] = {}

    def note(self, cache: NamespaceCache, lookup: Fetch) -> None:
        size, demand = cache.namespace.block_size, self._demands.setdefault(cache, _Demand())
        bits = max(0, len(lookup.hashes) * size - lookup.own_tokens).bit_length()
        if lookup.tokens_per_s and bits >= demand.length_bits:
            length = sum([cache.sizes[part] for part in cache.parts_of(cache.full_groups)])
            demand.length_bits = bits
            demand.bytes_per_s = lookup.tokens_per_s * length / size / FETCH_MARGIN

    def on_time(self, in_use: set[NamespaceCache], now: float) -> None:
        self._demands = {cache: self._demands.get(cache) or _Demand() for cache in in_use}
        for cache, demand in self._demands.items():
            if self._disk.falls_short_of(demand.bytes_per_s, now):
                if now >= demand.hidden_until:
                    why = "the disk is hung, or slower than computing %r; routers get no hit on it"
                    log.warning(why, cache.namespace.model)
                demand.hidden_until = now + HOLD_S
            is_hidden = now < demand.hidden_until
            self._announcer.set_hidden(self._disk.cache_of(cache.namespace), is_hidden)
