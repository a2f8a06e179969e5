"""Passes a request on to a pod, and chooses the headers that go each way."""

from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote

from starlette.types import Scope

from ...cext.net.headers import without
from .upstream import Connection, Headers

RANK_HEADER = b"x-data-parallel-rank"
KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")
MAX_CACHED_PATH = 32  # every fixed route fits; a response's id is the client's, of any length
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
OVERRIDE_PREFIX = (
    b"x-override-"  # SGLang takes these for its own router's, and they overrule the body
)
_NOT_TO_THE_POD = _HOP_BY_HOP | {b"host", b"content-length", b"expect", RANK_HEADER}
_OURS = {b"x-kvfold-" + name for name in (b"pod", b"prefill-pod", b"hit-tokens", b"request-id")}
_NOT_TO_THE_CLIENT = _HOP_BY_HOP | {b"date", b"server"} | _OURS
_NOT_IF_EDITED = _NOT_TO_THE_CLIENT | {b"content-length"}

HeaderChanges = dict[bytes, bytes | None]  # None removes the header
Edit = Callable[[bytes, bool], bytes]  # gets a chunk, and whether it is the last


def headers_for_pod(scope: Scope, dp_rank: int | None, changes: HeaderChanges) -> Headers:
    headers = without(scope["headers"], _NOT_TO_THE_POD, OVERRIDE_PREFIX)
    if changes:
        headers = [header for header in headers if header[0] not in changes]
        headers += [(name, value) for name, value in changes.items() if value is not None]
    if dp_rank is not None:
        headers.append((RANK_HEADER, b"%d" % dp_rank))
    return headers


def send_request(pod: Connection, scope: Scope, headers: Headers, body: bytes) -> None:
    path = scope["path"]
    target = quoted(path, "/") if len(path) <= MAX_CACHED_PATH else quote(path).encode()
    if scope["query_string"]:
        target += b"?" + scope["query_string"]
    pod.request(scope["method"].encode(), target, headers, body)


def headers_for_client(pod: Connection, *, is_edited: bool) -> Headers:
    return without(pod.headers, _NOT_IF_EDITED if is_edited else _NOT_TO_THE_CLIENT)


@lru_cache(maxsize=2048)
def quoted(text: str, safe: str) -> bytes:
    return quote(text, safe).encode()
