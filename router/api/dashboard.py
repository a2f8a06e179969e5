"""The files of the dashboard and of /docs, which need no key."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from ..net.errors import ApiError

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

routes = APIRouter()


@routes.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def dashboard() -> Response:
    return await dashboard_file("index.html")


@routes.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
async def docs() -> Response:
    return await dashboard_file("docs.html")


@routes.get("/dashboard/{name}", include_in_schema=False)
async def dashboard_file(name: str) -> Response:
    if name not in _files():
        raise ApiError(404, "the dashboard has no such file")
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _files() -> dict[str, bytes]:
    found = (files(__package__) / "static").iterdir()
    return {f.name: f.read_bytes() for f in found if f.name.rpartition(".")[2] in _TYPES}
