"""`kvfold drain` and `kvfold uncordon`."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from ..config import ConfigError
from .logs import printable
from .process import CHECK_FAILED

if TYPE_CHECKING:
    from .gateway_client import GatewayClient

LOCAL_URL = "http://127.0.0.1:8080"
POLL_S = 0.25
IDLE_S = 1.0  # an engine's metrics show a request only after its first step
_COUNTS = {
    "in_flight": "in flight",
    "shared_in_flight": "from other replicas",
    "engine_requests": "in its engine",
}

_Name = Annotated[str, Argument(metavar="NAME", help="The pod, as GET /kv/v1/pods names it.")]
_Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="URL", help="A gateway. Name each replica.", show_default=LOCAL_URL),
]
_Timeout = Annotated[float, Option(metavar="SECONDS", min=0, help="How long to wait.")]


def drain(
    name: _Name,
    urls: _Urls = None,
    timeout: _Timeout = 600,
    force: Annotated[
        bool, Option("--force", help="Even if it is the last pod, or a replica is not named.")
    ] = False,
) -> None:
    """Cordon a pod, so that it gets no new requests, and wait until it is idle."""
    asyncio.run(_drain(name, urls, timeout, force))


def uncordon(
    name: _Name,
    urls: _Urls = None,
    wait: Annotated[bool, Option("--wait", help="First wait until the pod is healthy.")] = False,
    timeout: _Timeout = 1800,
) -> None:
    """Give a drained pod requests again."""
    asyncio.run(_uncordon(name, urls, timeout if wait else None))


async def _drain(name: str, urls: list[str] | None, limit_s: float, force: bool) -> None:
    async with _clients(urls) as gateways:
        for gateway in gateways:  # before any is changed
            objection = await _objection(gateway, name, len(gateways))
            if objection and not force:
                _fail(f"{objection}, or give --force")
        for gateway in gateways:
            await gateway.set_cordon(name, True)
        print(printable(f"pod {name} is cordoned"), flush=True)
        await _wait(gateways, name, _why_busy, limit_s, IDLE_S)
        print(printable(f"pod {name} is idle"))


async def _uncordon(name: str, urls: list[str] | None, limit_s: float | None) -> None:
    async with _clients(urls) as gateways:
        if limit_s is not None:
            await _wait(gateways, name, _why_unfit, limit_s, may_be_absent=True)
        for gateway in gateways:
            await gateway.set_cordon(name, False)
        print(printable(f"pod {name} is uncordoned"))


@asynccontextmanager
async def _clients(urls: list[str] | None) -> AsyncIterator[list["GatewayClient"]]:
    import aiohttp

    from .gateway_client import GatewayClient

    async with aiohttp.ClientSession() as http:
        clients = (GatewayClient(http, url) for url in urls or [LOCAL_URL])
        yield list({client.url: client for client in clients}.values())


async def _objection(gateway: "GatewayClient", name: str, named: int) -> str | None:
    """Why draining the pod would fail requests, or None."""
    pods = (await gateway.get("pods"))["pods"]
    if not (ranks := [pod for pod in pods if pod["name"] == name]):
        raise ConfigError(f"{gateway.url} has no pod named {name!r}; GET /kv/v1/pods lists them")
    replicas = 1 + (await gateway.get("status")).get("replicas", {}).get("others", 0)
    if replicas > named:
        return f"there are {replicas} replicas, each with its own cordons; name each with --url"
    model = ranks[0]["model"]
    up = (pod for pod in pods if pod["healthy"] and pod["url"] and not pod["cordoned"])
    if {pod["name"] for pod in up if pod["model"] == model and pod["role"] != "prefill"} == {name}:
        return f"{name} is the last pod that serves {model!r}; bring up another"
    return None


async def _wait(
    gateways: list["GatewayClient"],
    name: str,
    obstacle_in: Callable[[Any], str | None],
    limit_s: float,
    steady_s: float = 0.0,
    *,
    may_be_absent: bool = False,
) -> None:
    """Return once no gateway's check of the pod has shown an obstacle for `steady_s`."""
    from .gateway_client import NoSuchPod, Unreachable

    async def ask(gateway: "GatewayClient") -> str | None:
        try:
            return obstacle_in(await gateway.check(name))
        except Unreachable as error:
            return str(error)
        except NoSuchPod:
            if not may_be_absent:
                raise
            return "it is not in the fleet"

    deadline, clear_since, said = time.monotonic() + limit_s, None, None
    while True:
        now, obstacles = time.monotonic(), [await ask(gateway) for gateway in gateways]
        if obstacle := next(filter(None, obstacles), None):
            if now >= deadline:
                _fail(f"gave up on pod {name} after {limit_s:g} s, and left its cordon: {obstacle}")
            if obstacle != said:
                print(printable(f"waiting: {obstacle}"), flush=True)
            clear_since, said = None, obstacle
        elif now >= (clear_since := clear_since or now) + steady_s:
            return
        await asyncio.sleep(POLL_S)


def _why_busy(check: Any) -> str | None:
    if not check["cordoned"]:
        _fail("the cordon is gone: it was lifted, or a gateway with no --state-dir restarted")
    counts = ", ".join(f"{check[key]} {where}" for key, where in _COUNTS.items() if check[key])
    return None if check["idle"] else counts or "it has yet to show that it is idle"


def _why_unfit(check: Any) -> str | None:
    return None if check["healthy"] else "it is not healthy"


def _fail(message: str) -> NoReturn:
    print("kvfold:", printable(message), file=sys.stderr)
    raise Exit(CHECK_FAILED)
