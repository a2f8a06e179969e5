"""What `Proxy` hands to whoever carries a request's bytes, and what it needs from them."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from starlette.types import Scope

from ..engines.failures import Failure
from ..net.upstream import Headers
from ..rendering.renderer import Rendering
from ..routing.messages import Route, RouteRequest
from ..telemetry.decisions import Decision
from .response_reader import ResponseReader


@dataclass
class ProxiedRequest:
    """What is kept of a request while it is served."""

    scope: Scope
    decision: Decision
    routing: RouteRequest
    body: bytes = b""
    decode_body: bytes | None = None  # after a prefill elsewhere, what a decode pod gets instead
    is_body_dropped: bool = False
    rendering: Rendering = field(default_factory=Rendering)
    is_key_checked: bool = False
    refusing_pods: set[str] | None = None  # shared by all requests with the same key
    key_refused_by: list[str] = field(default_factory=list)  # in earlier attempts
    is_preflight: bool = False
    may_disaggregate: bool = False  # there are prefill pods, and they can take its kind
    waits_for_token: bool = False  # its stream's opening events are kept from the client until then
    response_id: object = None  # that the client has chosen
    received_at: float = 0.0

    def take_body(self, body: bytes) -> None:
        self.body, self.received_at = body, time.monotonic()

    def drop_body(self) -> None:
        """Free its memory, and do without a retry."""
        self.body, self.decode_body, self.is_body_dropped = b"", None, True


class Head(NamedTuple):
    """How a pod's response begins."""

    status: int  # 0 if none came
    failure: Failure | None = None
    is_final: bool = False  # the failure counts at once, and no other attempt may follow


class ClientLeft(Exception):
    pass


class Transport(Protocol):
    """kvfold's own HTTP relay, Envoy, or the call to a prefill pod."""

    async def open(self, request: ProxiedRequest) -> AbstractContextManager[None]:
        """Adapt the request, and return a block that ends quietly when the client leaves."""
        return nullcontext()

    async def send(self, request: ProxiedRequest, route: Route) -> Head:
        """Send the request to the pod, and wait until its response shows success or failure."""

    async def deliver(self, reader: ResponseReader, headers: Headers) -> None:
        """Pass that response on with those headers added. Raises `HttpError` if it breaks off."""

    def abort(self, failure: Failure, *, is_optional: bool) -> None:
        """End the attempt with that failure, if that is possible."""
        return

    def end_attempt(self) -> None:
        return
