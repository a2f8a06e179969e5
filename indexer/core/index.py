"""`PrefixIndex`: payloads in, hits out, with no socket or event loop.

Any thread may score while others apply. Both do their work in cext, applying without the GIL.
"""

import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...cext.index.native import Cohort, Hit, PrefixTable, lookup
from ...config import GroupConfig, MediumWeights
from ...config.settings import MAX_BLOCKS_PER_POD
from ...decoder import Medium
from .cache import Held, PodCache
from .layout import CPU
from .recent_prompts import Prompt
from .rules import Plan

_BANK = 64  # pods that the fold handles in one machine word
Borrowers = Callable[[], Sequence[PodCache]]


class _Model:
    """One model's pods, each in a seat, and the table that they share."""

    def __init__(self, seed: int) -> None:
        self.holders = PrefixTable(seed)
        self.seats: dict[int, PodCache] = {}
        # A shared tier's seats, and who can load from each. Replaced whole, as lookups read it.
        self.lenders: dict[PodCache, Borrowers] = {}
        self.lock = threading.Lock()
        self._cohorts: tuple[Cohort, ...] | None = None

    def regroup(self) -> None:
        with self.lock:
            self._cohorts = None

    def cohorts(self) -> tuple[Cohort, ...]:
        with self.lock:
            if self._cohorts is None:
                alike: dict[tuple[Plan, int], dict[int, PodCache]] = defaultdict(dict)
                for seat, pod in self.seats.items():
                    alike[pod._plan, seat // _BANK][seat] = pod
                self._cohorts = tuple(
                    Cohort(alike[plan, bank], plan.tiers, plan.lookahead)
                    for plan, bank in sorted(alike)
                )
            return self._cohorts


class PrefixIndex:
    """Which pods hold which prompt prefixes, keyed by (model, lora_name, group_idx)."""

    def __init__(
        self,
        medium_weights: MediumWeights | None = None,
        *,
        max_blocks_per_pod: int = MAX_BLOCKS_PER_POD,
        seed: int | None = None,
    ) -> None:
        """Give a `seed` only to load blocks that were saved under it."""
        # Secret, so that no client can craft a prompt that collides with another's.
        self.seed = secrets.randbits(64) if seed is None else seed
        self.set_weights(medium_weights or MediumWeights())
        self._cap = max_blocks_per_pod
        self._models: dict[str, _Model] = {}
        self._membership = threading.Lock()

    def set_weights(self, medium_weights: MediumWeights) -> None:
        weights = MediumWeights.model_validate(medium_weights)
        self._weights = [getattr(weights, medium) for medium in Medium]

    def add_pod(
        self, name: str, model: str, *, dp_rank: int = 0, groups: Sequence[GroupConfig] = ()
    ) -> PodCache:
        """Start an empty cache. `groups` declares what the pod's events will not say."""
        return self._seat(name, model, dp_rank, [GroupConfig.model_validate(g) for g in groups])

    def add_lender(self, name: str, model: str, plan: Plan, borrowers: Borrowers) -> PodCache:
        """A cache whose hits count as those of other pods. `remove_pod` ends it."""
        lender = self._seat(name, model, plan=plan)
        with (shared := self._models[model]).lock:
            shared.lenders = shared.lenders | {lender: borrowers}
        return lender

    def _seat(
        self,
        name: str,
        model: str,
        dp_rank: int = 0,
        groups: Sequence[GroupConfig] = (),
        plan: Plan | None = None,
    ) -> PodCache:
        with self._membership:
            if model not in self._models:
                self._models[model] = _Model(self.seed)
            shared = self._models[model]
            with shared.lock:
                seat = next(seat for seat in itertools.count() if seat not in shared.seats)
                pod = shared.seats[seat] = PodCache(
                    name,
                    dp_rank,
                    model,
                    tuple(groups),
                    holders=shared.holders,
                    seat=seat,
                    cap=self._cap,
                    on_new_plan=shared.regroup,
                    told_plan=plan,
                )
        return pod

    def remove_pod(self, pod: PodCache) -> None:
        """Forget the pod. Payloads that still reach it are dropped."""
        with pod._writing:
            if pod._removed:
                return
            pod._removed = True
        pod.clear()
        with self._membership, (shared := self._models[pod.model]).lock:
            del shared.seats[pod._seat]
            if pod in shared.lenders:
                shared.lenders = {k: v for k, v in shared.lenders.items() if k is not pod}
            if not shared.seats:
                del self._models[pod.model]

    def score(self, model: str, prompt: Prompt | Sequence[int]) -> list[Hit]:
        """A `Hit` for each pod that has one, in no order."""
        shared = self._models.get(model)
        if shared is None:
            return []
        keyed = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        hits = lookup(shared.holders, shared.cohorts(), *keyed, self._weights)
        return self._lend(hits, shared.lenders) if shared.lenders else hits

    def held(self, pod: PodCache, prompt: Prompt) -> list[Held]:
        """What the pod has of the prompt, and then what its shared tier has."""
        shared = self._models.get(pod.model)
        lenders = (
            [each for each, users in shared.lenders.items() if pod in users()] if shared else []
        )
        return [held for cache in (pod, *lenders) for held in cache.held(prompt)]

    def _lend(self, hits: list[Hit], lenders: dict[PodCache, Borrowers]) -> list[Hit]:
        by_pod = {hit.pod: hit for hit in hits if hit.pod._told_plan is None}
        for hit in hits:
            for pod in lenders[hit.pod]() if hit.pod in lenders else ():
                by_pod[pod] = hit.lent_to(pod, by_pod.get(pod), self._weights[CPU])
        return list(by_pod.values())
