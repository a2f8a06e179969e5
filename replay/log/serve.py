"""`kvfold replay --serve`: the gateway's read-only routes, at any moment of a log."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, FiniteFloat
from starlette.routing import Match

from ...config import Settings
from ...indexer.service.indexer import Indexer
from ...router.api.rest import GUARDED, Json, json_body, part, read_json, validated
from ...router.app.app import create_app
from ...router.app.parts import show_index
from ...router.app.server import serving
from ...router.net.errors import ApiError
from .timeline import Timeline

# All other settings would make it act as a live gateway.
SERVING = (
    *("host", "port", "admin_key", "client_timeout_s", "tls_cert", "tls_key"),
    *("tokenizer", "chat_template", "models"),
)
_QUESTIONS = ("/kv/v1/score", "/kv/compat/query", "/kv/v1/replay")

routes = APIRouter()


class _Seek(BaseModel):
    model_config = ConfigDict(strict=True)

    t: FiniteFloat


@routes.post(
    "/kv/v1/replay", status_code=202, dependencies=GUARDED, openapi_extra=json_body({"t": 30})
)
async def seek(request: Request, timeline: Annotated[Timeline, part("timeline")]) -> Response:
    """Show another moment of the log. `replay` in /kv/v1/status says when it has been reached."""
    timeline.seek(validated(_Seek, (await read_json(request)).fields).t)
    return Json(timeline.status(), 202)


@asynccontextmanager
async def serving_replay(settings: Settings, timeline: Timeline) -> AsyncIterator[tuple[str, str]]:
    """Serve for the length of the block, which gets the URL and the admin key."""
    settings = Settings(**{key: getattr(settings, key) for key in SERVING})
    app = create_app(settings, Indexer(settings))  # an empty one, until a moment is shown
    app.include_router(routes)

    @app.middleware("http")
    async def only_answer(request: Request, call: Callable[..., Awaitable[Response]]) -> Response:
        path, is_read = request.url.path, request.method in ("GET", "HEAD")
        is_change = path.startswith("/v1/responses") or not (is_read or path in _QUESTIONS)
        if is_change and any(each.matches(request.scope)[0] is Match.FULL for each in app.routes):
            said = "this is the replay of a log, which only answers questions"
            if path.startswith("/kv/compat/"):  # in Dynamo's shape
                return Json({"error": said}, 409)
            return ApiError(409, said, "replay").response(path)
        return await call(request)

    def show() -> None:
        state, publishers = app.state, timeline.player.publishers
        show_index(settings, state, publishers.indexer, (r.followed for r in publishers.ranks()))
        state.timeline, state.traffic = timeline, timeline.player
        state.snapshot = publishers.snapshot
        state.reporter.optional["replay"] = timeline.status

    async with serving(settings, app) as url:
        show()
        seeking = asyncio.create_task(timeline.run(show))
        try:
            yield url, app.state.guard.admin_key
        finally:
            seeking.cancel()
            await asyncio.wait([seeking])
