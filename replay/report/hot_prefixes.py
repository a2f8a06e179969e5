"""The prefixes that most requests share. Candidates are the places where prompts branch."""

import heapq
from typing import NamedTuple

from ..log.requests import RecordedRequest, Requests
from .findings import HotPrefix

LISTED = 10
CANDIDATES = 1000


class _Candidate(NamedTuple):
    requests: int
    tokens: int
    id: int
    hash: int
    model: str


class HotPrefixes:
    def __init__(self, requests: Requests) -> None:
        self._history = requests.history
        self._candidates: dict[int, _Candidate] = {}  # by id

    def add(self, request: RecordedRequest) -> None:
        for run in request.runs:
            block, length = request.ids[run.stop - 1], run.stop * request.block_size
            where = block, request.hashes[run.stop - 1], request.decision.model or ""
            self._candidates[block] = _Candidate(run.uses, length, *where)
        if len(self._candidates) > 2 * CANDIDATES:
            kept = heapq.nlargest(CANDIDATES, self._candidates.values())
            self._candidates = {each.id: each for each in kept}

    def found(self) -> list[HotPrefix]:
        counted = (  # later prompts may have passed through without branching
            each._replace(requests=max(each.requests, self._history.uses(each.hash, each.model)))
            for each in self._candidates.values()
        )
        hottest = heapq.nlargest(LISTED, counted)
        return [HotPrefix(each.id, each.tokens, each.requests) for each in hottest]
