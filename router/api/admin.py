"""The routes under /kv/v1 that show the gateway's state and change its pods."""

import logging
from collections.abc import Callable, Iterator
from typing import Annotated

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from ...config import PodConfig
from ..fleet.check import check
from ..fleet.fleet import Fleet, await_first_probes
from ..fleet.roster import Roster
from ..net.upstream import ConnectionPool
from .rest import ADMIN, GUARDED, Json, TheFleet, json_body, part, read_json, validated
from .status import TheReporter

log = logging.getLogger(__name__)

routes = APIRouter(prefix="/kv/v1")
_Snapshot = Annotated[Callable[[], Iterator[bytes]], part("snapshot")]
_Roster = Annotated[Roster, part("roster")]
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
async def add_pod(request: Request, fleet: TheFleet, roster: _Roster) -> Response:
    """Add a pod, given as in the settings."""
    pod = await roster.add(validated(PodConfig, (await read_json(request)).fields))
    await await_first_probes([pod])
    return Json(_entries_of(pod.name, fleet), 201)


@routes.delete("/pods/{name:path}", status_code=204, dependencies=ADMIN)
async def remove_pod(name: str, roster: _Roster) -> None:
    """Remove a pod and free its name. Its open streams finish."""
    await roster.remove(name)
    log.info("pod %s: removed", name)


@routes.post("/pods/{name:path}/cordon", dependencies=ADMIN)
async def cordon_pod(name: str, fleet: TheFleet, roster: _Roster) -> Response:
    """Give a pod no new requests. It keeps its open ones, its index and its stored responses."""
    await roster.set_cordon(name, True)
    return Json(_entries_of(name, fleet))


@routes.post("/pods/{name:path}/uncordon", dependencies=ADMIN)
async def uncordon_pod(name: str, fleet: TheFleet, roster: _Roster) -> Response:
    """Give a cordoned pod requests again."""
    await roster.set_cordon(name, False)
    return Json(_entries_of(name, fleet))


@routes.get("/pods/{name:path}/check", dependencies=GUARDED)
async def check_pod(
    name: str, fleet: TheFleet, pool: Annotated[ConnectionPool, part("pool")]
) -> Response:
    """Ask a pod now whether it is healthy, and whether it is idle."""
    return Json(await check(fleet.named(name), pool))


def _entries_of(name: str, fleet: Fleet) -> object:
    return {"pods": [entry for entry in fleet.status() if entry.name == name]}
