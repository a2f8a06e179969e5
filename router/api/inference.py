"""The allow-list: only these routes reach a pod, which has administrative ones on the same port."""

import re
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ..engines import native
from ..net.errors import ApiError
from ..proxy.forward import HttpRelay
from ..proxy.transport import Accepted
from ..rendering.prompt import Api
from .rest import json_body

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
    "/tokenize",
    "/detokenize",
)
UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")

NATIVE: dict[str, dict[str, Any]] = {
    native.VLLM: {"token_ids": [1, 2, 3], "sampling_params": {}},
    native.SGLANG: {"text": "Once"},
}

APIS = {path: api for api, (path, _) in BY_PREFIX.items()}
APIS |= dict.fromkeys(NATIVE, "completions")
PROMPTED = {path: Accepted("json", path, api) for path, api in APIS.items()}
# Envoy passes a path on as it came, so the picker takes only ids that nothing reads as more.
_STORED = re.compile(r"GET /v1/responses/([\w-][\w.-]*)|POST /v1/responses/([\w-][\w.-]*)/cancel")
_BROWSED = re.compile(r"/v1/models(//?[\w-][\w.:@-]*)*|/v1/responses/[\w-][\w.-]*(/cancel)?")

routes = APIRouter(tags=["forwarded"])


def accept(scope: Scope) -> Accepted:
    """What kind of request it is, whether it came here or through Envoy. Raises `ApiError`."""
    method, path = scope["method"], scope["path"].removeprefix(scope.get("root_path", ""))
    if method == "POST" and (path in APIS or path in (*BY_LOAD, *UPLOADS)):
        return Accepted("form" if path in UPLOADS else "json", path, APIS.get(path))
    if method == "OPTIONS" and (path in (*APIS, *BY_LOAD, *UPLOADS) or _BROWSED.fullmatch(path)):
        return Accepted("preflight", path)
    if stored := _STORED.fullmatch(f"{method} {path}"):
        return Accepted("stored_response", path, None, stored[1] or stored[2])
    raise ApiError(404, f"Not Found: {method} {path[:200]}")


async def relay(accepted: Accepted, scope: Scope, receive: Receive, send: Send) -> None:
    parts = scope["app"].state
    transport = HttpRelay(parts.pool, parts.reply_timeout_s, scope, receive, send)
    try:
        await parts.proxy.handle(Request(scope, receive), accepted, transport)
    except ApiError as error:
        await (await parts.cors.refusal(error, scope))(scope, receive, send)


class _Relayed(Response):
    """A response that a pod has yet to make."""

    def __init__(self, accepted: Accepted) -> None:
        self.background = None  # all else of a `Response` goes unused
        self._accepted = accepted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await relay(self._accepted, scope, receive, send)


async def forward(request: Request) -> Response:
    return _Relayed(accept(request.scope))


_BY_PREFIX = "Forwarded to the pod where it will start soonest"
_BY_LOAD = "Forwarded to the least loaded pod of its model"
for _path, _example in (*BY_PREFIX.values(), *NATIVE.items()):
    _body = json_body({"model": "m", **_example})
    routes.post(_path, summary=_BY_PREFIX, openapi_extra=_body)(forward)
for _path in BY_LOAD:
    routes.post(_path, summary=_BY_LOAD, openapi_extra=json_body({"model": "m"}))(forward)
for _path in UPLOADS:
    routes.post(_path, summary=_BY_LOAD)(forward)
for _path in (*APIS, *BY_LOAD, *UPLOADS, "/v1/models{rest:path}", "/v1/responses/{rest:path}"):
    routes.options(_path, include_in_schema=False)(forward)


@routes.get("/v1/responses/{response_id}")
@routes.post("/v1/responses/{response_id}/cancel")
async def stored_response(response_id: str) -> Response:
    """Forwarded to the pod that made this response."""
    if not response_id.strip("."):  # a proxy before the pod would take it for a step up the path
        raise ApiError(404, "there is no such response")
    return _Relayed(Accepted("stored_response", "", None, response_id))
