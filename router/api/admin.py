"""The routes under /kv/v1 that show the gateway's state and change its pods."""

import logging
import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from ...config import PodConfig
from ...indexer.service.indexer import Indexer
from ..fleet.fleet import await_first_probes
from ..telemetry.decisions import DecisionLog
from .rest import ADMIN, GUARDED, Json, TheFleet, json_body, part, read_json, validated
from .status import TheReporter

log = logging.getLogger(__name__)

routes = APIRouter(prefix="/kv/v1")
_Decisions = Annotated[DecisionLog, part("decisions")]
_POD = json_body({"url": "http://127.0.0.1:8001"})


@routes.get("/status", dependencies=GUARDED)
async def status(reporter: TheReporter) -> Response:
    """How many requests are queued, how prompts' tokens have been found, and any recording."""
    return Json(reporter.status())


@routes.get("/decisions", dependencies=GUARDED)
async def decisions(recent: _Decisions) -> Response:
    """Where the last requests went and why, the newest first."""
    return Json({"decisions": [each.describe() for each in reversed(recent.decisions)]})


@routes.get("/history", dependencies=GUARDED)
async def history(recent: _Decisions) -> Response:
    """Hits and times to first token: of the last ten minutes, or of a whole replayed log."""
    return Json(recent.history(time.time()))


@routes.get("/snapshot", dependencies=ADMIN)
async def index_snapshot(indexer: Annotated[Indexer, part("indexer")]) -> Response:
    """The whole index, for a replica that starts with `--peer`."""
    return StreamingResponse(indexer.snapshot(), media_type="application/octet-stream")


@routes.get("/pods", dependencies=GUARDED)
async def list_pods(fleet: TheFleet) -> Response:
    """Every pod, once for each data-parallel rank."""
    return Json({"pods": fleet.status()})


@routes.post("/pods", status_code=201, dependencies=ADMIN, openapi_extra=_POD)
async def add_pod(request: Request, fleet: TheFleet) -> Response:
    """Add a pod, given as in the settings."""
    pod = fleet.add(validated(PodConfig, (await read_json(request)).fields))
    await await_first_probes([pod])
    return Json({"pods": [entry for entry in fleet.status() if entry.name == pod.name]}, 201)


@routes.delete("/pods/{name:path}", status_code=204, dependencies=ADMIN)
async def remove_pod(name: str, fleet: TheFleet) -> None:
    """Remove a pod and free its name. Its open streams finish."""
    fleet.remove(name)
    log.info("pod %s: removed", name)
