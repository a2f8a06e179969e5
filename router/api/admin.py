"""The routes under /kv/v1 that show the gateway's state and change its pods."""

import logging
from collections.abc import Callable, Iterator
from typing import Annotated

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from ...config import PodConfig
from ..fleet.fleet import await_first_probes
from .rest import ADMIN, GUARDED, Json, TheFleet, json_body, part, read_json, validated
from .status import TheReporter

log = logging.getLogger(__name__)

routes = APIRouter(prefix="/kv/v1")
_Snapshot = Annotated[Callable[[], Iterator[bytes]], part("snapshot")]
_POD = json_body({"url": "http://127.0.0.1:8001"})


@routes.get("/status", dependencies=GUARDED)
async def status(reporter: TheReporter) -> Response:
    """How many requests are queued, how prompts' tokens have been found, and any recording."""
    return Json(reporter.status())


@routes.get("/snapshot", dependencies=ADMIN)
async def index_snapshot(snapshot: _Snapshot) -> Response:
    """The whole index, for a replica that starts with `--peer`."""
    return StreamingResponse(snapshot(), media_type="application/octet-stream")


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
