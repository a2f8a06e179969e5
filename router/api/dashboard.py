"""The routes for watching a gateway that need no key: the dashboard's files, and /metrics."""

import asyncio
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from ..net.errors import ApiError
from .rest import gateway_of

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

routes = APIRouter()


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    """For Prometheus."""
    gateway = gateway_of(request)
    families = gateway.monitor.metrics.families(gateway)
    collector: Any = SimpleNamespace(collect=lambda: families)
    page = await asyncio.to_thread(generate_latest, collector)  # a large fleet's takes a while
    return Response(page, media_type="text/plain; version=0.0.4")


@routes.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def dashboard() -> Response:
    return await dashboard_file("index.html")


@routes.get("/dashboard/{name}", include_in_schema=False)
async def dashboard_file(name: str) -> Response:
    if name not in _files():
        raise ApiError(404, "the dashboard has no such file")
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _files() -> dict[str, bytes]:
    found = (files(__package__) / "static").iterdir()
    return {f.name: f.read_bytes() for f in found if f.name.rpartition(".")[2] in _TYPES}
