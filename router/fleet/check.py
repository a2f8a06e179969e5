"""Asking one pod now whether it is up and whether it is idle, as probes may be seconds old."""

import msgspec

from ..engines.client import EngineClient, LocalError, NoAnswer, PodError
from ..engines.load import loads_by_rank, total_of
from ..net.upstream import ConnectionPool
from .pod import Pod


class PodCheck(msgspec.Struct):
    """The reply to GET /kv/v1/pods/{name}/check. Its counts are sums over the ranks."""

    cordoned: bool
    healthy: bool
    idle: bool
    in_flight: int
    shared_in_flight: int
    engine_requests: int | None  # by the pod's own metrics, which count background responses


async def check(pod: Pod, pool: ConnectionPool) -> PodCheck:
    client = EngineClient(pool, pod.address.url, pod.address.authorization)
    was_busy = any(_open_requests(pod))  # such a request may leave work that the page lacks
    is_up, may_hide_work, engine_requests = not pod.config.url, False, None
    try:
        if pod.config.url:
            await client.check_health()
            is_up = True
            if loads := loads_by_rank(await client.metrics(), len(pod.engines) or 1):
                engine_requests = total_of(loads.values()).requests
    except (NoAnswer, LocalError):
        may_hide_work = pod.healthy
    except PodError:  # it is down, or has no metrics
        pass
    own, shared = _open_requests(pod)
    is_idle = not (was_busy or own or shared or engine_requests or may_hide_work)
    engines = pod.engines.values()
    can_serve = all(each.is_present and not each.progress.is_stalled for each in engines)
    is_healthy = is_up and pod.healthy and can_serve
    return PodCheck(pod.is_cordoned, is_healthy, is_idle, own, shared, engine_requests)


def _open_requests(pod: Pod) -> tuple[int, int]:
    engines = pod.engines.values()
    return sum(each.in_flight for each in engines), sum(each.shared_requests for each in engines)
