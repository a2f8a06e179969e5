"""Where a pod's cache tier publishes, from the text of the pod's /metrics."""

import re
from collections.abc import Collection
from itertools import islice
from urllib.parse import urlsplit

from ...config import addresses
from ...config.addresses import Endpoints

_SAMPLE = re.compile(rb"\n%b\{(.*)\} (\d{1,5})(?:\.0)?(?!\S)" % addresses.TIER_PORT_METRIC.encode())
_LABEL = re.compile(r'\b(socket|host)="([\w.:*]{1,64})"', re.ASCII)
MAX_SAMPLES = 64  # a pod has two for each address that its tier has had


class ForeignTier(Exception):
    """A pod names a tier on a host that is not its own."""


def reported_tier(
    page: bytes, url: str, own: Collection[Endpoints | None], node: str | None = None
) -> Endpoints | None:
    """The tier that the pod at `url` says it uses. It must be on a host that is already the pod's.

    Those are the hosts of its `url` and of its `own` events, and its `node`.
    """
    found: dict[str, str] = {}
    for sample in islice(_SAMPLE.finditer(b"\n" + page), MAX_SAMPLES):
        label_text, port = sample.groups()
        labels = dict(_LABEL.findall(label_text.decode(errors="replace")))
        if {"socket", "host"} <= labels.keys() and 0 < int(port) <= addresses.MAX_PORT:
            host = _reachable(labels["host"], url, own, node)
            found[labels["socket"]] = f"tcp://{addresses.join(host, int(port))}"
    return Endpoints(found["events"], found.get("replay")) if "events" in found else None


def _reachable(host: str, url: str, own: Collection[Endpoints | None], node: str | None) -> str:
    pod = urlsplit(url).hostname or ""
    if host in addresses.WILDCARDS:
        return node or pod
    known = {pod, node, *(urlsplit(each.events).hostname for each in own if each)}
    if host in known or (addresses.is_loopback(host) and addresses.is_loopback(pod)):
        return host
    raise ForeignTier(f"its cache tier publishes on {host}, which is not the pod's host")
