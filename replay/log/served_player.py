"""A `Player` that also gathers what the dashboard shows of a log's requests."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator

from ...config import Settings
from ...decoder import records
from ...decoder.records import QueryRecord, Record
from ...indexer import Prompt
from ...router.routing.scores import RequestBlocks, blocks_of_request
from ...router.telemetry.decisions import KEPT_DECISIONS, Decision
from .player import LoggedQuery, Player, Reply
from .requests import Requests

MAX_BYTES_AHEAD = 64 << 20
RECORD_BYTES = 500  # beside its tokens or its payload
_Placed = tuple[str, Record]


class ServedPlayer(Player):
    """It reads ahead, so that only the last requests pay for a look at their blocks."""

    def __init__(self, settings: Settings, on_reply: Callable[[Reply], None]) -> None:
        super().__init__(settings)
        self.latest = 0.0  # of its records' times, which may go back
        self._on_reply = on_reply
        self._blocks_then: OrderedDict[int, RequestBlocks] = OrderedDict()  # by number
        self._requests_ahead = 0

    def play_all(self, placed: Iterable[_Placed]) -> None:
        """Play them as a report does, so that the sums are the report's."""
        requests = Requests(self)
        note_request = self.on_query

        def on_query(query: LoggedQuery, prompt: Prompt) -> None:
            note_request(query, prompt)
            if not query.is_score and self._requests_ahead < KEPT_DECISIONS:
                self._keep_blocks(query.decision, prompt)

        self.on_query = on_query
        try:
            for request in requests.read(placed):
                self.log.add_served(request.decision, request.decision.t)
        finally:  # free its history of all prompts
            self.on_query, self.on_batch = lambda *_: None, lambda _: None
        for decision in self.unanswered():
            if decision.number in self._blocks_then:  # else it is too old to be listed
                self.log.open[decision.number] = decision
                self.log.decisions.remove(decision)

    def play(self, placed: Iterable[_Placed]) -> Iterator[Reply]:
        for reply in super().play(self._read_ahead(placed)):
            self._on_reply(reply)
            yield reply

    def blocks_of(self, decision: Decision) -> RequestBlocks | None:
        """What each pod had of the request's prompt when it came."""
        return self._blocks_then.get(decision.number)

    def _keep_blocks(self, decision: Decision, prompt: Prompt) -> None:
        ranks = self.publishers.ranks()
        targets = [rank.target for rank in ranks if rank.target.model == decision.model]
        self._blocks_then[decision.number] = blocks_of_request(
            self.publishers.indexer, prompt, targets, decision.pod, self.now
        )
        if len(self._blocks_then) > KEPT_DECISIONS:
            self._blocks_then.popitem(last=False)

    def _read_ahead(self, placed: Iterable[_Placed]) -> Iterator[_Placed]:
        ahead: deque[tuple[_Placed, int, bool]] = deque()  # with its size, and if it is a request
        total, is_recorded = 0, False

        def take() -> _Placed:
            nonlocal total
            first, size, is_request = ahead.popleft()
            total -= size
            self._requests_ahead -= is_request
            return first

        for place, record in placed:
            self.latest = max(self.latest, record.t)
            is_recorded |= isinstance(record, records.StartRecord)
            is_request = False
            if isinstance(record, QueryRecord):
                record.tokens = array("I", record.tokens)  # a ninth of a list's size
                is_request = record.routed is not None or not is_recorded
            ahead.append(((place, record), size := _size_of(record), is_request))
            total += size
            self._requests_ahead += is_request
            while self._requests_ahead > KEPT_DECISIONS or total > MAX_BYTES_AHEAD:
                yield take()
        while ahead:
            yield take()


def _size_of(record: Record) -> int:
    match record:
        case QueryRecord():
            return RECORD_BYTES + 4 * len(record.tokens) + len(record.cache_salt or "")
        case records.BatchRecord() | records.TierBatchRecord():
            return RECORD_BYTES + len(record.payload)
        case records.SnapshotRecord():
            return RECORD_BYTES + len(record.data)
    return RECORD_BYTES
