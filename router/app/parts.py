"""Building the gateway's parts, and giving each the ones that it calls."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from operator import attrgetter

from starlette.datastructures import State

from ...config import PodConfig, Settings
from ...decoder.log_file import LogFile
from ...indexer.events.subscriber import Subscriber
from ...indexer.service.followed import FollowedPod
from ...indexer.service.indexer import Indexer
from ...indexer.storage.recorder import Recorder
from ...indexer.storage.snapshot_store import SnapshotStore
from ..api.decisions import LiveTraffic
from ..api.models import ModelList
from ..api.status import StatusReporter
from ..auth.admin_key import admin_key_for
from ..auth.client_keys import ClientKeys
from ..auth.cors import Cors
from ..auth.guard import Guard
from ..fleet.fleet import Fleet, await_first_probes
from ..fleet.prober import Prober
from ..fleet.response_owners import ResponseOwners
from ..net.buffers import Buffers
from ..net.upstream import ConnectionPool
from ..proxy.admission import Admission
from ..proxy.disaggregation import PrefillCall
from ..proxy.editing import Editor
from ..proxy.intake import Intake
from ..proxy.proxy import Proxy
from ..rendering.renderer import Renderer
from ..routing.router import Router
from ..telemetry.counts import Counts
from ..telemetry.telemetry import Telemetry
from ..tenants.aliases import Aliases
from ..tenants.quotas import Quotas
from ..tenants.salt_support import SaltSupport
from ..tenants.tenants import Tenants
from . import optional
from .reload import Configurable, Reloader
from .tracing import tracing


@asynccontextmanager
async def running_parts(
    settings: Settings,
    state: State,
    trust: ssl.SSLContext,
    store: SnapshotStore | None,
    indexer: Indexer | None = None,
) -> AsyncIterator[None]:
    """Run the parts for the length of the block. Routes find theirs in `state`, by name.

    Enter it only once the port is ours, since opening a recording moves the last one aside.
    """
    admin_key = admin_key_for(settings)
    if store and settings.peer:
        from .peers import fetch_snapshot

        store.start_from(await fetch_snapshot(settings, admin_key, trust))
    async with AsyncExitStack() as stack:
        pool, subscriber = stack.enter_context(closing(ConnectionPool(trust))), None
        if indexer is None:
            file = LogFile(settings.record, settings.record_keep) if settings.record else None
            recorder = Recorder(file, settings.record_max_bytes) if file else None
            indexer = Indexer(settings, subscriber := Subscriber(), store, recorder)
        stack.push_async_callback(asyncio.to_thread, indexer.close)
        renderer = stack.enter_context(closing(Renderer(settings, pool)))
        stack.push_async_callback((prober := Prober(pool, renderer.prepare)).close)
        fleet = Fleet(indexer, prober, settings.pod_api_key)
        counts, owners = Counts(settings), ResponseOwners(fleet.pods, pool)
        router = Router(settings, fleet, indexer, counts=counts)
        keys, cors = stack.enter_context(closing(ClientKeys(fleet, pool))), Cors(fleet, pool)
        guard = Guard(settings, admin_key, fleet.has_keys)
        telemetry = Telemetry(settings, counts, await stack.enter_async_context(tracing()))
        tenants, aliases, quotas = Tenants(settings, admin_key), Aliases(settings), Quotas()
        admission = Admission(tenants, aliases, quotas, SaltSupport(pool), owners)
        editor = Editor(aliases, fleet, owners)
        intake = Intake(settings, fleet, keys, admission, editor, renderer, owners)

        def prefill_call(body: bytes) -> PrefillCall:
            return PrefillCall(pool, state.reply_timeout_s, body)

        state.proxy = Proxy(intake, router, renderer, owners, prefill_call, telemetry)
        state.indexer, state.fleet, state.router, state.renderer = indexer, fleet, router, renderer
        state.guard, state.cors = guard, cors
        state.tenants, state.aliases, state.quotas = tenants, aliases, quotas
        state.models = ModelList(fleet, keys, guard, cors, tenants, aliases)
        state.traffic, state.metrics = LiveTraffic(counts, fleet, indexer), counts.metrics
        state.snapshot = indexer.snapshot
        state.reporter = StatusReporter(router, renderer, indexer)
        state.pool = pool
        state.buffers = Buffers(settings.room_for_bodies(), settings.client_timeout_s)
        state.max_body_bytes = settings.max_body_bytes
        state.reply_timeout_s = settings.reply_timeout_s
        reloaded: list[Configurable] = [router, counts, intake, guard, telemetry, tenants, aliases]
        state.reloader = Reloader(settings, state, reloaded)

        await await_first_probes([fleet.add(pod) for pod in settings.pods])
        await optional.start(settings, state, subscriber, owners, stack)
        yield


def show_index(
    settings: Settings, state: State, indexer: Indexer, ranks: Iterable[FollowedPod]
) -> None:
    """Have the routes answer from another index, whose pods have no `url`, as a replay's do."""
    fleet, by_pod = Fleet(indexer), defaultdict[str, list[FollowedPod]](list)
    for rank in ranks:
        by_pod[rank.name].append(rank)
    for name, followed in by_pod.items():
        pod = fleet.add(PodConfig.model_construct(name=name, model=followed[0].model))
        pod.set_engines(sorted(followed, key=attrgetter("dp_rank")))
        state.renderer.prepare(pod.model, pod.root)
    state.indexer, state.fleet, state.router = indexer, fleet, Router(settings, fleet, indexer)
    state.reporter = StatusReporter(state.router, state.renderer, indexer)
