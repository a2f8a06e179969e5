"""The FastAPI application. Only the routes listed here ever reach a pod."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..config import Settings, describe_errors
from ..indexer import Keeper
from . import api, proxy
from .errors import ApiError
from .fleet import await_first_probes
from .gateway import Gateway

routes = APIRouter()


def create_app(settings: Settings) -> FastAPI:
    folder = settings.state_dir
    keeper = Keeper(folder, settings.snapshot_interval_s) if folder else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with proxy.open_session() as session:
            gateway = app.state.gateway = Gateway(settings, session, keeper)
            try:
                await await_first_probes([gateway.fleet.add(pod) for pod in settings.pods])
                yield
            finally:
                await gateway.fleet.close()

    app = FastAPI(title="kvfold", version=version("kvfold"), lifespan=lifespan, redoc_url=None)
    app.include_router(routes)
    app.include_router(api.routes)
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _answer_error)
    return app


@routes.post(
    "/v1/chat/completions",
    openapi_extra=api.json_body({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}),
)
async def chat_completions(request: Request) -> Response:
    """Forwarded, unchanged, to the pod of least cost."""
    return await api.gateway_of(request).forward(request, "chat")


@routes.post("/v1/completions", openapi_extra=api.json_body({"model": "m", "prompt": "Once"}))
async def completions(request: Request) -> Response:
    """Forwarded, unchanged, to the pod of least cost."""
    return await api.gateway_of(request).forward(request, "completions")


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
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
