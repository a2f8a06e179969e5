"""A recording as a trace, with the fleet that served it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from ...decoder.lines import LogError
from ...decoder.records import QueryRecord, Record, TierBatchRecord
from ..log.player import Player
from ..log.publishers import Rank
from ..log.requests import RecordedRequest, Requests
from ..log.stores import StoreHistory
from .clients import max_concurrency
from .formats import Options, choose_a_model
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
    if len(requests := trace.requests) > 1 and len({r.arrival for r in requests}) == 1:
        requests[:] = [request._replace(arrival=n) for n, request in enumerate(requests)]
        trace.notes.append("The log has no times, so one request is sent each second.")
    link_replies(trace)
    trace.requests = in_order(requests, options.seed)
    if not (speeds := fit_speeds(trace.requests)):
        trace.notes.append("Too few requests are timed, so the pods' speeds are assumed.")
    if takes_scores:
        trace.notes.append("The prompts were only scored, so each is taken to go to its best pod.")
    cache_tokens = fleet.cache_tokens(max(map(tokens_needed, trace.requests)), trace.notes)
    sizes = fleet.pods(), cache_tokens, *fleet.tier(trace.notes)
    clients = max_concurrency(trace.requests)
    setup = Setup(*sizes, warmup=0, speeds=speeds or Speeds(), max_concurrency=clients)
    notes = [*trace.notes, *fleet.not_modelled()]
    return Recording(trace.requests, notes, setup=setup, is_routed=fleet.is_routed)


class _RecordedFleet:
    """The pods of one model. Each data-parallel rank counts as a pod."""

    def __init__(self, model: str | None) -> None:
        self.is_routed = False
        self._model, self._player = model, Player()
        self._block_size = 0
        self._models: set[str] = set()
        self._numbers: dict[tuple[str | None, int | None], int] = {}  # of those that served
        self._sizes: Counter[int] = Counter()  # of the fleet, at each request
        self._tier_peaks: Counter[tuple[str, str]] = Counter()  # blocks, by tier and model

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
        peaks = [rank.peak_tokens for rank in self._ranks() if rank.peak_tokens]
        full = [r.peak_tokens for r in self._ranks() if r.totals.counts()["removed_blocks"]]
        advice = "If you know it, give --cache-tokens."
        if not peaks:
            notes.append(f"No events show the size of a cache, so it is assumed. {advice}")
            return max(Setup.cache_tokens, largest_request)
        if not any(full):
            notes.append(f"No pod's cache was ever full, so its size is at least this. {advice}")
            return max(peaks) + largest_request  # and no block need make room for a running one
        if max(peaks) > SAME_SIZE * min(full):
            sizes = f"from {min(full):,} to {max(peaks):,} tokens"
            notes.append(f"The pods' caches differ, {sizes}. Each is simulated with the mean.")
        return max(round(fmean(full)), largest_request)

    def tier(self, notes: list[str]) -> tuple[int, int]:
        """Return the size of each of kvfold's cache tiers, and how many pods share one."""
        peaks = [n for (_, model), n in self._tier_peaks.items() if model == self._model and n]
        if not peaks:
            return 0, 1
        notes.append("A tier's size is taken as the most that it held of this model.")
        groups = max([1, *(len(rank.sequencer.cache.groups) for rank in self._ranks())])
        return round(fmean(peaks) * self._block_size / groups), -(-self.pods() // len(peaks))

    def not_modelled(self) -> Iterator[str]:
        ranks = self._ranks()
        caches = [rank.sequencer.cache for rank in ranks]
        if kinds := {str(g.kind) for cache in caches for g in cache.groups if not g.is_full}:
            yield (
                f"The model's {' and '.join(sorted(kinds))} layers are simulated as full attention."
                " Real pods lose their blocks sooner, so the simulated hit ratio may be too high."
            )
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
        if self._sizes or rank.target.model not in stores.block_sizes:
            stores.note(rank)

    def _ranks(self) -> list[Rank]:
        ranks = (rank for pod in self._player.publishers.seen.values() for rank in pod.values())
        return [rank for rank in ranks if rank.target.model == self._model]

    def _watched(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
        wanted, publishers = self._model, self._player.publishers
        for place, record in records:
            if isinstance(record, QueryRecord):
                self._models.add(record.model)
            if isinstance(record, QueryRecord) and wanted in (None, record.model):
                self.is_routed |= record.routed is not None
                pods = (pod for pod in publishers.pods.values() if pod.model == record.model)
                self._sizes[sum(len(pod.ranks) for pod in pods)] += 1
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
