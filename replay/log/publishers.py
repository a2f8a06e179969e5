"""A log's pods and tiers, fed to the same `Indexer` as a gateway's."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...config import GroupConfig, Settings
from ...config.addresses import Endpoints
from ...config.loading import describe_errors
from ...decoder import records
from ...indexer.core import snapshot
from ...indexer.core.cache import Stores
from ...indexer.core.shared_tier import TierCache, with_topic
from ...indexer.events.sequencer import Sequencer
from ...indexer.service.followed import FollowedPod
from ...indexer.service.indexer import Indexer
from ...router.scheduling.target import Target
from .tally import Tally
from .times import EPOCH_S
from .totals import Totals

_GROUPS = TypeAdapter(list[GroupConfig])
THE_LOG = Endpoints("the log")  # in place of a pod's sockets
_FLOAT_64 = b"\xcb"  # msgpack's tag


class MisplacedRecord(ValueError):
    """A record that makes no sense where it stands."""


class Rank:
    """One publisher of a pod. Its totals go on when the log gives it a new cache."""

    def __init__(self, followed: FollowedPod, *, keeps_stores: bool) -> None:
        self._keeps_stores = keeps_stores  # else `stores` and `peak_tokens` stay as they are
        self.totals: Totals = Totals()
        self.tally = Tally()
        self.stores = Stores(array("Q"), 0, 0)  # of its last batch
        self.peak_tokens = 0  # the most that its GPU has had cached
        self.attach(followed)

    def attach(self, followed: FollowedPod) -> None:
        assert followed.subscription
        self.followed, self.sequencer = followed, followed.subscription.sequencer
        self.sequencer.is_connected = True
        if self._keeps_stores:
            self.sequencer.cache.keep_stores()
        self.target = Target(followed.name, followed.dp_rank, followed.model, followed.cache)
        self.was_redeclared = False
        self.totals.attach(self.sequencer)

    def apply(self, record: records.BatchRecord, now: float) -> None:
        sequencer, payload, lifetimes = self.sequencer, record.payload, self.totals.lifetimes
        sequencer.cache.sent.expire(now)
        before, losses = sequencer.last_seq, sequencer.gaps + sequencer.restarts
        if self.was_redeclared and record.seq == 0 and before is not None:
            sequencer.on_restart(now)  # another log, though its bytes may be the same
        self.was_redeclared = False
        sequencer.on_live_run(record.seq, [payload], now)
        if self._keeps_stores:
            self.take_stores()
        if before is None or sequencer.gaps + sequencer.restarts != losses:
            lifetimes.forget()
        if sequencer.last_seq != before:
            lifetimes.note(payload, _published_at(payload, now))
        self.totals.note(record)

    def take_stores(self) -> None:
        if self._keeps_stores:
            self.stores = stores = self.sequencer.cache.take_stores()
            self.peak_tokens = max(self.peak_tokens, stores.cached_blocks * stores.block_size)


@dataclass
class Pod:
    model: str
    groups: list[GroupConfig]
    tier: Endpoints | None = None
    ranks: dict[int, Rank] = field(default_factory=dict)
    has_stand_in: bool = False  # rank 0, until batches show which ranks there are


class Publishers:
    def __init__(self, settings: Settings) -> None:
        self.pods: dict[str, Pod] = {}
        self.tiers: dict[str, Sequencer[TierCache]] = {}
        self.seen: dict[str, dict[int, Rank]] = {}  # removed ones too
        self.tier_totals: dict[str, Totals[TierCache]] = defaultdict(Totals)  # likewise
        self.keeps_stores = False  # of the ranks that come from now on
        self._settings = settings
        self.pieces: list[bytes] = []  # of a snapshot
        self.start(None)

    def ranks(self) -> Iterator[Rank]:
        return (rank for pod in self.pods.values() for rank in pod.ranks.values())

    def seen_ranks(self) -> Iterator[Rank]:
        """Yield every rank that the log has had so far, removed ones too."""
        return (rank for ranks in self.seen.values() for rank in ranks.values())

    def repeats(self) -> int:
        """How many batches a later recording had again."""
        of_pods = sum(rank.totals.repeats for rank in self.seen_ranks())
        return of_pods + sum(totals.repeats for totals in self.tier_totals.values())

    def snapshot(self) -> Iterator[snapshot.Piece]:
        """The pods' blocks, encoded as a gateway's are."""
        saved = (rank.sequencer.save() for rank in self.ranks())
        return snapshot.encode(self.indexer.seed, filter(None, saved))

    def start(self, seed: int | None) -> None:
        for rank in self.ranks():
            rank.totals.detach()
            self.indexer.unfollow(rank.followed)
        for name in self.tiers:
            self.tier_totals[name].detach()
        self.pods, self.tiers, self.pieces = {}, {}, []
        self.indexer: Indexer = Indexer(self._settings, seed=seed)

    def declare(self, record: records.PodRecord) -> None:
        try:
            groups = _GROUPS.validate_python([_known(group) for group in record.groups or []])
        except ValidationError as error:
            raise MisplacedRecord(f"groups.{describe_errors(error.errors())}") from None
        pod = self.pods.get(record.pod)
        if pod is None or (pod.model, pod.groups) != (record.model, groups):
            for dp_rank in list(pod.ranks) if pod else ():
                self._drop(record.pod, dp_rank)
            pod = self.pods[record.pod] = Pod(record.model, groups)
            pod.has_stand_in = record.dp_rank is None
        pod.tier = None if record.tier is None else Endpoints(record.tier)
        for rank in pod.ranks.values():
            self.indexer.set_tier(rank.followed, pod.tier)
            rank.was_redeclared |= record.dp_rank in (None, rank.target.dp_rank)
        if record.dp_rank is not None or not pod.ranks:
            self._rank(record.pod, record.dp_rank or 0)

    def declare_tier(self, record: records.TierRecord) -> None:
        if record.tier not in self.tiers:
            sequencer = self.tiers[record.tier] = self.indexer.follow_tier(Endpoints(record.tier))
            self.tier_totals[record.tier].attach(sequencer)
        self.tiers[record.tier].is_connected = record.reachable

    def apply(self, record: records.BatchRecord, place: str, now: float) -> Rank | None:
        """Apply the batch, and return its publisher if that can be told."""
        pod, dp_rank = self._pod(record.pod), record.rank()
        if dp_rank is None and len(pod.ranks) > 1:  # its number could be of any rank's sequence
            sequencer = pod.ranks[min(pod.ranks)].sequencer
            sequencer.on_malformed(f"{place}: its rank cannot be read", now)
            return None
        dp_rank = min(pod.ranks, default=0) if dp_rank is None else dp_rank
        (rank := pod.ranks.get(dp_rank) or self._rank(record.pod, dp_rank)).apply(record, now)
        if pod.has_stand_in and dp_rank and 0 in pod.ranks:
            self._drop(record.pod, 0)
            if not self.seen[record.pod][0].totals.batches:
                del self.seen[record.pod][0]
        pod.has_stand_in = False
        return rank

    def apply_to_tier(self, record: records.TierBatchRecord, now: float) -> None:
        message = with_topic(record.topic, record.payload)
        self._tier(record.tier).on_live_run(record.seq, [message], now)
        self.tier_totals[record.tier].note(record)

    def load(self, record: records.SnapshotRecord) -> Rank | None:
        """Take the piece. If it completes a pod's snapshot, return that publisher."""
        self.pieces.append(record.data)
        if record.more:
            return None
        data, self.pieces, sequencer = b"".join(self.pieces), [], self._sequencer(record)
        try:
            seed, saved = snapshot.decode(data)
            if seed != self.indexer.seed:
                raise ValueError("no earlier line of kind `start` has its seed")
            if record.tier is None and len(saved) != 1:
                raise ValueError("it is not of one pod")
            sequencer.cache.load(saved[0].blocks if record.tier is None else saved)
        except ValueError as error:
            raise MisplacedRecord(f"the snapshot cannot be used: {error}") from None
        sequencer.on_loaded(record.seq, any(each.is_partial for each in saved))
        if record.pod is None:
            return None
        (rank := self._rank(record.pod, record.dp_rank)).take_stores()
        return rank

    def restart(self, record: records.RestartRecord, now: float) -> None:
        self._sequencer(record).on_restart(now)
        if record.pod is not None:
            self._rank(record.pod, record.dp_rank).totals.lifetimes.forget()

    def remove(self, record: records.RemovedRecord) -> None:
        sequencer = self._sequencer(record)
        if record.pod is not None:
            self._rank(record.pod, record.dp_rank).totals.lifetimes.forget()
            self._drop(record.pod, record.dp_rank)
        else:
            self.tier_totals[sequencer.cache.name].detach()
            del self.tiers[sequencer.cache.name]
            self.indexer.unfollow_tier(Endpoints(sequencer.cache.name))

    def _sequencer(self, record: records.AboutPublisher) -> Sequencer[Any]:
        if record.pod is None:
            return self._tier(record.tier or "")
        return self._rank(record.pod, record.dp_rank).sequencer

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
            followed = self.indexer.follow(name, dp_rank, pod.model, THE_LOG, pod.groups, pod.tier)
            seen = self.seen.setdefault(name, {})
            if dp_rank in seen:
                seen[dp_rank].attach(followed)
            else:
                seen[dp_rank] = Rank(followed, keeps_stores=self.keeps_stores)
            pod.ranks[dp_rank] = seen[dp_rank]
        return pod.ranks[dp_rank]

    def _drop(self, name: str, dp_rank: int) -> None:
        rank = self.pods[name].ranks.pop(dp_rank)
        rank.totals.detach()
        self.indexer.unfollow(rank.followed)


def undeclared(kind: str, name: str) -> MisplacedRecord:
    return MisplacedRecord(f"no earlier line of kind `{kind}` declares {name!r}")


def _known(group: Mapping[str, object]) -> dict[str, object]:
    """Unlike the settings, a log may have fields that this release does not know."""
    return {key: value for key, value in group.items() if key in GroupConfig.model_fields}


def _published_at(payload: bytes, logged_at: float) -> float:
    """A replay buffer's batches are all logged at once, but each has the time when it was sent."""
    if logged_at < EPOCH_S or payload[1:2] != _FLOAT_64 or len(payload) < 10:
        return logged_at
    sent_at: float = struct.unpack_from(">d", payload, 2)[0]
    return sent_at if EPOCH_S < sent_at < 2 * logged_at else logged_at
