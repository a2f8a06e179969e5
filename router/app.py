"""The FastAPI application, and its routes that answer for the whole fleet."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..config import Settings, describe_errors
from ..indexer import Keeper
from . import api, forwarded, proxy, tls
from .errors import ApiError
from .fleet import await_first_probes
from .gateway import Gateway

routes = APIRouter()


def create_app(settings: Settings) -> FastAPI:
    trust, folder = tls.for_pods(settings), settings.state_dir
    keeper = Keeper(folder, settings.snapshot_interval_s) if folder else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with proxy.open_session(trust) as kept, proxy.open_session(trust, False) as fresh:
            gateway = app.state.gateway = Gateway(settings, kept, fresh, keeper)
            try:
                await await_first_probes([gateway.fleet.add(pod) for pod in settings.pods])
                yield
            finally:
                await gateway.fleet.close()

    app = FastAPI(title="kvfold", version=version("kvfold"), lifespan=lifespan, redoc_url=None)
    for each in (forwarded.routes, routes, api.routes):
        app.include_router(each)
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


@routes.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    """The models and adapters of all pods that take traffic."""
    pods = api.gateway_of(request).fleet.pods.values()
    cards = {name: card for pod in pods if pod.config.url for name, card in pod.cards.items()}
    defaults = {"object": "model", "created": 0, "owned_by": "kvfold"}
    return {"object": "list", "data": [defaults | card.model_dump() for card in cards.values()]}


@routes.get("/health")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@routes.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """A pod is usable, and any tokenizer that the settings name is loaded. Else 503."""
    gateway = api.gateway_of(request)
    if not any(pod.healthy for pod in gateway.fleet.pods.values()):
        raise ApiError(503, "no pod is healthy; GET /kv/v1/pods says why", "not_ready")
    if reason := gateway.renderer.not_ready():
        raise ApiError(503, reason, "not_ready")
    return {"status": "ready"}


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return ApiError(400, describe_errors(error.errors())).response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "kvfold has failed; its log says how").response()
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
