"""Who may call /kv/v1. Scores reveal what others have asked, and a new pod gets their prompts."""

import secrets

from starlette.requests import Request

from ..config import Settings, addresses
from .bodies import header
from .errors import ApiError


def check_access(settings: Settings, request: Request) -> None:
    host, origin = header(request, b"host") or "", header(request, b"origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise ApiError(403, "another site's page may not call /kv/v1")
    if settings.admin_key is not None:
        scheme, _, token = (header(request, b"authorization") or "").partition(" ")
        right = secrets.compare_digest(token.strip().encode("latin-1"), settings.admin_key.encode())
        if scheme.lower() != "bearer" or not right:
            raise ApiError(401, "/kv/v1 needs the `admin_key` as a bearer token", "invalid_api_key")
    # The Host header too, as a page can point its own name at 127.0.0.1.
    elif not (addresses.is_loopback(settings.host) and addresses.is_loopback(_name_in(host))):
        raise ApiError(403, "/kv/v1 is open only on loopback, unless `admin_key` is set")


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
