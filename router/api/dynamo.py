"""The routes of Dynamo's standalone indexer, as of its 1.6.1, under /kv/compat.

An instance is a pod with no `url`, named `ID` in the default routing group and else `ID@GROUP`.
"""

from array import array
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from ...config import PodConfig
from ...config.fields import Endpoint, Name
from ...config.settings import MAX_DP_SIZE
from ...indexer import Hit, Prompt
from ...indexer.service.followed import FollowedPod
from ...indexer.service.indexer import Indexer
from ..fleet.fleet import Fleet
from ..fleet.pod import Pod
from ..net.errors import ApiError
from .rest import ADMIN, GUARDED, Json, TheFleet, TheGuard, json_body, part, read_json, validated
from .score import refuse_lookalikes

DEFAULT_GROUP = "default"
_Label = Annotated[str, Field(pattern=r"^[ -?A-~]{1,200}$")]
_Rank = Annotated[int, Field(ge=0, lt=MAX_DP_SIZE)]
_Route = Callable[..., Awaitable[Response]]

routes = APIRouter(prefix="/kv/compat", tags=["compat"])


class _Instance(BaseModel):
    instance_id: Annotated[int, Field(ge=0, lt=2**64, strict=True)] | _Label
    model_name: Name
    routing_group: _Label | None = None
    dp_rank: _Rank | None = None


class _Registration(_Instance):
    endpoint: Endpoint
    replay_endpoint: Endpoint | None = None


class _Query(BaseModel):
    model_name: Name
    token_ids: list[Annotated[int, Field(ge=0, lt=2**32, strict=True)]] = Field(fail_fast=True)
    routing_group: _Label | None = None
    lora_name: str | None = None
    cache_salt: str | None = None


def _with_plain_errors(route: _Route) -> _Route:
    @wraps(route)
    async def answer(**arguments: Any) -> Response:
        try:
            return await route(**arguments)
        except ApiError as error:
            return Json({"error": str(error)}, error.status)

    return answer


@routes.post(
    "/register",
    status_code=201,
    dependencies=ADMIN,
    openapi_extra=json_body({"instance_id": 1, "model_name": "m", "endpoint": "127.0.0.1:5557"}),
)
@_with_plain_errors
async def register(request: Request, fleet: TheFleet) -> Response:
    """Follow one rank of an instance. Its block size is learned, so `block_size` is not needed."""
    asked = validated(_Registration, (await read_json(request)).fields)
    name, rank = _name(asked.instance_id, asked.routing_group), asked.dp_rank or 0
    ends = {"events": asked.endpoint, "replay": asked.replay_endpoint}
    validated(PodConfig, {"model": asked.model_name, **ends})
    pod = fleet.pods.get(name)
    if pod and (not pod.pinned or pod.config.url or pod.model != asked.model_name):
        raise ApiError(409, f"there is already another pod named {name!r}")
    if pod and rank in pod.pinned:
        raise ApiError(409, f"instance {asked.instance_id} dp_rank {rank} already registered")
    pod = pod or fleet.add(PodConfig.model_construct(name=name, model=asked.model_name))
    pod.pin(rank, asked.endpoint, asked.replay_endpoint)
    return Json({"status": "ok"}, 201)


@routes.post(
    "/unregister",
    dependencies=ADMIN,
    openapi_extra=json_body({"instance_id": 1, "model_name": "m"}),
)
@_with_plain_errors
async def unregister(request: Request, fleet: TheFleet) -> Response:
    """With no `dp_rank`, all its ranks; with no `routing_group`, from every group."""
    asked = validated(_Instance, (await read_json(request)).fields)
    pods = [
        pod
        for pod in _serving(fleet, asked.model_name, asked.routing_group)
        if _id(pod.name) == str(asked.instance_id) and asked.dp_rank in (None, *pod.pinned)
    ]
    if not pods:
        raise ApiError(404, f"instance {asked.instance_id} not found")
    for pod in pods:
        if asked.dp_rank is None or len(pod.engines) == 1:
            fleet.remove(pod.name)
        else:
            pod.pin(asked.dp_rank, None)
    return Json({"status": "ok"})


@routes.post(
    "/query",
    dependencies=GUARDED,
    openapi_extra=json_body({"model_name": "m", "token_ids": [1, 2, 3]}),
)
@_with_plain_errors
async def query(
    request: Request, fleet: TheFleet, indexer: Annotated[Indexer, part("indexer")]
) -> Response:
    """Each uncordoned instance's hit. `scores` and `dp` are of the GPU; tiers are cumulative."""
    fields = (await read_json(request, "token_ids")).fields
    refuse_lookalikes(fields)
    ids = fields.get("token_ids")
    asked = validated(_Query, fields | {"token_ids": []} if isinstance(ids, array) else fields)
    group = asked.routing_group or DEFAULT_GROUP
    names = {pod.name for pod in _serving(fleet, asked.model_name, group)}
    if not names:
        raise ApiError(404, f"no indexer for model={asked.model_name[:200]} routing_group={group}")
    tokens = ids if isinstance(ids, array) else asked.token_ids
    by_instance: dict[str, list[Hit]] = {}
    for hit in indexer.lookup(asked.model_name, Prompt(tokens, asked.lora_name, asked.cache_salt)):
        if hit.pod.name in names and hit.pod.name not in fleet.cordoned:
            by_instance.setdefault(_id(hit.pod.name), []).append(hit)
    instances = {name: _matched(hits) for name, hits in by_instance.items()}
    scores = {name: matched["dp"] for name, matched in instances.items() if matched["dp"]}
    return Json({"scores": scores, "frequencies": [], "instances": instances})


@routes.get("/workers", dependencies=GUARDED)
async def workers(fleet: TheFleet) -> Response:
    """Every pod that has events."""
    return Json([_worker(pod) for pod in fleet.pods.values() if _publishers(pod)])


@routes.get("/health")
async def health(request: Request, fleet: TheFleet, guard: TheGuard) -> Response:
    if fleet.has_keys():
        guard.check(request)
    return Response()


def _name(instance_id: int | str, group: str | None) -> str:
    return str(instance_id) if group in (None, DEFAULT_GROUP) else f"{instance_id}@{group}"


def _id(name: str) -> str:
    return name.partition("@")[0]


def _group(name: str) -> str:
    return name.partition("@")[2] or DEFAULT_GROUP


def _serving(fleet: Fleet, model: str, group: str | None) -> list[Pod]:
    pods = fleet.serving(model).pods
    return [pod for pod in pods if pod.model == model and group in (None, _group(pod.name))]


def _matched(hits: list[Hit]) -> dict[str, Any]:
    gpu = {str(hit.pod.dp_rank): n for hit in hits if (n := hit.by_medium.get("GPU"))}
    cpu = max(hit.by_medium.get("GPU", 0) + hit.by_medium.get("CPU", 0) for hit in hits)
    longest = max(hit.hit_tokens for hit in hits)
    tiers = {"gpu": max(gpu.values(), default=0), "cpu": cpu, "disk": longest}
    return {"longest_matched": longest, **tiers, "dp": gpu}


def _publishers(pod: Pod) -> dict[int, FollowedPod]:
    return {rank: e.followed for rank, e in pod.engines.items() if e.followed.endpoints}


def _worker(pod: Pod) -> dict[str, Any]:
    name, by_rank = _id(pod.name), _publishers(pod)
    status = {rank: "active" if each.is_connected else "pending" for rank, each in by_rank.items()}
    events = {rank: each.endpoints.events for rank, each in by_rank.items() if each.endpoints}
    return {
        "instance_id": int(name) if name.isascii() and name.isdigit() and len(name) < 21 else name,
        "source": "zmq",
        "status": max(status.values()),
        "model_name": pod.model,
        "routing_group": _group(pod.name),
        "block_size": max(each.cache.block_size for each in by_rank.values() if each.cache),
        "endpoints": {str(rank): endpoint for rank, endpoint in events.items()},
        "listeners": {
            str(rank): {"endpoint": endpoint, "status": status[rank]}
            for rank, endpoint in events.items()
        },
    }
