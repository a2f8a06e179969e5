"""`PrefixIndex`: payloads in, hits out, with no socket or event loop.

Any thread may score while others apply. Both do their work in cext, applying without the GIL.
"""

import itertools
import logging
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..cext.holders import Holders
from ..cext.ledger import Ledger
from ..cext.lookup import Cohort, Hit, lookup
from ..config import GroupConfig, MediumWeights
from ..decoder import DecodeError, Medium, decode_batch
from . import layout

log = logging.getLogger(__name__)

_BANK = 64  # pods that the fold handles in one machine word


class Prompt(NamedTuple):
    """Token ids, and all else that decides which blocks they can reuse."""

    tokens: Sequence[int]
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: Sequence[tuple[str, int]] = ()  # each image's identifier, and its first token's offset


def fault_in(payload: bytes) -> DecodeError:
    """What is wrong with a payload that the native reader, which gives no reasons, has refused."""
    try:
        decode_batch(payload)
    except DecodeError as error:
        return error
    return DecodeError("batch: malformed")


class PodCache:
    """What one publisher (a pod, or one of its data-parallel ranks) has cached."""

    def __init__(
        self, name: str, dp_rank: int, model: "_Model", seat: int, groups: Sequence[GroupConfig]
    ) -> None:
        self.name = name
        self.dp_rank = dp_rank
        self._model = model
        self._seat = seat
        self._declared = groups
        self._ledger = Ledger(model.holders, seat)
        self._layout_version = self._ledger.layout_version
        self._tiers: tuple[layout.Tier, ...] = ()
        self._writing = threading.Lock()
        self._removed = False

    def __repr__(self) -> str:
        return f"<PodCache {self.name!r} rank {self.dp_rank}>"

    @property
    def blocks(self) -> dict[str, int]:
        """Copies held on each medium, summed over groups."""
        return {m.value: n for m, n in zip(Medium, self._ledger.copies(), strict=True) if n}

    @property
    def orphans(self) -> int:
        """How many stores so far were of a block whose prefix was not known."""
        return self._ledger.orphans

    @property
    def ignored_events(self) -> int:
        """How many events so far were of an unknown type or contradicted themselves."""
        return self._ledger.ignored

    def apply(self, payload: bytes) -> None:
        """Apply one batch. A malformed one raises `DecodeError` and changes nothing."""
        if not self.try_apply(payload):
            raise fault_in(payload)

    def try_apply(self, payload: bytes) -> bool:
        """Like `apply`, but a malformed batch only gives False."""
        with self._writing:
            well_formed = self._removed or self._ledger.apply(bytes(payload))
            if self._ledger.layout_version != self._layout_version:
                self._update_layout()
        return well_formed

    def clear(self, *, keep_layout: bool = False) -> None:
        """Forget all blocks, and what was learned of the groups, as after a restart."""
        with self._writing:
            self._ledger.clear(keep_layout)
            self._update_layout()

    def group_that_ends_hit(self, prompt: Prompt) -> int | None:
        """A group that cannot serve one step past the GPU hit; None if the prompt ends first."""
        rules = next((tier.rules for tier in self._tiers if tier.medium == layout.GPU), ())
        if not rules:
            return None
        wanted = self._hit_under(rules, prompt) + math.lcm(*(rule.size for rule in rules))
        for rule in rules:
            length = wanted + rule.spare * rule.size + 1
            head = prompt._replace(tokens=prompt.tokens[:length])
            if length <= len(prompt.tokens) and self._hit_under((rule,), head) < wanted:
                return rule.group_idx
        return None

    def _hit_under(self, rules: tuple[layout.Rule, ...], prompt: Prompt) -> int:
        alone = Cohort({self._seat: self}, [layout.Tier(layout.GPU, rules)])
        hits = lookup(self._model.holders, [alone], *prompt, [1.0] * len(Medium))
        return hits[0].hit_tokens if hits else 0

    def _update_layout(self) -> None:
        self._layout_version = self._ledger.layout_version
        groups = layout.merge_groups(self._ledger.layout(), self._declared)
        tiers = layout.tiers(groups)
        if tiers == self._tiers:
            return
        self._tiers = tiers
        self._model.regroup()
        for group in groups:
            declared, seen = group.declared.block_size, group.sizes.get(layout.GPU)
            if declared and seen and declared != seen:
                message = "pod %s: group %d is declared with block_size %d, but its events have %d"
                log.error(message, self.name, group.declared.group_idx, declared, seen)


class _Model:
    """One model's pods, each in a seat, and the table that they share."""

    def __init__(self, name: str) -> None:
        self.name = name
        # A secret seed, so that no client can craft a prompt that collides with another's.
        self.holders = Holders(secrets.randbits(64))
        self.seats: dict[int, PodCache] = {}
        self.lock = threading.Lock()
        self._cohorts: tuple[Cohort, ...] | None = None

    def regroup(self) -> None:
        with self.lock:
            self._cohorts = None

    def cohorts(self) -> tuple[Cohort, ...]:
        with self.lock:
            if self._cohorts is None:
                alike: dict[tuple[int, tuple[layout.Tier, ...]], dict[int, PodCache]]
                alike = defaultdict(dict)
                for seat, pod in self.seats.items():
                    alike[seat // _BANK, pod._tiers][seat] = pod
                self._cohorts = tuple(Cohort(pods, tiers) for (_, tiers), pods in alike.items())
            return self._cohorts


class PrefixIndex:
    """Which pods hold which prompt prefixes, keyed by (model, lora_name, group_idx)."""

    def __init__(self, medium_weights: MediumWeights | None = None) -> None:
        weights = medium_weights or MediumWeights()
        self._weights = [getattr(weights, medium) for medium in Medium]
        self._models: dict[str, _Model] = {}
        self._membership = threading.Lock()

    def add_pod(
        self, name: str, model: str, *, dp_rank: int = 0, groups: Sequence[GroupConfig] = ()
    ) -> PodCache:
        """Start an empty cache. `groups` declares what the pod's events will not say."""
        with self._membership:
            if model not in self._models:
                self._models[model] = _Model(model)
            shared = self._models[model]
            with shared.lock:
                seat = next(seat for seat in itertools.count() if seat not in shared.seats)
                pod = shared.seats[seat] = PodCache(name, dp_rank, shared, seat, tuple(groups))
        return pod

    def remove_pod(self, pod: PodCache) -> None:
        """Forget the pod. Payloads that still reach it are dropped."""
        with pod._writing:
            if pod._removed:
                return
            pod._removed = True
        pod.clear()
        with self._membership, pod._model.lock:
            del pod._model.seats[pod._seat]
            if not pod._model.seats:
                del self._models[pod._model.name]

    def score(self, model: str, prompt: Prompt | Sequence[int]) -> list[Hit]:
        """A `Hit` for each pod that has one, in no order."""
        shared = self._models.get(model)
        if shared is None:
            return []
        keyed = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        return lookup(shared.holders, shared.cohorts(), *keyed, self._weights)
