"""Who may call /kv/v1. Scores reveal what others have asked, and a new pod gets their prompts."""

import secrets
from collections.abc import Callable
from functools import lru_cache

from starlette.requests import Request

from ...config import Settings, addresses
from ..net.bodies import header
from ..net.errors import ApiError

_OF_A_PROXY = frozenset({b"forwarded", b"via", b"x-forwarded-for", b"x-real-ip"})


class Guard:
    def __init__(self, settings: Settings, admin_key: str, has_keys: Callable[[], bool]) -> None:
        """`has_keys` tells whether any pod has an API key."""
        self.admin_key, self._has_keys = admin_key, has_keys
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.admin_key = settings.admin_key or self.admin_key
        has_secrets = settings.admin_key or settings.tenants
        self._may_be_open = not has_secrets and addresses.is_loopback(settings.host)

    def check(self, request: Request, *, always_needs_key: bool = False) -> None:
        """Raise `ApiError` unless the caller has the admin key, or is local and needs none.

        A proxy on this machine can pass for a local caller, so only reading is ever open.
        """
        headers = dict(reversed(request.scope["headers"]))  # the first of each name counts
        if b"authorization" in headers and self.has_admin_key(request):
            return
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2] != host:
            raise ApiError(403, "another site's page may not call this without the admin key")
        if always_needs_key or not self._may_be_open or self._has_keys():
            raise _needs_key()
        # The Host header counts too, as a page can point its own name at 127.0.0.1.
        if not (_OF_A_PROXY.isdisjoint(headers) and _is_local(host)):
            raise _needs_key()

    def has_admin_key(self, request: Request) -> bool:
        scheme, _, token = (header(request.scope, b"authorization") or "").partition(" ")
        given = token.strip().encode("latin-1")
        return scheme.lower() == "bearer" and secrets.compare_digest(given, self.admin_key.encode())


def _needs_key() -> ApiError:
    where = "it is the setting `admin_key`, or else in the file that kvfold's log names"
    return ApiError(401, f"this needs the admin key as a bearer token; {where}", "invalid_api_key")


@lru_cache(maxsize=16)
def _is_local(host: bytes) -> bool:
    text = host.decode("latin-1")
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    return addresses.is_loopback(name)
