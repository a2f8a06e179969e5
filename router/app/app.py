"""The FastAPI application."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config import Settings
from ...config.loading import describe_errors
from ...indexer.service.indexer import Indexer
from ...indexer.storage.snapshot_store import SnapshotStore
from ..api import (
    admin,
    dashboard,
    decisions,
    dynamo,
    inference,
    metrics,
    models,
    score,
    status,
    tenants,
)
from ..net import tls
from ..net.buffers import ALLOCATION, WHOLE_BODY, Allocation
from ..net.errors import ApiError
from .parts import running_parts

_HOT = {score.PATH: score.plain_score} | {
    path: partial(inference.relay, accepted) for path, accepted in inference.PROMPTED.items()
}


class _App(FastAPI):
    """The hot routes skip FastAPI's layers, which cost more than they do, unless one was added."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        if self.user_middleware:  # which may change the body
            scope.pop(WHOLE_BODY, None)
        if not (WHOLE_BODY in scope or ALLOCATION in scope):
            with Allocation(self.state.buffers) as scope[ALLOCATION]:
                return await self(scope, receive, send)
        is_plain = scope["method"] == "POST" and not (scope["query_string"] or self.user_middleware)
        if not (is_plain and (endpoint := _HOT.get(scope["path"]))):
            return await super().__call__(scope, receive, send)
        scope["app"] = self
        try:
            return await endpoint(scope, receive, send)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        except Exception as error:
            with suppress(RuntimeError):  # the server's refusal, if a reply has begun
                await (await _answer_error(Request(scope), error))(scope, receive, send)
            raise


def create_app(
    settings: Settings, indexer: Indexer | None = None, *, has_workers: bool = False
) -> FastAPI:
    """With an `indexer`, it serves that one's index, and subscribes to nothing."""
    trust, folder = tls.for_pods(settings), settings.state_dir
    store = SnapshotStore(folder, settings.snapshot_interval_s) if folder or settings.peer else None
    under_kv = score, admin, tenants, decisions, dynamo
    return _with_routes(
        (status, inference, models, *under_kv, metrics, dashboard),
        lifespan=lambda app: running_parts(
            settings, app.state, trust, store, indexer, has_workers=has_workers
        ),
    )


def create_worker_app(main: ASGIApp) -> FastAPI:
    """It has the routes that read prompts, and passes all others to `main`."""
    app = _with_routes((inference, score), openapi_url=None)
    app.mount("", main)
    return app


def _with_routes(modules: Iterable[ModuleType], **options: Any) -> FastAPI:
    # FastAPI's own pages take their scripts from the internet.
    app = _App(title="kvfold", version=version("kvfold"), docs_url=None, redoc_url=None, **options)
    app.state = SimpleNamespace()  # type: ignore[assignment]  # Starlette's is slow to read
    for each in modules:
        app.include_router(each.routes)
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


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
