"""`Indexer`: the prefix index, with the subscriptions, snapshots and recording around it."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...config import GroupConfig, MediumWeights, Settings
from ...config.addresses import Endpoints
from ...decoder.records import Image, Observed, QueryRecord, ResultRecord, Routed
from ..core import snapshot
from ..core.cache import CachedRanges, PodCache
from ..core.index import PrefixIndex
from ..core.recent_prompts import Prompt
from ..core.shared_tier import TierCache
from ..events.sequencer import Sequencer
from ..events.subscriber import Subscriber, Subscription
from ..storage.recorder import Recorder, RecordingStatus
from ..storage.snapshot_store import SnapshotStatus, SnapshotStore
from ..storage.stream_recorder import StreamRecorders
from .accuracy import AccuracyCheck, Prediction, Query, TokenCounts
from .followed import FollowedPod, FollowedTier, IndexStatus


class Reply(NamedTuple):
    """What only a recording keeps of a request's end. `ResultRecord` has the same fields."""

    hold_s: float = 0.0
    ttft_s: float | None = None
    output_tokens: int | None = None
    stream_events: int = 0


class Indexer:
    """Knows what each pod has cached. Call it from one thread.

    With no `subscriber`, the caller feeds the sequencers from a log.
    """

    def __init__(
        self,
        settings: Settings,
        subscriber: Subscriber | None = None,
        store: SnapshotStore | None = None,
        recorder: Recorder | None = None,
        seed: int | None = None,
    ) -> None:
        cap, seed = settings.max_blocks_per_pod, store.seed if store else seed
        self._index = PrefixIndex(settings.medium_weights, max_blocks_per_pod=cap, seed=seed)
        self.seed = self._index.seed
        self.lookup = self._index.score  # each pod's hit for a prompt
        self._subscriber, self._store, self._recorder = subscriber, store, recorder
        self._recorders = StreamRecorders(recorder, self.seed) if recorder else None
        self._tiers: dict[Endpoints, FollowedTier] = {}
        self._tier_users: dict[Endpoints, set[PodCache]] = {}
        self._record_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))
        if recorder and self._recorders:
            recorder.start(partial(self._run, self._recorders.add_checkpoint))
        if store and subscriber:
            store.start(subscriber)

    def follow(
        self,
        name: str,
        dp_rank: int,
        model: str,
        endpoints: Endpoints | None,
        groups: Sequence[GroupConfig] = (),
        tier: Endpoints | None = None,
    ) -> FollowedPod:
        """Start indexing one rank of a pod. It gets its `tier`'s hits while that is followed."""
        cache = subscription = sequencer = None
        if endpoints or tier:
            cache = self._index.add_pod(name, model, dp_rank=dp_rank, groups=groups)
        if cache and endpoints:
            saved = self._store.claim(cache) if self._store else None
            sequencer = Sequencer(cache, can_replay=endpoints.replay is not None, saved=saved)
            subscription = Subscription(*endpoints, sequencer)
            self._subscribe(subscription, tier.events if tier else None)
        accuracy = AccuracyCheck(name, sequencer, partial(self._reconcile, subscription))
        pod = FollowedPod(name, dp_rank, model, endpoints, None, cache, subscription, accuracy)
        self.set_tier(pod, tier)
        return pod

    def unfollow(self, pod: FollowedPod, *, will_return: bool = False) -> None:
        """Forget the pod. If it `will_return` at other endpoints, an unused snapshot is kept."""
        self.set_tier(pod, None)
        if pod.subscription:
            sequencer = pod.subscription.sequencer
            is_unused = will_return and sequencer.last_seq is None
            if self._store and is_unused and (saved := sequencer.save()):
                self._store.unclaim(saved)
            self._unsubscribe(pod.subscription)
        if pod.cache:
            self._run(partial(self._index.remove_pod, pod.cache))

    def follow_tier(self, endpoints: Endpoints) -> Sequencer[TierCache]:
        """Start indexing a tier, once however often this is called. Return its sequencer."""
        if endpoints not in self._tiers:
            cache = TierCache(endpoints.events, self._index)
            sequencer = Sequencer(cache, can_replay=endpoints.replay is not None)
            cache.is_reachable = sequencer.is_current
            cache.users = tuple(self._tier_users.get(endpoints, ()))
            self._tiers[endpoints] = FollowedTier(Subscription(*endpoints, sequencer))
            self._subscribe(self._tiers[endpoints].subscription)
        self._tiers[endpoints].followers += 1
        return self._tiers[endpoints].subscription.sequencer

    def unfollow_tier(self, endpoints: Endpoints) -> None:
        """Undo one call of `follow_tier`."""
        self._tiers[endpoints].followers -= 1
        if not self._tiers[endpoints].followers:
            subscription = self._tiers.pop(endpoints).subscription
            self._unsubscribe(subscription)
            self._run(subscription.sequencer.cache.clear)

    def set_tier(self, pod: FollowedPod, tier: Endpoints | None) -> None:
        for endpoints, change in ((pod.tier, set.discard), (tier, set.add)):
            if endpoints and pod.cache:
                change(users := self._tier_users.setdefault(endpoints, set()), pod.cache)
                if endpoints in self._tiers:
                    self._tiers[endpoints].subscription.sequencer.cache.users = tuple(users)
                if not users:
                    del self._tier_users[endpoints]
        pod.tier = tier

    def change_tier(self, pod: FollowedPod, tier: Endpoints | None) -> None:
        """Do as `set_tier`, and tell any recording."""
        self.set_tier(pod, tier)
        if self._recorders and pod.subscription:
            name = tier.events if tier else None
            self._run(partial(self._recorders.note_tier, pod.subscription.sequencer, name))

    def set_weights(self, weights: MediumWeights) -> None:
        self._index.set_weights(weights)

    def blocks_of(self, cache: PodCache, prompt: Prompt) -> list[CachedRanges]:
        """What the pod has of the prompt, group by group, and then what its tier has."""
        return self._index.cached_ranges(cache, prompt)

    def expect(self, pod: FollowedPod, query: Query, request_id: str = "") -> Prediction:
        """Note a request that is being sent to the pod. `report` must follow."""
        ids: Sequence[str] = ()
        if self._recorder:
            routed = Routed(pod.name, pod.dp_rank, query.hit_tokens)
            sent = request_id, pod.model, query.prompts, routed
            ids = self.record_queries(*sent, only_decodes=query.only_decodes)
        return pod.accuracy.open(query, ids)

    def report(
        self,
        pod: FollowedPod,
        prediction: Prediction,
        usage: TokenCounts | None,
        now: float,
        reply: Reply | None = None,
    ) -> int | None:
        """Check a prediction, and correct the index. Return the engine's hit, if it is known."""
        cached, ids = pod.accuracy.close(prediction, usage, now), prediction.record_ids
        if self._recorder and ids:
            reply = reply or Reply()
            observed = None if cached is None else {pod.name: Observed(cached, None, pod.dp_rank)}
            # The counts of a request with several prompts are sums.
            length = usage[0] if usage and len(ids) == 1 else None
            output, events = reply[2:] if len(ids) == 1 else (None, 0)
            outcome = observed, length, usage is not None, reply.ttft_s, time.time()
            rest = output, reply.hold_s, events
            self._recorder.add([ResultRecord(each, *outcome, *rest) for each in ids])
        return cached

    def record_queries(
        self,
        name: str,
        model: str,
        prompts: Sequence[Prompt],
        routed: Routed | None = None,
        *,
        only_decodes: bool = False,
    ) -> list[str]:
        """Add the prompts to any recording, and return their ids there."""
        if not self._recorder:
            return []
        now, ids = time.time(), [f"{name}#{next(self._record_ids)}" for _ in prompts]
        for query_id, (tokens, adapter, salt, mm) in zip(ids, prompts, strict=True):
            images = [Image(*image) for image in mm] or None
            query = QueryRecord(model, tokens, query_id, adapter, salt, images, None, routed, now)
            query.only_decodes = only_decodes
            token_bytes = 36 if isinstance(tokens, list) else 4
            self._recorder.add([query], token_bytes * len(tokens) + len(salt or ""))
        return ids

    def tick(self, pod: FollowedPod, now: float) -> None:
        """Call it about once a second for each pod."""
        if pod.cache:
            pod.cache.sent.expire(now)
        if pod.tier in self._tiers:
            self._tiers[pod.tier].check(now)

    def fill_status(self, pod: FollowedPod, status: IndexStatus) -> str | None:
        """Write the pod's figures into `status`. Return any problem with its events or its tier."""
        pod.fill_status(status)
        if pod.tier not in self._tiers:
            return pod.problem()
        status.tier = self._tiers[pod.tier].status(pod.model)
        return pod.problem() or self._tiers[pod.tier].problem(pod.model)

    def storage_status(self) -> tuple[RecordingStatus | None, SnapshotStatus | None]:
        recording = self._recorder.status() if self._recorder else None
        return recording, self._store.status() if self._store else None

    def snapshot(self) -> Iterator[snapshot.Piece]:
        """The whole index, encoded. Reading it blocks."""
        return snapshot.encode(self.seed, self._subscriber.saved_pods() if self._subscriber else ())

    def close(self) -> None:
        """Write the last snapshot and records. It blocks."""
        for part in (self._store, self._recorder, self._subscriber):
            if part:
                part.close()

    def _subscribe(self, subscription: Subscription[Any], tier: str | None = None) -> None:
        if self._recorders:
            self._run(partial(self._recorders.follow, subscription.sequencer, tier))
        if self._subscriber:
            self._subscriber.subscribe(subscription)

    def _unsubscribe(self, subscription: Subscription[Any]) -> None:
        if self._subscriber:
            self._subscriber.unsubscribe(subscription)
        if self._recorders:
            self._run(partial(self._recorders.unfollow, subscription.sequencer))

    def _reconcile(self, subscription: Subscription | None) -> None:
        if subscription and self._subscriber:
            self._subscriber.reconcile(subscription)
        elif subscription:
            subscription.sequencer.cache.reconcile()

    def _run(self, action: Callable[[], None]) -> None:
        """Run it in the thread that applies events."""
        if self._subscriber:
            self._subscriber.run(action)
        else:
            action()
