"""A recording as a trace, with the fleet that served it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from ...decoder.lines import LogError
from ...decoder.records import BatchRecord, QueryRecord, Record, TierBatchRecord
from ..log.player import Player
from ..log.publishers import Rank
from ..log.requests import RecordedRequest, Requests
from ..log.stores import StoreHistory
from ..log.times import EPOCH_S
from .clients import max_concurrency
from .formats import Options, choose_a_model
from .groups import Layout, Observed, block_tokens
from .pod_model import Speeds, tokens_needed
from .replies import link_replies
from .simulation import Setup
from .speeds import fit_speeds
from .trace import Collector, Request, Served, Trace, in_order

SAME_SIZE = 1.1  # the ratio within which pods' caches count as alike


class OnlyScores(LogError):
    """The log's prompts were only scored, so it must be read again."""


@dataclass(kw_only=True)
class Recording(Trace):
    setup: Setup  # that reproduces it
    is_routed: bool  # by kvfold


def read_recording(
    name: str, records: Iterable[tuple[str, Record]], options: Options, *, takes_scores: bool
) -> Recording:
    fleet = _RecordedFleet(options.model)
    trace = fleet.read(name, records, takes_scores)
    _fill_in_times(trace)
    link_replies(trace)
    trace.requests = in_order(trace.requests, options.seed)
    if not (speeds := fit_speeds(trace.requests)):
        trace.notes.append("Too few requests are timed, so the pods' speeds are assumed.")
    if takes_scores:
        trace.notes.append("The prompts were only scored, so each is taken to go to its best pod.")
    elif unplaced := fleet.unplaced:
        trace.notes.append(
            f"The log does not say which pod served {unplaced:,} of the prompts,"
            " so each is taken to go to its best pod."
        )
    cache_tokens = fleet.cache_tokens(max(map(tokens_needed, trace.requests)), trace.notes)
    sizes = fleet.pods(), cache_tokens, *fleet.tier(trace.notes)
    clients = max_concurrency(trace.requests)
    speeds, layouts = speeds or Speeds(), fleet.layouts()
    setup = Setup(*sizes, warmup=0, speeds=speeds, max_concurrency=clients, layouts=layouts)
    notes = [*trace.notes, *fleet.not_modelled()]
    return Recording(trace.requests, notes, setup=setup, is_routed=fleet.is_routed)


def _fill_in_times(trace: Trace) -> None:
    """Records with no time have that of the last one before, or else 0."""
    requests = trace.requests
    if (first := next((r.arrival for r in requests if r.arrival), 0)) > EPOCH_S:
        requests[:] = [r if r.arrival else r._replace(arrival=first) for r in requests]
    if len(requests) > 1 and len({request.arrival for request in requests}) == 1:
        requests[:] = [request._replace(arrival=n) for n, request in enumerate(requests)]
        trace.notes.append("The log has no times, so one request is sent each second.")


class _RecordedFleet:
    """The pods of one model. Each data-parallel rank counts as a pod."""

    def __init__(self, model: str | None) -> None:
        self.is_routed = False
        self.unplaced = 0  # requests whose pod the log does not name
        self._model, self._player = model, Player()
        self._block_size = 0
        self._models: set[str] = set()
        self._numbers: dict[tuple[str | None, int | None], int] = {}  # of those that served
        self._sizes: Counter[int] = Counter()  # of the fleet, at each request
        self._tier_peaks: Counter[tuple[str, str]] = Counter()  # blocks, by tier and model
        self._most_tiers = 0  # that pods named at once; a restarted one can have another address
        self._pools: dict[Rank, Observed] = defaultdict(Observed)
        self._payload = b""  # of the batch that is being applied

    def read(self, name: str, records: Iterable[tuple[str, Record]], takes_scores: bool) -> Trace:
        wanted, collector = self._model, Collector()
        requests = Requests(self._player, takes_scores=takes_scores, model=wanted)
        self._player.on_batch = partial(self._note_stores, requests.stores)
        for recorded in requests.read(self._watched(records)):
            self._model = self._model or recorded.decision.model
            if recorded.decision.model != self._model:
                raise choose_a_model(name, None, self._models)
            if self._block_size not in (0, recorded.block_size):
                raise LogError(f"{name}: its first events come too late to tell the block size")
            self._block_size = recorded.block_size
            self.unplaced += recorded.decision.hypothetical
            collector.add(self._request(recorded))
        if (trace := collector.trace()).requests:
            return trace
        if requests.left_out["scores"]:
            raise OnlyScores(f"{name}: its prompts were only scored; give it as a file")
        if wanted and self._models - {wanted}:
            raise choose_a_model(name, wanted, self._models)
        raise LogError(
            f"{name}: it has no requests that were served. Events do not show them;"
            " record with `kvfold serve --record`"
        )

    def pods(self) -> int:
        """Return their usual number. One with no events shows only by the requests it served."""
        seen = self._player.publishers.seen
        silent = sum(name is not None and name not in seen for name, _ in self._numbers)
        return max(self._sizes.most_common(1)[0][0] + silent, 1)

    def cache_tokens(self, largest_request: int, notes: list[str]) -> int:
        """A pod that has evicted has been full, so the most that it ever had cached is its size."""
        held = {rank: tokens for rank in self._ranks() if (tokens := self._peak_tokens(rank))}
        peaks = list(held.values())
        full = [tokens for rank, tokens in held.items() if rank.totals.counts()["removed_blocks"]]
        advice = "If you know it, give --cache-tokens."
        if not peaks:
            notes.append(f"No events show the size of a cache, so it is assumed. {advice}")
            return max(Setup.cache_tokens, largest_request)
        if not any(full):
            notes.append(f"No pod's cache was ever full, so its size is at least this. {advice}")
            groups = max(sum(group.alike for group in layout) or 1 for layout in self.layouts())
            return max(peaks) + groups * largest_request  # so none makes room for a running one
        if max(peaks) > SAME_SIZE * min(full):
            sizes = f"from {min(full):,} to {max(peaks):,} tokens"
            notes.append(f"The pods' caches differ, {sizes}. Each is simulated with the mean.")
        return max(round(fmean(full)), largest_request)

    def layouts(self) -> tuple[Layout, ...]:
        """Return each pod's groups, in the order of their numbers. The others have the usual."""
        shown = {
            (rank.sequencer.cache.name, rank.sequencer.cache.dp_rank): self._layout(rank)
            for rank in self._ranks()
            if rank.sequencer.cache.groups
        }
        usual = max(shown.values(), key=list(shown.values()).count, default=())
        served = [shown.get((name or "", dp_rank or 0), usual) for name, dp_rank in self._numbers]
        return (*served, *[usual] * (self.pods() - len(served)))

    def tier(self, notes: list[str]) -> tuple[int, int]:
        """Return the size of each of kvfold's cache tiers, and how many pods share one."""
        peaks = [n for (_, model), n in self._tier_peaks.items() if model == self._model and n]
        if not peaks:
            return 0, 1
        notes.append("A tier's size is taken as the most that it held of this model.")
        peaks = sorted(peaks, reverse=True)[: self._most_tiers or None]
        groups = max([1, *(len(rank.sequencer.cache.groups) for rank in self._ranks())])
        return round(fmean(peaks) * self._block_size / groups), -(-self.pods() // len(peaks))

    def not_modelled(self) -> Iterator[str]:
        ranks = self._ranks()
        caches = [rank.sequencer.cache for rank in ranks]
        if kinds := {str(g.kind) for cache in caches for g in cache.groups if not g.is_full}:
            yield (
                f"The model's {' and '.join(sorted(kinds))} layers share each cache,"
                " so its size counts the blocks of all groups."
            )
        if any(g.declared.drop_last_block for cache in caches for g in cache.groups):
            yield "Speculative decoding drops the last block of each hit. That is not simulated."
        if len({cache.hit_step for cache in caches} - {0}) > 1:
            yield f"The pods' block sizes differ. Each is simulated with {self._block_size:,}."
        if any(cache.blocks.keys() - {"GPU"} for cache in caches):
            yield "The pods also offloaded blocks. To simulate that, give --tier-tokens."
        if len(self._sizes) > 1:
            yield f"There were from {min(self._sizes)} to {max(self._sizes)} pods over time."
        if restarts := sum(rank.totals.counts()["restarts"] for rank in ranks):
            yield f"Restarts of pods are not simulated. The log has {restarts:,}."
        if self._player.counts["losses"]:
            yield "The recorder lost records, so some requests are missing."

    def _note_stores(self, stores: StoreHistory, rank: Rank) -> None:
        """What a replay buffer has from before the first request is no reply to a recorded one."""
        self._pools[rank].note(rank, self._payload)
        if self._sizes or rank.target.model not in stores.block_sizes:
            stores.note(rank)

    def _layout(self, rank: Rank) -> Layout:
        return self._pools[rank].layout(rank)

    def _peak_tokens(self, rank: Rank) -> int:
        if layout := self._layout(rank):
            return self._pools[rank].peak_blocks * block_tokens(layout)
        return rank.peak_tokens

    def _ranks(self) -> list[Rank]:
        ranks = self._player.publishers.seen_ranks()
        return [rank for rank in ranks if rank.target.model == self._model]

    def _watched(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
        wanted, publishers = self._model, self._player.publishers
        for place, record in records:
            if isinstance(record, QueryRecord):
                self._models.add(record.model)
            if isinstance(record, QueryRecord) and wanted in (None, record.model):
                self.is_routed |= record.routed is not None
                pods = [pod for pod in publishers.pods.values() if pod.model == record.model]
                self._sizes[sum(len(pod.ranks) for pod in pods)] += 1
                self._most_tiers = max(self._most_tiers, len({pod.tier for pod in pods} - {None}))
            if isinstance(record, BatchRecord):
                self._payload = record.payload
            yield place, record
            if isinstance(record, TierBatchRecord):
                for model in {pod.model for pod in publishers.pods.values()}:
                    key, blocks = (record.tier, model), publishers.tiers[record.tier].cache.blocks
                    self._tier_peaks[key] = max(self._tier_peaks[key], blocks(model))

    def _request(self, recorded: RecordedRequest) -> Request:
        decision, result, size = recorded.decision, recorded.result, recorded.block_size
        length, reported = len(recorded.prompt.tokens), decision.delivered_tokens
        pod = self._numbers.setdefault((decision.pod, decision.dp_rank), len(self._numbers))
        hit = min(decision.predicted_tokens if reported is None else reported, length)
        served = Served(pod, hit, reported is not None)
        if result:
            total_s = result.t - decision.t + result.hold_s if result.t > decision.t else None
            times = result.hold_s, result.ttft_s, total_s
            served = Served(*served[:3], *times, result.output_tokens, result.stream_events)
        return Request(
            decision.t - served.hold_s,
            length,
            served.output_tokens or 0,
            recorded.hashes[: length // size],
            f"query {decision.id!r}",
            size,
            recorded.reply_blocks * size,
            served,
        )
