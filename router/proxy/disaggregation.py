"""The call to a prefill pod, whose `kv_transfer_params` let a decode pod fetch the blocks."""

import asyncio
import contextlib
import json

import msgspec

from ..engines.failures import Failure, failure_of
from ..net import relay
from ..net.bodies import INLINE_BYTES
from ..net.body_edits import with_transfer_params
from ..net.upstream import ConnectionPool, Headers, HttpError, OutOfResources, Unreachable
from ..routing.messages import Route
from .response_reader import ResponseReader
from .transport import Head, ProxiedRequest, Transport

MAX_REPLY_BYTES = 64 << 20  # it may list the prompt's tokens
_NOT_IN_A_PREFILL = ("stream_options", "min_tokens", "max_completion_tokens", "background")


class _Prefilled(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


async def prefill_body(request: ProxiedRequest) -> bytes | None:
    """The request, rewritten to end after its prefill. None if it is nested too deeply for that."""
    with contextlib.suppress(RecursionError):  # it only just passed, with less on the stack
        is_small = len(request.body) < INLINE_BYTES
        return _rewritten(request) if is_small else await asyncio.to_thread(_rewritten, request)
    return None


class PrefillCall(Transport):
    """Sets the request's `decode_body` if it succeeds. The client sees nothing of it."""

    _deadline: asyncio.Timeout | None = None
    _ended_for = Failure("timeout", "it did not answer")
    _page = b""

    def __init__(self, pool: ConnectionPool, timeout_s: float, body: bytes) -> None:
        self._pool, self._timeout_s, self._body = pool, timeout_s, body

    async def send(self, request: ProxiedRequest, route: Route) -> Head:
        scope, own = request.scope, (b"content-type", b"accept-encoding")
        changes = request.changed_headers | dict.fromkeys(own)
        headers = relay.headers_for_pod(scope, route.rank_header, changes)
        call = route.url, scope["path"], None, MAX_REPLY_BYTES, self._body, headers
        try:
            async with asyncio.timeout(self._timeout_s) as self._deadline:
                status, self._page = await self._pool.fetch(*call)
        except TimeoutError:
            return Head(0, self._ended_for)
        except OutOfResources:
            raise
        except HttpError as error:
            is_unreachable = isinstance(error, Unreachable)
            return Head(0, Failure("unreachable" if is_unreachable else "no_reply", str(error)))
        finally:
            self._deadline = None
        if status != 200:
            return Head(0, failure_of(status) or Failure("bad_request", f"it answered {status}"))
        try:
            params = bytes(msgspec.json.decode(self._page, type=_Prefilled).kv_transfer_params)
        except (msgspec.DecodeError, RecursionError):
            params = b""
        if not params.startswith(b"{"):
            lack = "it gave no kv_transfer_params; does it have a --kv-transfer-config?"
            return Head(0, Failure("handover", lack))
        request.decode_body = with_transfer_params(request.body, params)
        return Head(200)

    async def deliver(self, reader: ResponseReader, headers: Headers) -> None:
        reader.on_chunk(self._page)
        reader.usage.end()

    def abort(self, failure: Failure, *, is_optional: bool) -> None:
        if self._deadline and not self._deadline.expired():
            self._ended_for = failure
            self._deadline.reschedule(0)


def _rewritten(request: ProxiedRequest) -> bytes:
    fields = {k: v for k, v in json.loads(request.body).items() if k not in _NOT_IN_A_PREFILL}
    is_response = request.routing.api == "responses"
    fields |= {"max_output_tokens": 1, "store": False} if is_response else {"max_tokens": 1}
    fields |= {"stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    return json.dumps(fields).encode()
