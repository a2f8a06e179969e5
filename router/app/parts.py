"""Building the main process's parts, and giving each the ones that it calls."""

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
from ..fleet.fleet import Fleet, await_first_healthy, await_first_probes
from ..fleet.prober import Prober
from ..fleet.response_owners import ResponseOwners
from ..net.upstream import ConnectionPool
from ..rendering.renderer import Renderer
from ..routing.router import Router
from ..telemetry.counts import Counts
from ..tenants.quotas import Quotas
from . import optional
from .request_parts import Shared, add_request_parts


@asynccontextmanager
async def running_parts(
    settings: Settings,
    state: State,
    trust: ssl.SSLContext,
    store: SnapshotStore | None,
    indexer: Indexer | None = None,
    *,
    has_workers: bool = False,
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
        # Tokenizers take much memory, and beside workers only the picker needs them here.
        renders = not has_workers or settings.picker_port is not None
        named = (
            settings if renders else settings.model_copy(update={"tokenizer": None, "models": {}})
        )
        renderer = stack.enter_context(closing(Renderer(named, pool)))
        prober = Prober(pool, renderer.prepare if renders else lambda *_: None)
        stack.push_async_callback(prober.close)
        fleet, counts = Fleet(indexer, prober, settings.pod_api_key), Counts(settings)
        router = Router(settings, fleet, indexer, counts=counts)
        owners = ResponseOwners(fleet.pods, pool)
        shared = Shared(fleet, router, owners, Quotas(), counts)
        await add_request_parts(settings, state, stack, shared, pool, renderer, admin_key)
        callers = state.keys, state.guard, state.cors, state.tenants, state.aliases
        state.indexer, state.models = indexer, ModelList(fleet, *callers)
        state.traffic, state.metrics = LiveTraffic(counts, fleet, indexer), counts.metrics
        state.snapshot = indexer.snapshot
        state.reporter = StatusReporter(router, renderer, indexer)

        async def change_pods(old: Settings, new: Settings) -> None:
            state.indexer.set_weights(new.medium_weights)
            await state.fleet.replace(old.pods, new.pods, new.pod_api_key)
            await state.roster.give_up(pod.name for pod in new.pods)

        state.reloader.parts += [router, counts]
        state.reloader.follow_ups.append(change_pods)
        state.reloader.count_pods = lambda: len(fleet.pods)

        await await_first_probes([fleet.add(pod) for pod in settings.pods])
        await optional.start(settings, state, subscriber, owners, stack)
        await await_first_healthy(fleet.pods.values())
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
