"""Handles one request's stream from Envoy, by the Gateway API Inference Extension's protocol.

The request's body comes here whole and goes back after the choice. The stream then stays open for
as long as the response lasts, and that is how long the request counts as load.
"""

import asyncio
import contextlib
import ipaddress
import socket
import time
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import unquote

import grpc
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope
from yarl import URL

from ....config import addresses
from ...auth.cors import Cors
from ...engines.failures import MAYBE_THE_CLIENTS, Failure, failure_of
from ...fleet.fleet import Fleet
from ...net.buffers import ALLOCATION, Allocation, Buffers
from ...net.errors import ApiError
from ...net.relay import OVERRIDE_PREFIX, RANK_HEADER
from ...net.upstream import Headers
from ...proxy.proxy import Proxy
from ...proxy.response_reader import ResponseReader
from ...proxy.transport import ClientLeft, Head, ProxiedRequest, Transport
from ...routing.messages import Route
from .. import models
from ..inference import accept
from . import extproc, extproc_pb2

DESTINATION = b"x-gateway-destination-endpoint"
BALANCER = b"envoy.lb"
PIECE_BYTES = 62_000  # some proxies take no more in one message
ADDRESS_TTL_S = 10.0


class Picker:
    def __init__(
        self,
        proxy: Proxy,
        fleet: Fleet,
        listing: models.ModelList,
        cors: Cors,
        buffers: Buffers,
        *,
        is_open: bool,
    ) -> None:
        """It `is_open` if other callers than the proxy may reach it."""
        self._is_open = is_open
        self._proxy, self._listing, self._cors, self._buffers = proxy, listing, cors, buffers
        self._addresses = _Addresses(fleet)

    async def process(self, _: object, stream: Any) -> None:
        envoy = _Envoy(stream, self._addresses, self._is_open)
        if not (first := await envoy.read()) or not first.HasField("request_headers"):
            return
        request = Request(scope := _scope(first), envoy.receive)
        try:
            envoy.begin(first)
            if scope["method"] == "GET" and f"{scope['path']}/".startswith(f"{models.PATH}/"):
                model = unquote(scope["path"][len(models.PATH) + 1 :])
                await envoy.answer(await self._listing.answer(request, model))
            else:
                with Allocation(self._buffers) as scope[ALLOCATION]:
                    await self._proxy.handle(request, accept(scope), envoy)
        except ApiError as error:
            await envoy.answer(await self._cors.refusal(error, scope))


class _Addresses:
    """Resolves pods' URLs to `ip:port`, the only form that Envoy takes."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._known: dict[str, str | None] = {}  # by URL
        self._until = 0.0

    async def of(self, url: str) -> str | None:
        if time.monotonic() > self._until:
            self._known, self._until = {}, time.monotonic() + ADDRESS_TTL_S
        if url not in (known := self._known):
            known[url] = await _resolve(URL(url))
        return known[url]

    async def pods_in(self, subset: set[str], model: str | None) -> frozenset[str]:
        """Return the names of the pods at those addresses. One with no port means a whole host."""
        found = {pod.name: await self.of(pod.address.url) for pod in self._fleet.usable(model)}
        hosts = {name: {at, at.rpartition(":")[0].strip("[]")} for name, at in found.items() if at}
        return frozenset(name for name, spellings in hosts.items() if spellings & subset)


async def _resolve(url: URL) -> str | None:
    host = url.raw_host or ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        except OSError:
            return None
        host = str(min(found)[4][0])  # IPv4 first
    return addresses.join(host, url.port)


class _Envoy(Transport):
    """The transport for one stream from Envoy. It can neither retry nor abort."""

    _request: ProxiedRequest

    def __init__(self, stream: Any, addresses: _Addresses, is_open: bool) -> None:
        self._stream, self._addresses, self._is_open = stream, addresses, is_open
        self._subset: list[str] | None = None
        self._has_body = self._has_trailers = False
        self.sees_reply = True  # Envoy sends the response's body, and needs it back
        self._is_picked_pod = True  # False if Envoy fell back on another pod than the one picked
        self._message: Any = None  # the first of the response

    def begin(self, first: Any) -> None:
        self._has_body = not first.request_headers.end_of_stream
        if first.HasField("protocol_config"):
            modes = first.protocol_config
            self.sees_reply = modes.response_body_mode != extproc.NO_BODY
            is_usable = modes.response_body_mode in (extproc.NO_BODY, extproc.FULL_DUPLEX)
            if not is_usable or modes.request_body_mode != extproc.FULL_DUPLEX:
                wanted = "FULL_DUPLEX_STREAMED, and response_body_mode that or NONE"
                raise ApiError(500, f"the picker needs ext_proc's request_body_mode {wanted}")

    async def open(self, request: ProxiedRequest) -> AbstractContextManager[None]:
        self._request, routing = request, request.routing
        routing.streams &= self.sees_reply  # else only events can show the prefill's end
        if self._subset is not None:
            allowed = await self._addresses.pods_in(set(self._subset), routing.model)
            routing.only_pods = (
                allowed if routing.only_pods is None else allowed & routing.only_pods
            )
        return contextlib.suppress(ClientLeft)

    async def send(self, request: ProxiedRequest, route: Route) -> Head:
        if self._is_open and request.tenant and route.authorization:  # as of a posted pod
            raise ApiError(500, "the picker gives out a pod's key only with `picker_ca` set")
        if not (address := await self._addresses.of(route.url)):
            raise ApiError(503, f"pod {route.pod}: its host has no address")
        await self._send_request(request, address.encode(), route)
        request.drop_body()  # Envoy has it now
        request.scope[ALLOCATION].complete(0)
        if not (message := await self.read()):
            raise ClientLeft
        self._message = message
        served = extproc.strings_in(message, BALANCER, DESTINATION + b"-served")
        self._is_picked_pod = not served or served == [address]
        text = dict(extproc.headers_in(message.response_headers)).get(b":status", b"200")
        failure = failure_of(status := int(text) if text.isdigit() else 502)
        if not self._is_picked_pod:
            return Head(status, Failure("no_reply", "the proxy used another pod"), is_final=True)
        is_checked_key = status in (401, 403) and request.is_key_checked
        is_clients_fault = failure and failure.kind in MAYBE_THE_CLIENTS and not is_checked_key
        return Head(status, None if is_clients_fault else failure, is_final=True)

    async def deliver(self, reader: ResponseReader, headers: Headers) -> None:
        message, has_ended = self._message, not self.sees_reply
        edit = self._request.reply_edit(reader.status)
        if self._is_picked_pod:
            reader.usage.feed(reader.status, b"")
            if not self.sees_reply:
                reader.skip_body()
        while message:
            if message.HasField("response_body"):
                chunk, has_ended = message.response_body.body, message.response_body.end_of_stream
                if self._is_picked_pod:
                    reader.on_chunk(chunk)
                if has_ended:
                    reader.usage.end()
                chunk = edit(chunk, has_ended) if edit else chunk
                await self._send_body("response_body", chunk, ends=has_ended)
            elif message.HasField("response_headers"):
                removed = [b"content-length"] if edit else []
                added = extproc.mutation(headers if self._is_picked_pod else (), removed)
                await self._write(response_headers={"response": {"header_mutation": added}})
            elif message.HasField("response_trailers"):
                reader.usage.end()
                if edit and (rest := edit(b"", True)):
                    await self._send_body("response_body", rest, ends=False)
                await self._write(response_trailers={})
            message = await self.read()
        if not has_ended:
            raise ClientLeft

    async def _send_request(self, request: ProxiedRequest, address: bytes, route: Route) -> None:
        rank = route.rank_header
        headers = [(DESTINATION, address)] + ([] if rank is None else [(RANK_HEADER, b"%d" % rank)])
        remove = [b"content-length"] * self._has_body + [RANK_HEADER] * (rank is None)
        remove += [name for name, _ in request.scope["headers"] if name.startswith(OVERRIDE_PREFIX)]
        # Envoy removes before it sets, so no second header of the same name is left.
        remove += request.changed_headers
        headers += [(k, v) for k, v in request.changed_headers.items() if v is not None]
        common = {"header_mutation": extproc.mutation(headers, remove), "clear_route_cache": True}
        metadata = extproc.struct({BALANCER: {DESTINATION: address}})
        await self._write(request_headers={"response": common}, dynamic_metadata=metadata)
        if self._has_body:
            body = request.body_for(route)
            await self._send_body("request_body", body, ends=not self._has_trailers)
        if self._has_trailers:
            await self._write(request_trailers={})

    async def receive(self) -> Message:
        """Return the next part of the request's body, as an ASGI message."""
        if not self._has_body:
            return {"type": "http.request"}
        if not (message := await self.read()):
            return {"type": "http.disconnect"}
        self._has_trailers = message.HasField("request_trailers")
        has_more = not (self._has_trailers or message.request_body.end_of_stream)
        return {"type": "http.request", "body": message.request_body.body, "more_body": has_more}

    async def read(self) -> Any:
        if (message := await self._stream.read()) is grpc.aio.EOF:
            return None
        if self._subset is None:
            hint = BALANCER + b".subset_hint", DESTINATION + b"-subset"
            self._subset = extproc.strings_in(message, *hint)
        return message

    async def _send_body(self, kind: str, body: bytes, *, ends: bool) -> None:
        for start in range(0, len(body) or 1, PIECE_BYTES):
            stop = start + PIECE_BYTES
            piece = {"body": body[start:stop], "end_of_stream": ends and stop >= len(body)}
            await self._write(
                **{kind: {"response": {"body_mutation": {"streamed_response": piece}}}}
            )

    async def answer(self, response: Response) -> None:
        status, headers, body = response.status_code, response.raw_headers, bytes(response.body)
        added = extproc.mutation(each for each in headers if each[0] != b"content-length")
        await self._write(
            immediate_response={"status": {"code": status}, "headers": added, "body": body}
        )

    async def _write(self, **fields: Any) -> None:
        try:
            await self._stream.write(extproc_pb2.ProcessingResponse(**fields))
        except grpc.aio.BaseError:  # the client has left, and the stream's end is yet to be read
            raise asyncio.CancelledError from None


def _scope(first: Any) -> Scope:
    headers = extproc.headers_in(first.request_headers)
    pseudo = {key: value.decode("latin-1") for key, value in headers if key.startswith(b":")}
    return {
        "type": "http",
        "method": pseudo.get(b":method", ""),
        "path": pseudo.get(b":path", "").partition("?")[0],
        "headers": [each for each in headers if each[0] not in pseudo],
    }
