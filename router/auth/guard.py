"""Who may call /kv/v1. Scores reveal what others have asked, and a new pod gets their prompts."""

import secrets

from starlette.requests import Request

from ...config import addresses
from ..app.gateway import Gateway
from ..net.bodies import header
from ..net.errors import ApiError

_OF_A_PROXY = frozenset({b"forwarded", b"via", b"x-forwarded-for", b"x-real-ip"})


def check_access(gateway: Gateway, request: Request, *, always_needs_key: bool = False) -> None:
    """A proxy on this machine can pass for a local caller, so only reading is ever open."""
    if has_admin_key(gateway, request):
        return
    host, origin = header(request, b"host") or "", header(request, b"origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise ApiError(403, "another site's page may not call this without the admin key")
    settings = gateway.settings
    if always_needs_key or settings.admin_key or gateway.fleet.has_keys():
        raise _needs_key()
    # The Host header too, as a page can point its own name at 127.0.0.1.
    is_local = addresses.is_loopback(settings.host) and addresses.is_loopback(_name_in(host))
    if not (is_local and _OF_A_PROXY.isdisjoint(dict(request.scope["headers"]))):
        raise _needs_key()


def has_admin_key(gateway: Gateway, request: Request) -> bool:
    scheme, _, token = (header(request, b"authorization") or "").partition(" ")
    given = token.strip().encode("latin-1")
    return scheme.lower() == "bearer" and secrets.compare_digest(given, gateway.admin_key.encode())


def _needs_key() -> ApiError:
    where = "it is the setting `admin_key`, or else in the file that kvfold's log names"
    return ApiError(401, f"this needs the admin key as a bearer token; {where}", "invalid_api_key")


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
