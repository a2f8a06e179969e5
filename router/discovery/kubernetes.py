"""Finding pods by label: list, watch from that list for a while, and list again.

Every watch ends in a fresh list, whether it expired, was refused as too old, broke or fell silent.
So nothing that a watch misses stays wrong for longer than `WATCH_S` and its grace.
"""

import asyncio
import logging
import os
import random
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import aiohttp
import msgspec

from ...config import ConfigError, Settings, addresses
from ..fleet.fleet import Fleet
from .kubernetes_pods import Described, KubernetesStatus, Members, Metadata

log = logging.getLogger(__name__)

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
WATCH_S, GRACE_S = 45, 10.0
LIST_S = 30.0  # for one page
PAGE_PODS = 250
FIRST_PAUSE_S, MAX_PAUSE_S = 0.5, 8.0
MAX_LINE_BYTES = 4 << 20  # etcd keeps no larger object


class _Page(msgspec.Struct):
    metadata: Metadata
    items: list[Described] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 0
    message: str = ""


class _Refused(Exception):
    pass


class Discovery:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        """Raises `ConfigError` if it cannot know where the API server is."""
        self._token_file = settings.k8s_token_file or _if_there(ACCOUNT / "token")
        ca_file = settings.k8s_ca_file or _if_there(ACCOUNT / "ca.crt")
        own = _if_there(ACCOUNT / "namespace")
        try:
            self._trust = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise ConfigError(f"k8s_ca_file: no PEM certificate in {ca_file}: {error}") from None
        if self._token_file and not os.access(self._token_file, os.R_OK):
            raise ConfigError(f"k8s_token_file: cannot read {self._token_file}")
        namespace = settings.k8s_namespace or (own.read_text().strip() if own else "default")
        server = settings.k8s_api_url or _in_cluster_url()
        self._url = f"{server}/api/v1/namespaces/{quote(namespace, safe='')}/pods"
        self._selector = settings.k8s_selector or ""
        self._members = Members(fleet, settings.k8s_port)
        self._lists = 0
        self.has_tried = asyncio.Event()  # the first list has come, or has failed
        self._problem: str | None = "the pods are yet to be listed"

    def status(self) -> KubernetesStatus:
        return KubernetesStatus(self._problem, self._lists, self._members.refused)

    async def run(self) -> None:
        pause_s = FIRST_PAUSE_S
        connector = aiohttp.TCPConnector(ssl=self._trust, force_close=True)
        async with aiohttp.ClientSession(connector=connector, read_bufsize=MAX_LINE_BYTES) as http:
            while True:
                try:
                    version = await self._list(http)
                    self.has_tried.set()
                    with suppress(TimeoutError):
                        await self._watch(http, version)
                    pause_s = FIRST_PAUSE_S
                except (
                    _Refused,
                    aiohttp.ClientError,
                    OSError,
                    ValueError,
                    msgspec.DecodeError,
                ) as error:
                    self._report(f"{self._url}: {str(error) or 'no answer in time'}")
                    self.has_tried.set()
                    pause_s = min(2 * pause_s, MAX_PAUSE_S)
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))

    async def _list(self, http: aiohttp.ClientSession) -> str:
        """List the pods, and update the fleet once the list is whole. Return its version."""
        listed: list[Described] = []
        more: dict[str, str] = {}
        while True:
            async with self._get(http, LIST_S, limit=str(PAGE_PODS), **more) as reply:
                page = msgspec.json.decode(await reply.read(), type=_Page)
            listed += page.items or ()
            if not page.metadata.next_page:
                break
            more = {"continue": page.metadata.next_page}
        self._members.replace_all(listed)
        self._lists += 1
        return page.metadata.resource_version

    async def _watch(self, http: aiohttp.ClientSession, version: str) -> None:
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(WATCH_S)}
        async with self._get(http, WATCH_S + GRACE_S, **query) as reply:
            self._report(None)
            async for line in reply.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    failure = msgspec.json.decode(event.object, type=_Failure)
                    if failure.code == 410:  # the version is too old
                        return
                    raise _Refused(f"the watch ended with {failure.code}: {failure.message}")
                described = msgspec.json.decode(event.object, type=Described)
                if event.type == "DELETED":
                    self._members.remove(described.metadata.name)
                elif event.type in ("ADDED", "MODIFIED"):
                    self._members.update(described)

    @asynccontextmanager
    async def _get(
        self, http: aiohttp.ClientSession, seconds: float, **query: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Call the API server. The token is read each time, as the kubelet replaces it."""
        token = self._token_file.read_text().strip() if self._token_file else None
        async with http.get(
            self._url,
            params={"labelSelector": self._selector, **query},
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=aiohttp.ClientTimeout(seconds, connect=GRACE_S),
            allow_redirects=False,
        ) as reply:
            if reply.status != 200:
                raise _Refused(f"it answered {reply.status}: {_message_in(await reply.read())}")
            yield reply

    def _report(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("the fleet stays as it is, as its pods cannot be followed: %s", problem)
        elif self._problem and not problem:
            log.info("following the pods that match %r", self._selector)
        self._problem = problem


def _message_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Failure).message
    except msgspec.DecodeError:
        return body[:200].decode(errors="replace")


def _if_there(path: Path) -> Path | None:
    return path if path.exists() else None


def _in_cluster_url() -> str:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise ConfigError("outside a cluster, `k8s_selector` needs `k8s_api_url`")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return f"https://{addresses.join(host, port)}"
