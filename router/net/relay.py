"""Passes a request to a pod and its reply back: exact bytes, unbuffered, with back-pressure."""

from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote

from starlette.types import Scope, Send

from .upstream import Connection, Headers
from .uvicorn_adapter import chunk_writer, send_in_one_write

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

HeaderChanges = dict[bytes, bytes | None]  # None removes the header
Edit = Callable[[bytes, bool], bytes]  # gets a chunk, and whether it is the last


def headers_for_pod(scope: Scope, dp_rank: int | None, changes: HeaderChanges) -> Headers:
    headers = _without(scope["headers"], _NOT_TO_THE_POD)
    headers = [header for header in headers if not header[0].startswith(OVERRIDE_PREFIX)]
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


async def relay_reply(
    pod: Connection,
    chunk: bytes,
    send: Send,
    more_headers: Headers,
    on_chunk: Callable[[bytes], None],
    edit: Edit | None = None,
) -> None:
    """Send the pod's reply to the client, starting with the `chunk` that was already read.

    `on_chunk` sees each chunk before `edit` and the client do. Raises `upstream.HttpError`.
    """
    headers = _without(pod.headers, _NOT_TO_THE_CLIENT) + more_headers
    is_whole = pod.is_whole
    if chunk:
        on_chunk(chunk)
    if edit:
        headers = [header for header in headers if header[0] != b"content-length"]
    elif is_whole and pod.status == 200 and send_in_one_write(send, headers, chunk):
        return
    await send({"type": "http.response.start", "status": pod.status, "headers": headers})
    while True:
        if edit:
            chunk = edit(chunk, is_whole)
        if chunk or is_whole:
            await send({"type": "http.response.body", "body": chunk, "more_body": not is_whole})
        if is_whole:
            return
        if not pod.has_data():
            await pod.wait_for_data(chunk_writer(send, on_chunk, edit))
        chunk, is_whole = pod.take(), pod.is_whole
        if chunk:
            on_chunk(chunk)


@lru_cache(maxsize=2048)
def quoted(text: str, safe: str) -> bytes:
    return quote(text, safe).encode()


def _without(headers: Headers, names: frozenset[bytes]) -> Headers:
    """Return the headers without `names`, nor those that `connection` names. All are lowercase."""
    for name, value in headers:
        if name == b"connection" and value.lower() != b"keep-alive":
            names = names.union(value.lower().replace(b" ", b"").split(b","))
    return [header for header in headers if header[0] not in names]
