"""The optional parts for more than one machine. Those here are imported only if settings ask."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from starlette.datastructures import State

from ...config import ConfigError, Settings
from ...indexer.events.subscriber import Subscriber
from ..fleet.fleet import FIRST_POD_WAIT_S, await_first_probes
from ..fleet.response_owners import ResponseOwners
from ..fleet.roster import Roster

log = logging.getLogger(__name__)

AFTER_A_BUG_S = 5.0


async def start(
    settings: Settings,
    parts: State,
    subscriber: Subscriber | None,
    owners: ResponseOwners,
    stack: contextlib.AsyncExitStack,
) -> None:
    """Start the parts that the settings ask for, until `stack` closes. Raises `ConfigError`."""
    fleet, reporter = parts.fleet, parts.reporter
    reporter.optional["reload"] = lambda: parts.reloader.status
    parts.roster = Roster(fleet, settings.state_dir)
    await await_first_probes(await parts.roster.restore())
    if settings.k8s_selector:
        from ..discovery.kubernetes import Discovery

        discovery = Discovery(settings, fleet)
        reporter.optional["kubernetes"] = discovery.status
        await stack.enter_async_context(_running(discovery.run))
        with contextlib.suppress(TimeoutError):  # or a restart's requests would find no pod
            await asyncio.wait_for(discovery.has_tried.wait(), FIRST_POD_WAIT_S)
        await await_first_probes(fleet.pods.values())
    if settings.events_listen and subscriber:
        from ..discovery.inbound import InboundPods

        inbound = InboundPods(fleet, subscriber, may_add=not settings.k8s_selector)
        bound = await inbound.listen(settings.events_listen)
        reporter.optional["events_listen"] = lambda: bound
        await stack.enter_async_context(_running(inbound.run))
    if settings.valkey:
        with _needing("valkey", "valkey"):
            from ..routing.replicas import Replicas
            from ..tenants.shared_quotas import SharedQuotas

        replicas = Replicas(settings.valkey, fleet, owners)
        reporter.optional["replicas"] = replicas.status
        await stack.enter_async_context(_running(replicas.run))
        parts.quotas.shared = quotas = SharedQuotas(replicas.connect)
        await stack.enter_async_context(_running(quotas.run))
    if settings.picker_port is not None:
        with _needing("envoy", "picker_port"):
            from ..api.envoy.picker import Picker
            from ..api.envoy.server import PickerServer

        picker = Picker(
            parts.proxy,
            fleet,
            parts.models,
            parts.cors,
            parts.buffers,
            is_open=settings.picker_is_open(),
        )
        server = PickerServer(settings, picker, reporter.not_started)
        port = await stack.enter_async_context(server.running())
        parts.reloader.steps.append(server.prepare)
        reporter.optional["picker_port"] = lambda: port


@contextlib.contextmanager
def _needing(extra: str, setting: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"`{setting}` needs the extra kvfold[{extra}]: {error}") from None


@contextlib.asynccontextmanager
async def _running(run: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    async def keep_running() -> None:
        while True:
            try:
                await run()
            except Exception:
                log.exception("%s has failed, and starts again", run.__qualname__)
            await asyncio.sleep(AFTER_A_BUG_S)

    task = asyncio.create_task(keep_running())
    try:
        yield
    finally:
        while task.cancel():  # on Python 3.11, a library's `wait_for` can swallow one
            await asyncio.wait([task], timeout=0.1)
