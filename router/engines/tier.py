"""Where a pod's cache tier publishes, and how fast it is, from the text of the pod's /metrics."""

import math
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple
from urllib.parse import urlsplit

from ...config import addresses
from ...config.addresses import Endpoints
from ...decoder.tier_rates import QUEUE_METRIC, RATE_METRIC, Rate, TierRates

_SAMPLE = re.compile(rb"\n(vllm:kvfold_tier_\w+)\{(.*)\} (\d+(?:\.\d+)?(?:e[+-]\d+)?)(?!\S)")
_LABEL = re.compile(r'\b(socket|host|medium|tier_namespace)="([\w.:*]{1,64})"', re.ASCII)
MAX_SAMPLES = 128  # a pod has three for each address that its tier has had, and six for its rates


class ForeignTier(Exception):
    """A pod names a tier on a host that is not its own."""


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


def tier_samples(page: bytes) -> list[Sample]:
    found = (each.groups() for each in islice(_SAMPLE.finditer(b"\n" + page), MAX_SAMPLES))
    return [
        Sample(name.decode(), dict(_LABEL.findall(labels.decode(errors="replace"))), float(value))
        for name, labels, value in found
        if math.isfinite(float(value))
    ]


def reported_tier(
    samples: list[Sample], url: str, own: Collection[Endpoints | None], node: str | None = None
) -> Endpoints | None:
    """The tier that the pod at `url` says it uses. It must be on a host that is already the pod's.

    Those are the hosts of its `url` and of its `own` events, and its `node`.
    """
    found = {
        socket: f"tcp://{addresses.join(_reachable(host, url, own, node), port)}"
        for socket, host, port in _ports(samples)
        if socket in Endpoints._fields
    }
    return Endpoints(found["events"], found.get("replay")) if "events" in found else None


def reported_rates(samples: list[Sample]) -> TierRates | None:
    """The rates of the pod's tier, and where other tiers pull from it.

    That may be any host: the gateway never connects to it, and a tier does so only if its own
    settings allow it.
    """
    of_rates = [each for each in samples if each.name == RATE_METRIC]
    if not of_rates:
        return None
    queues = {s.labels.get("medium"): s.value for s in samples if s.name == QUEUE_METRIC}
    rates = {
        medium: Rate(each.value, queues.get(medium, 0.0))
        for each in of_rates
        if each.value >= 1 and (medium := each.labels.get("medium"))
    }
    pulls = (addresses.join(host, at) for socket, host, at in _ports(samples) if socket == "pull")
    address = next(pulls, None)
    return TierRates(rates, of_rates[0].labels.get("tier_namespace", ""), address)


def _ports(samples: list[Sample]) -> Iterator[tuple[str, str, int]]:
    for name, labels, port in samples:
        is_port = port.is_integer() and 0 < port <= addresses.MAX_PORT
        if name == addresses.TIER_PORT_METRIC and is_port and {"socket", "host"} <= labels.keys():
            yield labels["socket"], labels["host"], int(port)


def _reachable(host: str, url: str, own: Collection[Endpoints | None], node: str | None) -> str:
    pod = urlsplit(url).hostname or ""
    if host in addresses.WILDCARDS:
        return node or pod
    known = {pod, node, *(urlsplit(each.events).hostname for each in own if each)}
    if host in known or (addresses.is_loopback(host) and addresses.is_loopback(pod)):
        return host
    raise ForeignTier(f"its cache tier publishes on {host}, which is not the pod's host")
