"""Which tenant a request is from, and the values that keep tenants' caches and responses apart."""

import hashlib
import logging
import secrets
from dataclasses import dataclass, field
from functools import lru_cache

from blake3 import blake3

from ...config import Settings, TenantConfig
from ...config.tenants import key_hash
from ..net.errors import ApiError
from ..net.relay import KEY_HEADERS
from ..net.upstream import Headers

log = logging.getLogger(__name__)

_TAG_CHARS = 16  # at the end of a response's id


@dataclass(frozen=True)
class Tenant:
    name: str
    config: TenantConfig
    _cache_key: bytes = field(repr=False)  # equal for the tenants of one cache group

    def salt(self, own: object = None) -> str:
        """Return the `cache_salt` that pods see, for a request that has that one of its own.

        It is a hash of both, so no choice of its own gives a client another tenant's.
        """
        return blake3(ascii(own).encode(), key=self._cache_key).hexdigest(16)

    def may_use(self, model: object) -> bool:
        return self.config.models is None or model in self.config.models

    def new_response_id(self) -> str:
        """Return an id that says whose it is, so that no replica needs to remember that."""
        start = f"resp_{secrets.token_hex(16)}"
        return start + self._tag(start)

    def made(self, response_id: str) -> bool:
        return response_id[-_TAG_CHARS:] == self._tag(response_id[:-_TAG_CHARS])

    def _tag(self, start: str) -> str:
        """It needs no secret: only the gateway gives ids, and an id has one tag."""
        return blake3(ascii((self.name, start)).encode()).hexdigest(_TAG_CHARS // 2)


class Tenants:
    def __init__(self, settings: Settings, own_secret: str) -> None:
        """`own_secret` is used if the settings have none, and other machines do not share it."""
        self._own_secret = own_secret
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        secret = _secret_in(settings)
        if settings.tenants and not secret and (settings.valkey or settings.peer):
            log.warning("set the same `cache_secret` on all replicas, or they share no cache hits")
        self.by_name = {
            name: Tenant(name, config, _cache_key(secret or self._own_secret, name, config))
            for name, config in settings.tenants.items()
        }
        self._by_key = {key: each for each in self.by_name.values() for key in each.config.keys}
        self._header = settings.tenant_header.encode() if settings.tenant_header else None
        self.own_headers = (*KEY_HEADERS, *filter(None, [self._header]))  # which no pod sees

    def identify(self, headers: Headers) -> Tenant | None:
        """Return the request's tenant, or None if there are no tenants. Raises `ApiError`."""
        if not self.by_name:
            return None
        found: dict[str, Tenant] = {}
        for name, value in headers:
            if name == self._header:
                if not (tenant := self.by_name.get(value.strip().decode(errors="replace"))):
                    raise _refusal(f"the header {name.decode()} names no tenant")
                found[tenant.name] = tenant
            elif name in KEY_HEADERS and (tenant := self._with_key(name, value)):
                found[tenant.name] = tenant
        if len(found) > 1:
            raise _refusal("the request's headers are of more than one tenant")
        if not found:
            raise _refusal("the API key is missing or unknown; send a bearer token, or x-api-key")
        return found.popitem()[1]

    def _with_key(self, header: bytes, value: bytes) -> Tenant | None:
        """Only hashes are compared, so the time that it takes says nothing of a key."""
        if header == b"authorization":
            scheme, _, value = value.partition(b" ")
            if scheme.lower() != b"bearer":
                return None
        return self._by_key.get(key_hash(value.strip()))


def _refusal(message: str) -> ApiError:
    return ApiError(401, message, "invalid_api_key")


def _secret_in(settings: Settings) -> str | None:
    """A tenant's key is no secret. Clients from before there were tenants have the pods' own."""
    known = {key for config in settings.tenants.values() for key in config.keys}
    given = filter(None, (settings.cache_secret, settings.admin_key, settings.pod_api_key))
    return next((each for each in given if key_hash(each.encode()) not in known), None)


def _cache_key(secret: str, name: str, config: TenantConfig) -> bytes:
    owner = ("group", config.cache_group) if config.cache_group else ("tenant", name)
    return blake3(ascii(owner).encode(), key=_stretched(secret)).digest()


@lru_cache(maxsize=1)
def _stretched(secret: str) -> bytes:
    """A pod's error can quote a salt, which must not be a quick way to test guesses of a key."""
    return hashlib.pbkdf2_hmac("sha256", ascii(secret).encode(), b"kvfold cache salt", 100_000)
