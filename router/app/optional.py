"""The optional parts for more than one machine. Those here are imported only if settings ask."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from ...config import ConfigError
from .gateway import Gateway

log = logging.getLogger(__name__)

AFTER_A_BUG_S = 5.0


@contextlib.asynccontextmanager
async def joined(gateway: Gateway) -> AsyncIterator[None]:
    """Raises `ConfigError` if a part cannot start."""
    settings = gateway.settings
    async with contextlib.AsyncExitStack() as stack:
        if settings.k8s_selector:
            from ..discovery.kubernetes import Discovery

            discovery = Discovery(settings, gateway.fleet)
            gateway.parts["kubernetes"] = discovery.describe
            await stack.enter_async_context(_running(discovery.run))
        if settings.events_listen:
            from ..discovery.inbound import InboundPods

            senders = InboundPods(gateway.fleet, may_add=not settings.k8s_selector)
            bound = await senders.listen(settings.events_listen)
            gateway.parts["events_listen"] = lambda: bound
            await stack.enter_async_context(_running(senders.run))
        if settings.valkey:
            with _needing("valkey", "valkey"):
                from ..routing.replicas import Replicas

            replicas = Replicas(settings.valkey, gateway)
            gateway.parts["replicas"] = replicas.describe
            await stack.enter_async_context(_running(replicas.run))
        if settings.picker_port is not None:
            with _needing("envoy", "picker_port"):
                from ..api.envoy.server import picking

            port = await stack.enter_async_context(picking(gateway))
            gateway.parts["picker_port"] = lambda: port
        yield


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
