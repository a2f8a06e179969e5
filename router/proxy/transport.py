"""What `Proxy` hands to whoever carries a request's bytes, and what it needs from them."""

import json
import time
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import msgspec
from starlette.types import Scope

from ...decoder.tier_rates import PULL_FIELD
from ..engines.failures import Failure
from ..engines.models import PodAddress
from ..engines.stream_usage import UsageRemover
from ..net.bodies import header
from ..net.body_edits import with_transfer_params
from ..net.relay import Edit, HeaderChanges
from ..net.upstream import Headers
from ..rendering.prompt import Api
from ..rendering.renderer import Rendering
from ..routing.messages import Route, RouteRequest
from ..telemetry.decisions import Decision
from ..tenants.quotas import Reservation
from ..tenants.tenants import Tenant
from .response_reader import ResponseReader

if TYPE_CHECKING:
    from ..telemetry.tracing import RequestTrace


class Accepted(NamedTuple):
    """A request that the allow-list lets through."""

    kind: Literal["json", "form", "stored_response", "preflight"]
    path: str
    api: Api | None = None  # if it is routed by its prompt
    response_id: str = ""


class ProxiedRequest(msgspec.Struct, eq=False):
    """What is kept of a request while it is served."""

    scope: Scope
    decision: Decision
    routing: RouteRequest
    sees_reply: bool = True  # else its body goes to the client without passing through kvfold
    body: bytes = b""
    decode_body: bytes | None = None  # after a prefill elsewhere, what a decode pod gets instead
    is_body_dropped: bool = False
    rendering: Rendering = Rendering()
    is_key_checked: bool = False
    refusing_pods: set[str] | None = None  # shared by all requests with the same key
    key_refused_by: list[str] = []  # in earlier attempts
    is_preflight: bool = False
    may_disaggregate: bool = False  # there are prefill pods, and they can take its kind
    waits_for_token: bool = False  # its stream's opening events are kept from the client until then
    response_id: object = None  # that the client has chosen
    received_at: float = 0.0
    tenant: Tenant | None = None
    reservation: Reservation | None = None  # within its tenant's limits
    changed_headers: HeaderChanges = {}  # on the way to the pod
    counts_usage: bool = False
    hides_usage: bool = False  # kvfold has asked for it, and the client has not
    in_background: bool = False  # the pod goes on with it after its reply
    trace: "RequestTrace | None" = None

    def take_body(self, body: bytes) -> None:
        self.body, self.received_at = body, time.monotonic()

    def body_for(self, route: Route) -> bytes:
        if route.pull_from:
            return with_transfer_params(
                self.body, json.dumps({PULL_FIELD: route.pull_from}).encode()
            )
        return self.decode_body or self.body

    def authorization_for(self, pod: PodAddress) -> str | None:
        """The header for a call about this request. Only a tenant's borrows kvfold's own key."""
        return pod.authorization if self.tenant else header(self.scope, b"authorization")

    def reply_edit(self, status: int) -> Edit | None:
        return UsageRemover().edit if self.hides_usage and status == 200 else None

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

    sees_reply: bool = True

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
