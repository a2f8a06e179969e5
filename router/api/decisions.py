"""The routes under /kv/v1 that say what became of requests."""

import time
from itertools import islice
from typing import Annotated, Protocol

from fastapi import APIRouter, Response

from ...indexer.service.indexer import Indexer
from ..fleet.fleet import Fleet
from ..net.errors import ApiError
from ..routing.scores import RequestBlocks, blocks_of_request
from ..telemetry.counts import Counts
from ..telemetry.decisions import KEPT_DECISIONS, Decision, DecisionLog
from .rest import GUARDED, Json, part

routes = APIRouter(prefix="/kv/v1", dependencies=GUARDED)


class Traffic(Protocol):
    """A gateway's requests, or a replayed log's."""

    log: DecisionLog

    @property
    def now(self) -> float: ...

    def blocks_of(self, decision: Decision) -> RequestBlocks | None:
        """What each pod has of the request's prompt, or None if that is not known."""


class LiveTraffic:
    """It looks a prompt up only when asked, so it shows what the pods have by then."""

    def __init__(self, counts: Counts, fleet: Fleet, indexer: Indexer) -> None:
        self.log, self._prompts = counts.log, counts.prompts
        self._fleet, self._indexer = fleet, indexer

    @property
    def now(self) -> float:
        return time.time()

    def blocks_of(self, decision: Decision) -> RequestBlocks | None:
        if not (prompt := self._prompts.get(decision.number)):
            return None
        engines = self._fleet.serving(decision.model or "").engines
        return blocks_of_request(self._indexer, prompt, engines, decision.pod, self.now)


_Traffic = Annotated[Traffic, part("traffic")]


@routes.get("/decisions")
async def decisions(traffic: _Traffic) -> Response:
    """Where the last requests went and why, the newest first. Unfinished ones are under `open`."""
    finished, still_open = traffic.log.decisions, traffic.log.open.values()
    return Json(
        {
            "decisions": [each.describe() for each in reversed(finished)],
            "open": [each.describe() for each in islice(reversed(still_open), KEPT_DECISIONS)],
        }
    )


@routes.get("/decisions/{number}/blocks")
async def blocks(number: int, traffic: _Traffic) -> Response:
    """What each pod has of a listed request's prompt: now, or in a replay, when it came."""
    if not (decision := traffic.log.find(number)):
        raise ApiError(404, f"request number {number} is not among the last {KEPT_DECISIONS}")
    if not (found := traffic.blocks_of(decision)):
        raise ApiError(404, "its token ids were unknown, or are no longer kept")
    return Json(found)


@routes.get("/history")
async def history(traffic: _Traffic) -> Response:
    """Hits, failures and times to first token: of the last ten minutes, or of a replayed log."""
    return Json(traffic.log.history(traffic.now))
