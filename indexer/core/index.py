"""`PrefixIndex`: payloads in, hits out, with no socket or event loop.

Any thread may score while others apply. Both do their work in cext, applying without the GIL.
"""

import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...cext.index.native import Hit, LayoutGroup, PrefixTable, lookup
from ...config import GroupConfig, MediumWeights
from ...config.settings import MAX_BLOCKS_PER_POD
from ...decoder import Medium
from .cache import CachedRanges, PodCache
from .layout import CPU, STORAGE
from .recent_prompts import Prompt
from .rules import MatchPlan

_PODS_PER_WORD = 64  # the fold handles them together, one to a bit
TierPods = Callable[[], Sequence[PodCache]]


class _Model:
    """One model's pods, each in a numbered slot, and the prefix table that they share."""

    def __init__(self, seed: int) -> None:
        self.table = PrefixTable(seed)
        self.slots: dict[int, PodCache] = {}
        # Shared tiers' caches, with the pods that use each. Replaced whole, as lookups read it.
        self.tiers: dict[PodCache, TierPods] = {}
        self.lock = threading.Lock()
        self._layout_groups: tuple[LayoutGroup, ...] | None = None

    def regroup(self) -> None:
        with self.lock:
            self._layout_groups = None

    def layout_groups(self) -> tuple[LayoutGroup, ...]:
        if known := self._layout_groups:
            return known
        with self.lock:
            if self._layout_groups is None:
                alike: dict[tuple[MatchPlan, int], dict[int, PodCache]] = defaultdict(dict)
                for slot, pod in self.slots.items():
                    alike[pod._plan, slot // _PODS_PER_WORD][slot] = pod
                self._layout_groups = tuple(
                    LayoutGroup(alike[plan, word], plan.media, plan.lookahead)
                    for plan, word in sorted(alike)
                )
            return self._layout_groups


class PrefixIndex:
    """Which pods have which prompt prefixes cached, keyed by (model, lora_name, group_idx)."""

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
        """Return a new, empty cache. `groups` declares what the pod's events will not say."""
        return self._add_cache(name, model, dp_rank, tuple(map(GroupConfig.model_validate, groups)))

    def add_shared_tier(self, name: str, model: str, plan: MatchPlan, pods: TierPods) -> PodCache:
        """Return a new cache whose hits count for `pods`. `remove_pod` removes it."""
        tier = self._add_cache(name, model, plan=plan)
        with (shared := self._models[model]).lock:
            shared.tiers = shared.tiers | {tier: pods}
        return tier

    def _add_cache(
        self,
        name: str,
        model: str,
        dp_rank: int = 0,
        groups: Sequence[GroupConfig] = (),
        plan: MatchPlan | None = None,
    ) -> PodCache:
        with self._membership:
            if model not in self._models:
                self._models[model] = _Model(self.seed)
            shared = self._models[model]
            with shared.lock:
                slot = next(slot for slot in itertools.count() if slot not in shared.slots)
                pod = shared.slots[slot] = PodCache(
                    name,
                    dp_rank,
                    model,
                    groups,
                    table=shared.table,
                    slot=slot,
                    cap=self._cap,
                    on_new_plan=shared.regroup,
                    tier_plan=plan,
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
            del shared.slots[pod._slot]
            shared.tiers = {k: v for k, v in shared.tiers.items() if k is not pod}
            if not shared.slots:
                del self._models[pod.model]

    def score(self, model: str, prompt: Prompt | Sequence[int]) -> list[Hit]:
        """Return a `Hit` for each pod that has one, in no order."""
        shared = self._models.get(model)
        if shared is None:
            return []
        tokens, adapter, salt, mm = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        groups = shared.layout_groups()
        hits = lookup(shared.table, groups, tokens, adapter, salt, mm, self._weights)
        return self._credit_tiers(hits, shared.tiers) if shared.tiers else hits

    def cached_ranges(self, pod: PodCache, prompt: Prompt) -> list[CachedRanges]:
        """Return what the pod has cached of the prompt, and then what its shared tier has."""
        shared = self._models.get(pod.model)
        tiers = [each for each, pods in shared.tiers.items() if pod in pods()] if shared else []
        return [each for cache in (pod, *tiers) for each in cache.cached_ranges(prompt)]

    def _credit_tiers(self, hits: list[Hit], tiers: dict[PodCache, TierPods]) -> list[Hit]:
        by_pod = {hit.pod: hit for hit in hits if hit.pod._tier_plan is None}
        weights = self._weights[CPU], self._weights[STORAGE]
        for hit in hits:
            for pod in tiers[hit.pod]() if hit.pod in tiers else ():
                by_pod[pod] = hit.credited_to(pod, by_pod.get(pod), *weights)
        return list(by_pod.values())
