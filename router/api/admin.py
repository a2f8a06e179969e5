"""The routes under /kv/v1."""

import logging
import time

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from ...config import PodConfig
from ...indexer.core import snapshot
from ..fleet.fleet import await_first_probes, scored
from ..net.bodies import read_body
from ..net.errors import ApiError
from ..proxy.intake import context_of, reply_tokens_in
from ..rendering.prompt import Api
from ..routing.scores import blocks_reply, score_reply
from .rest import Admin, Guarded, Json, guarded, json_body, validated
from .score_body import adapter_beside_text, api_of, prompt_from_tokens

log = logging.getLogger(__name__)

routes = APIRouter(prefix="/kv/v1")


@routes.post("/score", openapi_extra=json_body({"model": "m", "tokens": [1, 2, 3]}))
async def score(
    request: Request,
    gateway: Guarded,
    api: Api | None = None,
    explain: bool = False,
    blocks: bool = False,
) -> Response:
    """The best pod for `tokens`, or for a forwarded route's body, and every pod with a hit."""
    body = await read_body(request, gateway.settings.max_body_bytes, None if api else "tokens")
    candidates = await gateway.fleet.serving(body.fields.get("model"))
    unscored = {}
    if "tokens" in body.fields and api is None:
        prompts = [prompt_from_tokens(body.fields, candidates.lora_name)]
    else:
        api, keys = api or api_of(body.fields), gateway.fleet.authorization_for
        if lora_name := adapter_beside_text(body.fields):
            candidates = candidates._replace(lora_name=lora_name)
        rendering = await gateway.renderer.render(body, api, candidates, keys)
        if rendering.error and rendering.error.reason == "invalid":
            raise ApiError(400, str(rendering.error))
        prompts = list(rendering.prompts)
        unscored = {"unscored": str(rendering.error)} if rendering.error else {}

    roster, now = gateway.fleet.roster(candidates.name), time.monotonic()
    quote = gateway.policy.quote(roster.targets, prompts, now)
    context = context_of(prompts, reply_tokens_in(body.fields))
    usable = roster.scored if context <= roster.least_context else scored(roster.pods, now, context)
    reply = score_reply(quote, usable.__contains__, prompts if explain else None)
    if blocks:
        reply["blocks"] = blocks_reply(gateway.index, quote)
    gateway.monitor.record_queries("score", candidates.pods[0].model or "", prompts)
    return Json(reply | unscored)


async def plain_score(request: Request) -> Response:
    """`score`, for a request with no query."""
    return await score(request, await guarded(request))


@routes.get("/status")
async def status(gateway: Guarded) -> Response:
    """How many requests are held, how prompts' tokens have been found, and any recording."""
    return Json(gateway.describe())


@routes.get("/decisions")
async def decisions(gateway: Guarded) -> Response:
    """Where the last requests went and why, the newest first."""
    newest_first = reversed(gateway.monitor.activity.decisions)
    return Json({"decisions": [decision.describe() for decision in newest_first]})


@routes.get("/history")
async def history(gateway: Guarded) -> Response:
    """Hits and times to first token: of the last ten minutes, or of a whole replayed log."""
    return Json(gateway.history())


@routes.get("/snapshot")
async def index_snapshot(gateway: Admin) -> Response:
    """The whole index, for a replica that starts with `--peer`."""
    pieces = snapshot.encode(gateway.index.seed, gateway.fleet.subscriber.saved_pods())
    return StreamingResponse(pieces, media_type="application/octet-stream")


@routes.get("/pods")
async def list_pods(gateway: Guarded) -> Response:
    """Every pod, once for each data-parallel rank."""
    return Json({"pods": gateway.fleet.describe()})


@routes.post("/pods", status_code=201, openapi_extra=json_body({"url": "http://127.0.0.1:8001"}))
async def add_pod(request: Request, gateway: Admin) -> Response:
    """Add a pod, given as in the settings."""
    gateway.check_is_live()
    body = await read_body(request, gateway.settings.max_body_bytes)
    pod = gateway.fleet.add(validated(PodConfig, body.fields))
    await await_first_probes([pod])
    return Json({"pods": gateway.fleet.describe([pod])}, 201)


@routes.delete("/pods/{name:path}", status_code=204)
async def remove_pod(name: str, gateway: Admin) -> None:
    """Remove a pod and free its name. Its open streams finish."""
    gateway.check_is_live()
    gateway.fleet.remove(name)
    log.info("pod %s: removed", name)
