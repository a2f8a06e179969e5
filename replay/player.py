"""Plays a log's records through the same index, ordering rules and policy that serve traffic."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ..config import GroupConfig, describe_errors
from ..decoder.log import (
    BatchRecord,
    LogError,
    Observed,
    PodRecord,
    QueryRecord,
    Record,
    ResultRecord,
)
from ..indexer import PrefixIndex, Prompt, Stream
from ..router.policy import Policy, Target
from ..router.scores import score_reply

AWAITED_RESULTS = 10_000  # the newest queries, whose `result` may still come
KEPT_MISMATCHES = 10

_GROUPS = TypeAdapter(list[GroupConfig])
Reply = dict[str, Any]


class Prediction(NamedTuple):
    pod: str = ""
    dp_rank: int = 0
    hit_tokens: int = 0
    gpu_tokens: int = 0


@dataclass
class Tally:
    """Predictions against the engine's own answers, one for each pod that a query observed."""

    exact: int = 0
    over: int = 0
    under: int = 0
    unmatched_results: int = 0  # whose query is not among the awaited ones
    examples: list[str] = field(default_factory=list)

    @property
    def answers(self) -> int:
        return self.exact + self.over + self.under

    def add(self, what: str, predicted: Prediction, observed: Observed) -> None:
        pairs = {
            "hit_tokens": (predicted.hit_tokens, observed.hit_tokens),
            "gpu_tokens": (predicted.gpu_tokens, observed.gpu_tokens),
        }
        for name, (ours, theirs) in pairs.items():
            if theirs is not None and ours != theirs:
                self.over += ours > theirs
                self.under += ours < theirs
                if len(self.examples) < KEPT_MISMATCHES:
                    self.examples.append(f"{what}: predicted {name} {ours}, observed {theirs}")
                return
        self.exact += any(theirs is not None for _, theirs in pairs.values())


@dataclass
class _Pod:
    model: str
    groups: list[GroupConfig]
    ranks: dict[int, tuple[Target, Stream]] = field(default_factory=dict)


class Player:
    def __init__(self) -> None:
        self.tally = Tally()
        self.batches = 0
        self.queries = 0
        self._index = PrefixIndex()
        self._policy = Policy(self._index)
        self._pods: dict[str, _Pod] = {}
        self._awaiting: OrderedDict[object, list[Prediction]] = OrderedDict()

    @property
    def streams(self) -> list[Stream]:
        return [stream for pod in self._pods.values() for _, stream in pod.ranks.values()]

    def play(self, records: Iterable[tuple[str, Record]]) -> Iterator[Reply]:
        """The score reply to each query, with its `id`."""
        for place, record in records:
            if isinstance(record, PodRecord):
                self._declare(record, place)
            elif isinstance(record, BatchRecord):
                self._apply(record, place)
            elif isinstance(record, QueryRecord):
                yield self._answer(record, place)
            elif record.id in self._awaiting:
                self._compare(self._awaiting.pop(record.id), record, place)
            else:
                self.tally.unmatched_results += 1

    def _declare(self, record: PodRecord, place: str) -> None:
        try:
            pod = _Pod(
                record.model, _GROUPS.validate_python([_known(g) for g in record.groups or []])
            )
        except ValidationError as error:
            raise LogError(f"{place}: groups.{describe_errors(error.errors())}") from None
        if earlier := self._pods.get(record.pod):
            if (earlier.model, earlier.groups) == (pod.model, pod.groups):
                return
            for _, stream in earlier.ranks.values():
                self._index.remove_pod(stream.cache)
        self._pods[record.pod] = pod
        self._stream(record.pod, 0)

    def _stream(self, name: str, dp_rank: int) -> Stream:
        pod = self._pods[name]
        if dp_rank not in pod.ranks:
            cache = self._index.add_pod(name, pod.model, dp_rank=dp_rank, groups=pod.groups)
            pod.ranks[dp_rank] = Target(name, dp_rank, pod.model, cache), Stream(cache)
        return pod.ranks[dp_rank][1]

    def _declared(self, name: str, place: str) -> _Pod:
        if name not in self._pods:
            raise LogError(f"{place}: no earlier line of kind `pod` declares {name!r}")
        return self._pods[name]

    def _apply(self, record: BatchRecord, place: str) -> None:
        ranks, rank = self._declared(record.pod, place).ranks, record.rank()
        self.batches += 1
        if rank is None and len(ranks) > 1:  # its number could be of any rank's sequence
            ranks[min(ranks)][1].on_malformed(f"{place}: its rank cannot be read", record.t)
            return
        stream = self._stream(record.pod, min(ranks) if rank is None else rank)
        stream.on_live(record.seq, record.payload, record.t)
        if 0 in ranks and ranks[0][1].last_seq is None:  # it stood in until the real ranks showed
            self._index.remove_pod(ranks.pop(0)[1].cache)

    def _answer(self, query: QueryRecord, place: str) -> Reply:
        images = [(image.hash, image.offset) for image in query.mm or ()]
        prompt = Prompt(query.tokens, query.lora_name, query.cache_salt, images)
        pods = (pod for pod in self._pods.values() if pod.model == query.model)
        targets = (target for pod in pods for target, _ in pod.ranks.values())
        reply = {"id": query.id, **score_reply(self._policy.quote(targets, [prompt]))}
        self.queries += 1
        predictions = [
            Prediction(p["pod"], p["dp_rank"], p["hit_tokens"], p["by_medium"].get("GPU", 0))
            for p in reply["pods"]
        ]
        self._compare(predictions, query, place)
        self._awaiting[query.id] = predictions
        if len(self._awaiting) > AWAITED_RESULTS:
            self._awaiting.popitem(last=False)
        return reply

    def _compare(
        self, predictions: list[Prediction], record: QueryRecord | ResultRecord, place: str
    ) -> None:
        for name, observed in (record.observed or {}).items():
            self._declared(name, place)
            ours = (
                p for p in predictions if p.pod == name and observed.dp_rank in (None, p.dp_rank)
            )
            what = f"{place}: query {record.id!r}, pod {name!r}"
            self.tally.add(what, next(ours, Prediction()), observed)


def _known(group: Mapping[str, object]) -> dict[str, object]:
    """Unlike the settings, a log may have fields that this release does not know."""
    return {key: value for key, value in group.items() if key in GroupConfig.model_fields}
