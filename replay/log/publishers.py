"""A log's pods and tiers, kept by the same index and ordering rules as a gateway's."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...config import GroupConfig, Settings
from ...config.loading import describe_errors
from ...decoder import records
from ...indexer import PodCache, PrefixIndex
from ...indexer.core import snapshot
from ...indexer.core.shared_tier import TierCache, with_topic
from ...indexer.events.sequencer import Sequencer
from ...indexer.service.accuracy import AccuracyCheck
from ...router.scheduling.scheduler import Target
from .tally import Tally
from .times import EPOCH_S
from .totals import Totals

_GROUPS = TypeAdapter(list[GroupConfig])
_FLOAT_64 = b"\xcb"  # msgpack's tag


class Misfit(ValueError):
    """A record that makes no sense where it stands."""


class Rank:
    """One publisher of a pod. Its totals go on when the log gives it a new cache."""

    def __init__(self, cache: PodCache) -> None:
        self.totals: Totals[PodCache] = Totals()
        self.tally = Tally()
        self.attach(cache)

    def attach(self, cache: PodCache) -> None:
        self.stream = Sequencer(cache)
        self.stream.is_connected = True
        self.target = Target(cache.name, cache.dp_rank, cache.model, cache)
        self.audit = AccuracyCheck(cache.name, self.stream, cache.reconcile)
        self.was_redeclared = False
        self.totals.attach(self.stream)

    def apply(self, record: records.BatchRecord, now: float) -> None:
        stream, payload, lifetimes = self.stream, record.payload, self.totals.lifetimes
        stream.cache.sent.expire(now)
        before, losses = stream.last_seq, stream.gaps + stream.restarts
        if self.was_redeclared and record.seq == 0 and before is not None:
            stream.on_restart(now)  # another log, though its bytes may be the same
        self.was_redeclared = False
        stream.on_live_run(record.seq, [payload], now)
        if before is None or stream.gaps + stream.restarts != losses:
            lifetimes.forget()
        if stream.last_seq != before:
            lifetimes.note(payload, _published_at(payload, now))
        self.totals.note(record)


@dataclass
class Pod:
    model: str
    groups: list[GroupConfig]
    tier: str | None = None
    ranks: dict[int, Rank] = field(default_factory=dict)
    has_stand_in: bool = False  # rank 0, until batches show which ranks there are


class Publishers:
    def __init__(self, settings: Settings) -> None:
        self.pods: dict[str, Pod] = {}
        self.tiers: dict[str, Sequencer[TierCache]] = {}
        self.seen: dict[str, dict[int, Rank]] = {}  # removed ones too
        self.tier_totals: dict[str, Totals[TierCache]] = defaultdict(Totals)  # likewise
        self._settings = settings
        self.pieces: list[bytes] = []  # of a snapshot
        self.start(None)

    def ranks(self) -> Iterator[Rank]:
        return (rank for pod in self.pods.values() for rank in pod.ranks.values())

    def repeats(self) -> int:
        """How many batches a later recording had again."""
        of_pods = sum(r.totals.repeats for ranks in self.seen.values() for r in ranks.values())
        return of_pods + sum(totals.repeats for totals in self.tier_totals.values())

    def start(self, seed: int | None) -> None:
        for rank in self.ranks():
            rank.totals.detach()
            self.index.remove_pod(rank.stream.cache)
        for name in self.tiers:
            self.tier_totals[name].detach()
        self.pods, self.tiers, self.pieces = {}, {}, []
        weights, cap = self._settings.medium_weights, self._settings.max_blocks_per_pod
        self.index: PrefixIndex = PrefixIndex(weights, max_blocks_per_pod=cap, seed=seed)

    def declare(self, record: records.PodRecord) -> None:
        try:
            groups = _GROUPS.validate_python([_known(group) for group in record.groups or []])
        except ValidationError as error:
            raise Misfit(f"groups.{describe_errors(error.errors())}") from None
        pod = self.pods.get(record.pod)
        if pod is None or (pod.model, pod.groups) != (record.model, groups):
            for dp_rank in list(pod.ranks) if pod else ():
                self._drop(record.pod, dp_rank)
            pod = self.pods[record.pod] = Pod(record.model, groups)
            pod.has_stand_in = record.dp_rank is None
        pod.tier = record.tier
        for rank in pod.ranks.values():
            rank.was_redeclared |= record.dp_rank in (None, rank.target.dp_rank)
        if record.dp_rank is not None or not pod.ranks:
            self._rank(record.pod, record.dp_rank or 0)
        self._share()

    def declare_tier(self, record: records.TierRecord) -> None:
        if record.tier not in self.tiers:
            stream = self.tiers[record.tier] = Sequencer(TierCache(record.tier, self.index))
            stream.cache.is_reachable = stream.is_current
            self.tier_totals[record.tier].attach(stream)
            self._share()
        self.tiers[record.tier].is_connected = record.reachable

    def apply(self, record: records.BatchRecord, place: str, now: float) -> None:
        pod, dp_rank = self._pod(record.pod), record.rank()
        if dp_rank is None and len(pod.ranks) > 1:  # its number could be of any rank's sequence
            stream = pod.ranks[min(pod.ranks)].stream
            stream.on_malformed(f"{place}: its rank cannot be read", now)
            return
        dp_rank = min(pod.ranks, default=0) if dp_rank is None else dp_rank
        self._rank(record.pod, dp_rank).apply(record, now)
        if pod.has_stand_in and dp_rank and 0 in pod.ranks:
            self._drop(record.pod, 0)
            if not self.seen[record.pod][0].totals.batches:
                del self.seen[record.pod][0]
        pod.has_stand_in = False

    def apply_to_tier(self, record: records.TierBatchRecord, now: float) -> None:
        message = with_topic(record.topic, record.payload)
        self._tier(record.tier).on_live_run(record.seq, [message], now)
        self.tier_totals[record.tier].note(record)

    def load(self, record: records.SnapshotRecord) -> None:
        self.pieces.append(record.data)
        if record.more:
            return
        data, self.pieces, stream = b"".join(self.pieces), [], self._stream(record)
        try:
            seed, saved = snapshot.decode(data)
            if seed != self.index.seed:
                raise ValueError("no earlier line of kind `start` has its seed")
            if record.tier is None and len(saved) != 1:
                raise ValueError("it is not of one pod")
            stream.cache.load(saved[0].blocks if record.tier is None else saved)
        except ValueError as error:
            raise Misfit(f"the snapshot cannot be used: {error}") from None
        stream.on_loaded(record.seq, any(each.is_partial for each in saved))

    def restart(self, record: records.RestartRecord, now: float) -> None:
        self._stream(record).on_restart(now)
        if record.pod is not None:
            self._rank(record.pod, record.dp_rank).totals.lifetimes.forget()

    def remove(self, record: records.RemovedRecord) -> None:
        stream = self._stream(record)
        if record.pod is not None:
            self._rank(record.pod, record.dp_rank).totals.lifetimes.forget()
            self._drop(record.pod, record.dp_rank)
        else:
            self.tier_totals[stream.cache.name].detach()
            self.tiers.pop(stream.cache.name).cache.clear()

    def _stream(self, record: records.AboutPublisher) -> Sequencer[Any]:
        if record.pod is None:
            return self._tier(record.tier or "")
        return self._rank(record.pod, record.dp_rank).stream

    def _pod(self, name: str) -> Pod:
        if name not in self.pods:
            raise undeclared("pod", name)
        return self.pods[name]

    def _tier(self, name: str) -> Sequencer[TierCache]:
        if name not in self.tiers:
            raise undeclared("tier", name)
        return self.tiers[name]

    def _rank(self, name: str, dp_rank: int) -> Rank:
        pod = self._pod(name)
        if dp_rank not in pod.ranks:
            cache = self.index.add_pod(name, pod.model, dp_rank=dp_rank, groups=pod.groups)
            seen = self.seen.setdefault(name, {})
            if dp_rank in seen:
                seen[dp_rank].attach(cache)
            else:
                seen[dp_rank] = Rank(cache)
            pod.ranks[dp_rank] = seen[dp_rank]
            self._share()
        return pod.ranks[dp_rank]

    def _drop(self, name: str, dp_rank: int) -> None:
        rank = self.pods[name].ranks.pop(dp_rank)
        rank.totals.detach()
        self.index.remove_pod(rank.stream.cache)
        self._share()

    def _share(self) -> None:
        users: dict[str | None, list[PodCache]] = {}
        for pod in self.pods.values() if self.tiers else ():
            users.setdefault(pod.tier, []).extend(r.stream.cache for r in pod.ranks.values())
        for name, stream in self.tiers.items():
            stream.cache.users = tuple(users.get(name, ()))


def undeclared(kind: str, name: str) -> Misfit:
    return Misfit(f"no earlier line of kind `{kind}` declares {name!r}")


def _known(group: Mapping[str, object]) -> dict[str, object]:
    """Unlike the settings, a log may have fields that this release does not know."""
    return {key: value for key, value in group.items() if key in GroupConfig.model_fields}


def _published_at(payload: bytes, logged_at: float) -> float:
    """A replay buffer's batches are all logged at once, but each has the time when it was sent."""
    if logged_at < EPOCH_S or payload[1:2] != _FLOAT_64 or len(payload) < 10:
        return logged_at
    sent_at: float = struct.unpack_from(">d", payload, 2)[0]
    return sent_at if EPOCH_S < sent_at < 2 * logged_at else logged_at
