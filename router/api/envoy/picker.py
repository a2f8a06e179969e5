"""One request's stream from Envoy, by the Gateway API Inference Extension's picker protocol.

The request's body comes here whole and goes back after the choice. The stream then stays open for
as long as the response lasts, and that is how long the request counts as load.
"""

import asyncio
import contextlib
import ipaddress
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope
from yarl import URL

from ....config import addresses
from ...app.gateway import Gateway
from ...engines.failures import MAYBE_THE_CLIENTS, Failure, failure_of
from ...fleet.pod import Pod
from ...net.buffers import ROOM, Room
from ...net.errors import ApiError
from ...net.relay import OVERRIDE, RANK_HEADER
from ...proxy.disaggregation import prefill_elsewhere
from ...proxy.request import Job
from ...proxy.response_reader import Witness
from ...routing.router import Routing
from .. import models
from ..inference import job_maker
from . import extproc

DESTINATION = b"x-gateway-destination-endpoint"
BALANCER = b"envoy.lb"
PIECE_BYTES = 62_000  # some proxies take no more in one message
ADDRESS_TTL_S = 10.0


class Addresses:
    """Pods as `ip:port`, which is all that a proxy takes."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}  # by URL
        self._until = 0.0

    async def of(self, pods: list[Pod]) -> dict[Pod, str | None]:
        if time.monotonic() > self._until:
            self._known, self._until = {}, time.monotonic() + ADDRESS_TTL_S
        known = self._known
        for url in {pod.config.url for pod in pods if pod.config.url} - known.keys():
            known[url] = await _resolve(URL(url))
        return {pod: known.get(pod.config.url or "") for pod in pods}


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


class Pick:
    def __init__(self, gateway: Gateway, addresses: Addresses, stream: Any) -> None:
        self._gateway, self._addresses, self._stream = gateway, addresses, stream
        self._subset: list[str] | None = None
        self._has_body = self._has_trailers = False
        self._echoes = True  # the response's body

    async def run(self) -> None:
        if not (first := await self._read()) or not first.HasField("request_headers"):
            return
        scope, self._has_body = _scope(first), not first.request_headers.end_of_stream
        try:
            self._check_modes(first)
            request = Request(scope, self._receive)
            if scope["method"] == "GET" and f"{scope['path']}/".startswith(f"{models.PATH}/"):
                model = unquote(scope["path"][len(models.PATH) + 1 :])
                await self._answer(await models.answer(self._gateway, request, model))
            else:
                with Room(self._gateway.buffers) as scope[ROOM]:
                    await self._route(scope, job_maker(self._gateway, request))
        except ApiError as error:
            await self._answer(await self._gateway.refusal(error, scope))

    def _check_modes(self, first: Any) -> None:
        if first.HasField("protocol_config"):
            modes = first.protocol_config
            self._echoes = modes.response_body_mode != extproc.NO_BODY
            is_usable = modes.response_body_mode in (extproc.NO_BODY, extproc.FULL_DUPLEX)
            if not is_usable or modes.request_body_mode != extproc.FULL_DUPLEX:
                wanted = "FULL_DUPLEX_STREAMED, and response_body_mode that or NONE"
                raise ApiError(500, f"the picker needs ext_proc's request_body_mode {wanted}")

    async def _route(self, scope: Scope, prepare: Callable[[], Awaitable[Job]]) -> None:
        with Routing(self._gateway, self._gateway.monitor.begin(scope)) as routing:
            job = routing.job = await prepare()
            job.streams &= self._echoes  # else only events can show the prefill's end
            if self._subset is not None:
                routing.is_allowed = await self._in_subset(self._subset, job)
            if job.may_hand_over:
                await prefill_elsewhere(routing, scope)
            ticket = routing.ticket()
            try:
                offer = await routing.book(ticket)
                with contextlib.closing(Witness(routing, ticket, offer)) as witness:
                    pod = offer.target.owner
                    if not (address := (await self._addresses.of([pod]))[pod]):
                        raise ApiError(503, f"pod {pod.name}: its host has no address")
                    await self._send_request(address, witness, job, scope)
                    job.drop_body()  # the proxy has it now
                    scope[ROOM].complete(0)
                    witness.was_abandoned = True  # unless its response comes to an end
                    await self._follow_response(address, witness, job)
            finally:
                routing.finish(ticket)

    async def _in_subset(self, subset: list[str], job: Job) -> Callable[[Pod], bool]:
        """A member with no port stands for any on that host."""
        listed = set(subset)
        addresses = await self._addresses.of(self._gateway.fleet.usable(job.model))
        hosts = {
            pod: {at, at.rpartition(":")[0].strip("[]")} for pod, at in addresses.items() if at
        }
        return {pod for pod, names in hosts.items() if names & listed}.__contains__

    async def _send_request(self, address: str, witness: Witness, job: Job, scope: Scope) -> None:
        chosen, rank = address.encode(), witness.rank_header
        headers = [(DESTINATION, chosen)] + ([] if rank is None else [(RANK_HEADER, b"%d" % rank)])
        remove = [b"content-length"] * self._has_body + [RANK_HEADER] * (rank is None)
        remove += [name for name, _ in scope["headers"] if name.startswith(OVERRIDE)]
        common = {"header_mutation": extproc.mutation(headers, remove), "reroute": True}
        metadata = extproc.struct({BALANCER: {DESTINATION: chosen}})
        await self._write(request_headers={"response": common}, dynamic_metadata=metadata)
        if self._has_body:
            body = job.handed_over or job.body
            await self._send_body("request_body", body, ends=not self._has_trailers)
        if self._has_trailers:
            await self._write(request_trailers={})

    async def _follow_response(self, address: str, witness: Witness, job: Job) -> None:
        is_ours = True  # a proxy may fall back on another pod, which then says nothing of this one
        while message := await self._read():
            if message.HasField("response_body"):
                chunk, ends = message.response_body.body, message.response_body.end_of_stream
                if is_ours:
                    witness.on_chunk(chunk)
                if ends:
                    witness.usage.end()
                    witness.was_abandoned = False
                await self._send_body("response_body", chunk, ends=ends)
            elif message.HasField("response_headers"):
                served = extproc.strings_in(message, BALANCER, DESTINATION + b"-served")
                is_ours = not served or served == [address]
                headers = dict(extproc.headers_in(message.response_headers))
                _begin(witness, job, headers, is_ours=is_ours)
                if is_ours and not self._echoes:  # nothing more will be seen of it
                    witness.was_abandoned, witness.has_token = False, True
                added = extproc.mutation(witness.headers() if is_ours else ())
                await self._write(response_headers={"response": {"header_mutation": added}})
            elif message.HasField("response_trailers"):
                witness.usage.end()
                await self._write(response_trailers={})

    async def _receive(self) -> Message:
        """As ASGI gives a request's body."""
        if not self._has_body:
            return {"type": "http.request"}
        if not (message := await self._read()):
            return {"type": "http.disconnect"}
        self._has_trailers = message.HasField("request_trailers")
        has_more = not (self._has_trailers or message.request_body.end_of_stream)
        return {"type": "http.request", "body": message.request_body.body, "more_body": has_more}

    async def _read(self) -> Any:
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

    async def _answer(self, response: Response) -> None:
        status, headers, body = response.status_code, response.raw_headers, bytes(response.body)
        added = extproc.mutation(each for each in headers if each[0] != b"content-length")
        await self._write(
            immediate_response={"status": {"code": status}, "headers": added, "body": body}
        )

    async def _write(self, **fields: Any) -> None:
        try:
            await self._stream.write(extproc.Response(**fields))
        except grpc.aio.BaseError:  # the client has left, and the stream's end is yet to be read
            raise asyncio.CancelledError from None


def _begin(witness: Witness, job: Job, headers: dict[bytes, bytes], *, is_ours: bool) -> None:
    """The picker cannot retry, so a failure counts at once, unless it may be the client's."""
    text = headers.get(b":status", b"")
    witness.begin(status := int(text) if text.isdigit() else 502)
    failure = failure_of(status) if is_ours else Failure("no_reply", "the proxy used another pod")
    if is_ours:
        witness.usage.feed(status, b"")
    is_odd_key = status in (401, 403) and job.is_key_checked
    if failure and (is_odd_key or failure.kind not in MAYBE_THE_CLIENTS):
        witness.fail(failure)


def _scope(first: Any) -> Scope:
    headers = extproc.headers_in(first.request_headers)
    pseudo = {key: value.decode("latin-1") for key, value in headers if key.startswith(b":")}
    return {
        "type": "http",
        "method": pseudo.get(b":method", ""),
        "path": pseudo.get(b":path", "").partition("?")[0],
        "headers": [each for each in headers if each[0] not in pseudo],
    }
