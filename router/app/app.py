"""The FastAPI application, and its routes that answer for the whole fleet."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ...config import Settings
from ...config.loading import describe_errors
from ...decoder.log_file import LogFile
from ...indexer.storage.recorder import Recorder
from ...indexer.storage.snapshot_store import SnapshotStore
from ..api import admin, dashboard, dynamo, inference, models
from ..api.rest import gateway_of
from ..auth.admin_key import admin_key_for
from ..fleet.eligibility import eligible
from ..fleet.fleet import await_first_probes
from ..net import tls
from ..net.buffers import ROOM, Room
from ..net.errors import ApiError
from ..net.upstream import Pool
from . import optional
from .gateway import Gateway

routes = APIRouter()
_HOT = dict.fromkeys(inference.APIS, inference.forward) | {"/kv/v1/score": admin.plain_score}


class _App(FastAPI):
    """The hot routes skip FastAPI's layers, which cost more than they do, unless one was added."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        with Room(self.state.gateway.buffers) as scope[ROOM]:
            return await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_plain = scope.get("method") == "POST" and not scope["query_string"]
        endpoint = _HOT.get(scope["path"]) if is_plain and not self.user_middleware else None
        if endpoint is None:
            return await super().__call__(scope, receive, send)
        scope["app"] = self
        request = Request(scope, receive)
        try:
            return await (await endpoint(request))(scope, receive, send)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        except Exception as error:
            with suppress(RuntimeError):  # the server's refusal, if a reply has begun
                await (await _answer_error(request, error))(scope, receive, send)
            raise


def create_app(
    settings: Settings, make_gateway: Callable[[Pool, str], Gateway] | None = None
) -> FastAPI:
    trust, folder = tls.for_pods(settings), settings.state_dir
    keeper = (
        SnapshotStore(folder, settings.snapshot_interval_s) if folder or settings.peer else None
    )

    def live_gateway(pool: Pool, admin_key: str) -> Gateway:
        """Only once the port is ours, since opening a recording moves the last one aside."""
        file = LogFile(settings.record, settings.record_keep) if settings.record else None
        recorder = Recorder(file, settings.record_max_bytes) if file else None
        return Gateway(settings, pool, admin_key, keeper, recorder)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        admin_key = admin_key_for(settings)
        if keeper and settings.peer:
            from .peers import fetch_snapshot

            keeper.start_from(await fetch_snapshot(settings, admin_key, trust))
        with closing(Pool(trust)) as pool:
            gateway = app.state.gateway = (make_gateway or live_gateway)(pool, admin_key)
            try:
                await await_first_probes([gateway.fleet.add(pod) for pod in settings.pods])
                async with optional.joined(gateway):
                    yield
            finally:
                gateway.client_keys.close()
                gateway.renderer.close()
                await gateway.fleet.close()

    app = _App(title="kvfold", version=version("kvfold"), lifespan=lifespan, redoc_url=None)
    app.include_router(routes)
    for each in (inference, models, admin, dynamo, dashboard):
        app.include_router(each.routes)
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


@routes.get("/health")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@routes.get("/ready")
async def ready(request: Request, needs_pod: bool = True) -> dict[str, str]:
    """A pod is usable, and any tokenizer that the settings name is loaded. Else 503."""
    gateway = gateway_of(request)
    pods = (pod for pod in gateway.fleet.pods.values() if not pod.only_prefills)
    if needs_pod and not eligible(pods, time.monotonic()):
        raise ApiError(503, "no pod is healthy; GET /kv/v1/pods says why", "not_ready")
    if reason := gateway.not_started():
        raise ApiError(503, reason, "not_ready")
    return {"status": "ready"}


async def _answer_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error.response(path)
    if isinstance(error, RequestValidationError):
        return ApiError(400, describe_errors(error.errors())).response(path)
    if not isinstance(error, HTTPException):
        return ApiError(500, "kvfold has failed; its log says how").response(path)
    message = f"{error.detail}: {request.method} {path}"
    response = ApiError(error.status_code, message).response(path)
    response.headers.update(error.headers or {})
    return response
