"""Plays a log's records, and answers its queries with the policy that serves traffic."""

import logging
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from ...config import Settings
from ...decoder import records
from ...decoder.log import LogError
from ...decoder.records import Observed, QueryRecord, Record, ResultRecord
from ...indexer import Prompt
from ...indexer.service.accuracy import Prediction, Query
from ...indexer.service.followed import FollowedPod
from ...router.routing.scores import PodScore, scores_of
from ...router.scheduling.costs import Lookup
from ...router.scheduling.scheduler import Scheduler
from ...router.telemetry.decisions import Decision, DecisionLog, reason_by_hits
from .publishers import MisplacedRecord, Publishers, Rank, undeclared
from .tally import PredictedHit, Tally
from .times import describe_moment

log = logging.getLogger(__name__)

JITTER_S = 5.0  # threads note the time a little before their records' turn
AWAITED_RESULTS = 10_000  # the newest queries, whose `result` may still come
FIRST_STEP_S = 1 / 64  # of its history

Reply = dict[str, Any]


class _Sent(NamedTuple):
    pod: FollowedPod
    prediction: Prediction


@dataclass(eq=False)
class LoggedQuery:
    """A query of the log. Its `decision` and `result` are filled in as later records come."""

    decision: Decision
    is_score: bool  # a gateway only scored it, and sent it nowhere
    only_decodes: bool = False  # an earlier query is the same request's prefill
    result: ResultRecord | None = None
    is_open: bool = True  # its result may still come
    open_until: int | None = None  # the number of the last query before its result


class _Awaited(NamedTuple):
    query: LoggedQuery
    predictions: list[PredictedHit]
    is_routed: bool
    best: PodScore
    observed: dict[str, Observed]  # in the query; its result may say the same again
    sent: _Sent | None  # if it was sent to a pod that the log has


class Player:
    def __init__(self, settings: Settings | None = None) -> None:
        """Of the settings it takes `medium_weights` and `max_blocks_per_pod`."""
        self.publishers = Publishers(settings or Settings())
        self.log = DecisionLog(FIRST_STEP_S, keeps_all=True)  # sums blocks and failures alone
        self.tally = Tally()
        self.counts: Counter[str] = Counter()
        self.weighted_tokens = 0.0  # the best pods' scores
        self.last_loss: records.LostRecord | None = None
        self.now = 0.0
        self.on_query: Callable[[LoggedQuery, Prompt], None] = lambda *_: None
        self.on_batch: Callable[[Rank], None] = lambda _: None  # or snapshot; after it is applied
        self._is_recorded = False  # by a gateway, so that a query which is not routed is a score
        self._scheduler = Scheduler(self.publishers.indexer.lookup)
        self._awaiting: OrderedDict[object, _Awaited] = OrderedDict()

    def play(self, placed: Iterable[tuple[str, Record]]) -> Iterator[Reply]:
        """The score reply to each query, with its `id`."""
        for place, record in placed:
            if isinstance(record, records.StartRecord):
                self._check_order(record, place)
            if record.t:
                self._move_to(record.t)
            try:
                if isinstance(record, records.BatchRecord):
                    self.counts["batches"] += 1
                    if rank := self.publishers.apply(record, place, self.now):
                        self.on_batch(rank)
                elif isinstance(record, QueryRecord):
                    yield self._answer(record, place)
                else:
                    self._note(record, place)
            except MisplacedRecord as error:
                raise LogError(f"{place}: {error}") from None
        self._check_snapshot()
        self.log.point_at(self.now).blocks = self._blocks()

    def unanswered(self) -> Iterator[Decision]:
        """The requests that a gateway has sent, and whose result has not come."""
        return (each.query.decision for each in self._awaiting.values() if each.sent)

    def _check_order(self, start: records.StartRecord, place: str) -> None:
        self._check_snapshot()
        if start.t and start.t < self.now - JITTER_S:
            self.counts["older_recordings"] += 1
            advice = "give logs in order, and record pods that belong together in one"
            log.warning(
                "%s: this recording is older than the last, and replaces it; %s", place, advice
            )

    def _check_snapshot(self) -> None:
        if self.publishers.pieces:
            at = describe_moment(self.now)
            log.warning("a log ends inside the snapshot of %s, so blocks are missing from then", at)

    def _move_to(self, now: float) -> None:
        self.now = now
        if (point := self.log.point_at(now)).blocks is None:
            point.blocks = self._blocks()

    def _blocks(self) -> int:
        return sum(sum(rank.sequencer.cache.blocks.values()) for rank in self.publishers.ranks())

    def _note(self, record: Record, place: str) -> None:
        publishers = self.publishers
        match record:
            case records.StartRecord():
                publishers.start(int(record.seed, 16))
                self._scheduler, self._is_recorded = Scheduler(publishers.indexer.lookup), True
            case records.PodRecord():
                publishers.declare(record)
            case records.TierRecord():
                publishers.declare_tier(record)
            case records.TierBatchRecord():
                self.counts["batches"] += 1
                publishers.apply_to_tier(record, self.now)
            case records.SnapshotRecord():
                if rank := publishers.load(record):
                    self.on_batch(rank)
            case records.RestartRecord():
                publishers.restart(record, self.now)
            case records.RemovedRecord():
                publishers.remove(record)
            case records.LostRecord():
                self.counts["losses"] += 1
                self.last_loss = record
                for rank in publishers.ranks():
                    rank.totals.lifetimes.forget()
            case ResultRecord() if record.id in self._awaiting:
                self._conclude(self._awaiting.pop(record.id), record, place)
            case ResultRecord():
                self.counts["unmatched_results"] += 1

    def _answer(self, query: QueryRecord, place: str) -> Reply:
        images = [(image.hash, image.offset) for image in query.mm or ()]
        prompt = Prompt(array("I", query.tokens), query.lora_name, query.cache_salt, images)
        ranks = (rank for rank in self.publishers.ranks() if rank.target.model == query.model)
        targets, lookup = [rank.target for rank in ranks], Lookup([prompt])
        scores = scores_of(lookup, self._scheduler.score(lookup, targets), set(targets))
        self.counts["queries"] += 1
        predictions = [
            PredictedHit(each.pod, each.dp_rank, each.hit_tokens, each.by_medium.get("GPU", 0))
            for each in scores.pods
        ]
        decision = self._decision(query, predictions)
        sent = self._send(query, prompt, decision.predicted_tokens)
        best = next(iter(scores.pods), PodScore("", 0, 0, {}, 0.0))
        is_routed = query.routed is not None
        logged = LoggedQuery(decision, self._is_recorded and not is_routed, query.only_decodes)
        awaited = _Awaited(logged, predictions, is_routed, best, query.observed or {}, sent)
        if query.routed or not self._is_recorded:
            self.log.decisions.append(decision)
        if not query.routed:  # else only once it is known to have been served
            self._count_tokens(awaited)
        self._compare(awaited, query, place)
        self._await(query.id, awaited)
        self.on_query(logged, prompt)
        return {"id": query.id, **to_builtins(scores)}

    def _count_tokens(self, awaited: _Awaited) -> None:
        decision, best = awaited.query.decision, awaited.best
        self.counts.update(prompt_tokens=decision.prompt_tokens, hit_tokens=best.hit_tokens)
        self.weighted_tokens += best.score

    def _decision(self, query: QueryRecord, predictions: list[PredictedHit]) -> Decision:
        """The decision for the pod that it was sent to or observed on, or else for the best pod."""
        name = "" if query.id is None else str(query.id)
        decision = Decision(name, self.now, model=query.model, prompt_tokens=len(query.tokens))
        decision.number = self.counts["queries"]
        if query.routed:
            _choose(decision, predictions, query.routed.pod, query.routed.dp_rank)
        elif query.observed:
            _choose_observed(decision, predictions, query.observed)
        else:
            decision.hypothetical = True
            if predictions:
                _choose(decision, predictions, predictions[0].pod, predictions[0].dp_rank)
        return decision

    def _send(self, query: QueryRecord, prompt: Prompt, hit: int) -> _Sent | None:
        """Tell the indexer of a routed prompt, since the gateway learned from it too."""
        pod = self.publishers.pods.get(routed.pod) if (routed := query.routed) else None
        if not (routed and pod and (rank := pod.ranks.get(routed.dp_rank))):
            return None
        if routed.hit_tokens is not None:
            self.counts.update(routed=1, as_live=routed.hit_tokens == hit)
        is_unchecked = self._is_recorded and routed.hit_tokens is None  # as it was live
        sent = Query([prompt], len(prompt.tokens), None if is_unchecked else hit)
        return _Sent(rank.followed, self.publishers.indexer.expect(rank.followed, sent))

    def _await(self, query_id: object, awaited: _Awaited) -> None:
        given_up = self._awaiting.pop(query_id, None)
        self._awaiting[query_id] = awaited
        if len(self._awaiting) > AWAITED_RESULTS:
            _, given_up = self._awaiting.popitem(last=False)
        if given_up:
            given_up.query.is_open = False
        if given_up and given_up.sent:
            self.publishers.indexer.report(*given_up.sent, None, self.now)

    def _conclude(self, awaited: _Awaited, result: ResultRecord, place: str) -> None:
        query, decision = awaited.query, awaited.query.decision
        query.result, query.is_open, decision.ttft_s = result, False, result.ttft_s
        query.open_until = self.counts["queries"]
        if result.observed and not (awaited.is_routed or awaited.observed):
            _choose_observed(decision, awaited.predictions, result.observed)
        if not result.served:
            decision.error = "not_served"
            self.log.point_at(decision.t).failed_requests += not query.is_score
        elif awaited.is_routed:
            self._count_tokens(awaited)
        self._compare(awaited, result, place)
        if awaited.sent:
            (pod, prediction), cached = awaited.sent, decision.delivered_tokens
            if cached is None:
                prediction = replace(prediction, query=replace(prediction.query, hit_tokens=None))
            usage = (result.prompt_tokens, cached) if result.served else None
            self.publishers.indexer.report(pod, prediction, usage, self.now)

    def _compare(self, awaited: _Awaited, record: QueryRecord | ResultRecord, place: str) -> None:
        decision, answers = awaited.query.decision, record.observed or {}
        # A pod with no events has no prediction, and a gateway says which others it left unchecked.
        is_checked = awaited.sent and awaited.sent.prediction.query.hit_tokens is not None
        for name, observed in answers.items() if is_checked or not awaited.is_routed else ():
            if name not in self.publishers.seen:
                raise undeclared("pod", name)
            if isinstance(record, ResultRecord) and awaited.observed.get(name) == observed:
                continue
            what = f"{place}: query {record.id!r}, pod {name!r}"
            self._count(what, _prediction(awaited.predictions, name, observed.dp_rank), observed)
        if decision.delivered_tokens is None and decision.pod in answers:
            decision.delivered_tokens = answers[decision.pod].hit_tokens

    def _count(self, what: str, predicted: PredictedHit, observed: Observed) -> None:
        self.tally.add(what, predicted, observed)
        ranks = self.publishers.seen[predicted.pod]
        rank = ranks.get(predicted.dp_rank) or ranks[min(ranks)]
        rank.tally.add(what, predicted, observed)


def _choose(
    decision: Decision, predictions: list[PredictedHit], pod: str, dp_rank: int | None
) -> None:
    chosen = _prediction(predictions, pod, dp_rank)
    longest = max([chosen, *predictions], key=lambda each: each.hit_tokens)
    decision.pod, decision.dp_rank, decision.predicted_tokens, _ = chosen
    decision.available_tokens = longest.hit_tokens
    decision.available_on = None if longest is chosen else longest.pod
    decision.reason = reason_by_hits(chosen.hit_tokens, longest.hit_tokens)


def _choose_observed(
    decision: Decision, predictions: list[PredictedHit], observed: dict[str, Observed]
) -> None:
    """Choose the pod that answered. Of several, it is the one with the longest hit."""
    pod = max(observed, key=lambda name: observed[name].hit_tokens or 0)
    _choose(decision, predictions, pod, observed[pod].dp_rank)
    decision.hypothetical = len(observed) > 1


def _prediction(predictions: list[PredictedHit], pod: str, dp_rank: int | None) -> PredictedHit:
    ours = (each for each in predictions if each.pod == pod and dp_rank in (None, each.dp_rank))
    return next(ours, PredictedHit(pod, dp_rank or 0))
