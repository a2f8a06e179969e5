"""The allow-list: only these routes reach a pod, which has administrative ones on the same port."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from .api import gateway_of, json_body
from .bodies import read_body, read_form
from .errors import ApiError
from .exchange import Exchange
from .gateway import Gateway
from .job import Job
from .prompt import Api

_HELLO = [{"role": "user", "content": "Hi"}]
BY_PREFIX: dict[Api, tuple[str, dict[str, Any]]] = {
    "chat": ("/v1/chat/completions", {"messages": _HELLO}),
    "completions": ("/v1/completions", {"prompt": "Once"}),
    "responses": ("/v1/responses", {"input": "Hi"}),
    "messages": ("/v1/messages", {"messages": _HELLO, "max_tokens": 64}),
}
BY_LOAD = (
    "/v1/embeddings",
    "/v2/embed",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/classify",
    "/pooling",
    "/v1/chat/completions/batch",
    "/v1/messages/count_tokens",
    "/cohere/v2/chat",
)
UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")

_APIS = {path: api for api, (path, _) in BY_PREFIX.items()}
_STORED = re.compile(r"GET /v1/responses/([\w-][\w.-]*)|POST /v1/responses/([\w-][\w.-]*)/cancel")

routes = APIRouter(tags=["forwarded"])


def job_maker(gateway: Gateway, request: Request) -> Callable[[], Awaitable[Job]]:
    """The same list, for a request that comes by another way than these routes."""
    method, path = request.scope["method"], request.scope["path"]
    if method == "POST" and path in _APIS:
        return partial(gateway.job_by_prefix, request, _APIS[path])
    if method == "POST" and path in (*BY_LOAD, *UPLOADS):
        return partial(gateway.job_by_load, request, read_form if path in UPLOADS else read_body)
    if stored := _STORED.fullmatch(f"{method} {path}"):
        return partial(gateway.job_for_home, request, stored[1] or stored[2])
    raise ApiError(404, f"Not Found: {method} {path[:200]}")


def _by_prefix(api: Api) -> Callable[[Request], Awaitable[Response]]:
    async def by_prefix(request: Request) -> Response:
        """Forwarded to the pod where it will start soonest."""
        gateway = gateway_of(request)
        return Exchange(gateway, partial(gateway.job_by_prefix, request, api))

    return by_prefix


async def by_load(request: Request) -> Response:
    """Forwarded to the least loaded pod of its model."""
    gateway = gateway_of(request)
    read = read_form if request.scope["path"] in UPLOADS else read_body
    return Exchange(gateway, partial(gateway.job_by_load, request, read))


HOT = {path: _by_prefix(api) for api, (path, _) in BY_PREFIX.items()}
for _path, _example in BY_PREFIX.values():
    routes.post(_path, openapi_extra=json_body({"model": "m", **_example}))(HOT[_path])
for _path in BY_LOAD:
    routes.post(_path, openapi_extra=json_body({"model": "m"}))(by_load)
for _path in UPLOADS:
    routes.post(_path)(by_load)


@routes.get("/v1/responses/{response_id}")
@routes.post("/v1/responses/{response_id}/cancel")
async def stored_response(request: Request, response_id: str) -> Response:
    """Forwarded to the pod that made this response."""
    if not response_id.strip("."):  # a proxy before the pod would take it for a step up the path
        raise ApiError(404, "there is no such response")
    gateway = gateway_of(request)
    return Exchange(gateway, partial(gateway.job_for_home, request, response_id))
