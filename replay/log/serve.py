"""`kvfold replay --serve`: the gateway's read-only routes, at the moment where a replay stopped."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fastapi import Request, Response
from starlette.routing import Match

from ...config import PodConfig, Settings
from ...router.api.rest import Json
from ...router.app.app import create_app
from ...router.app.server import serving
from ...router.net.errors import ApiError
from .player import Player

# All other settings would make it act as a live gateway.
SERVING = (
    *("host", "port", "admin_key", "client_timeout_s", "tls_cert", "tls_key"),
    *("tokenizer", "chat_template", "models"),
)
_QUESTIONS = ("/kv/v1/score", "/kv/compat/query")


@asynccontextmanager
async def serving_replay(settings: Settings, player: Player) -> AsyncIterator[tuple[str, str]]:
    """Serve for the length of the block, which gets the URL and the admin key."""
    settings = Settings(**{key: getattr(settings, key) for key in SERVING})
    app = create_app(settings, player.publishers.indexer)

    @app.middleware("http")
    async def only_answer(request: Request, call: Callable[..., Awaitable[Response]]) -> Response:
        path, is_read = request.url.path, request.method in ("GET", "HEAD")
        is_change = path.startswith("/v1/responses") or not (is_read or path in _QUESTIONS)
        if is_change and any(each.matches(request.scope)[0] is Match.FULL for each in app.routes):
            said = "this is the replay of a log, which only answers questions"
            if path.startswith("/kv/compat/"):  # in Dynamo's shape
                return Json({"error": said}, 409)
            return ApiError(409, said, "replay").response(path)
        response = await call(request)
        is_history = path == "/kv/v1/history" and response.status_code == 200
        return Json(player.log.history(player.now)) if is_history else response

    async with serving(settings, app) as url:
        app.state.decisions = player.log
        app.state.reporter.optional["replay"] = lambda: {"t": player.now}
        for name, logged in player.publishers.pods.items():
            if ranks := [logged.ranks[rank].followed for rank in sorted(logged.ranks)]:
                config = PodConfig.model_construct(name=name, model=logged.model)
                app.state.fleet.add(config).set_engines(ranks)
        yield url, app.state.guard.admin_key
