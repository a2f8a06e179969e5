"""The parts that carry requests. Each worker has its own, and so does the main process."""

from contextlib import AsyncExitStack, closing
from functools import partial
from typing import NamedTuple

from starlette.datastructures import State

from ...config import Settings
from ..auth.client_keys import ClientKeys
from ..auth.cors import Cors
from ..auth.guard import Guard
from ..fleet.interface import FleetView
from ..fleet.response_owners import Owners
from ..net import tls
from ..net.buffers import Buffers
from ..net.upstream import ConnectionPool
from ..proxy.admission import Admission
from ..proxy.disaggregation import PrefillCall
from ..proxy.editing import Editor
from ..proxy.intake import Intake
from ..proxy.proxy import Proxy
from ..rendering.renderer import Renderer
from ..routing.interface import Routing
from ..telemetry.telemetry import Counting, Telemetry
from ..tenants.aliases import Aliases
from ..tenants.quotas import Limiter
from ..tenants.salt_support import SaltSupport
from ..tenants.tenants import Tenants
from .reload import Reloader
from .tracing import tracing


class Shared(NamedTuple):
    """The parts that a gateway has only one of, or a worker's links to them."""

    fleet: FleetView
    router: Routing
    owners: Owners
    quotas: Limiter
    counts: Counting


async def add_request_parts(
    settings: Settings,
    state: State,
    stack: AsyncExitStack,
    shared: Shared,
    pool: ConnectionPool,
    renderer: Renderer,
    admin_key: str,
    *,
    workers: int = 1,
    first_number: int = 1,
) -> None:
    """Put them in `state`, with the shared ones and a `Reloader`, until `stack` closes."""
    fleet, router, owners, quotas, counts = shared
    for name, part in shared._asdict().items():
        setattr(state, name, part)
    state.pool, state.renderer = pool, renderer
    state.keys = keys = stack.enter_context(closing(ClientKeys(fleet, pool)))
    state.cors, state.guard = Cors(fleet, pool), Guard(settings, admin_key, fleet.has_keys)
    state.tenants, state.aliases = tenants, aliases = (
        Tenants(settings, admin_key),
        Aliases(settings),
    )
    tracer = await stack.enter_async_context(tracing())
    telemetry = Telemetry(settings, counts, tracer, first_number)
    admission = Admission(tenants, aliases, quotas, SaltSupport(pool), owners)
    editor = Editor(aliases, fleet, owners)
    intake = Intake(settings, fleet, keys, admission, editor, renderer, owners)

    def prefill_call(body: bytes) -> PrefillCall:
        return PrefillCall(pool, state.reply_timeout_s, body)

    def set_limits(new: Settings) -> None:
        state.max_body_bytes, state.reply_timeout_s = new.max_body_bytes, new.reply_timeout_s
        state.buffers.set_limits(new.room_for_bodies(workers), new.client_timeout_s)

    def prepare_trust(new: Settings) -> partial[None]:
        has_own = new.pod_ca or reloader.settings.pod_ca
        return partial(setattr, pool, "tls", tls.for_pods(new) if has_own else pool.tls)

    state.proxy = Proxy(intake, router, renderer, owners, prefill_call, telemetry)
    state.buffers = Buffers(settings.room_for_bodies(workers), settings.client_timeout_s)
    set_limits(settings)
    state.reloader = reloader = Reloader(settings)
    reloader.steps += [prepare_trust, lambda new: partial(set_limits, new)]
    reloader.parts += [intake, state.guard, telemetry, tenants, aliases]
