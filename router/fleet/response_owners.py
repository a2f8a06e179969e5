"""Which pod has each stored response. vLLM keeps one in the memory of the server that made it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ..engines.client import EngineClient
from ..engines.models import Authorization
from ..net.upstream import ConnectionPool
from .pod import Pod

MAX_REMEMBERED = 100_000  # about 25 MB
MAX_ASKED = 64  # in a larger fleet, an unknown id is not worth a call to every pod
SEARCH_BUDGET_S = 2.0
MAX_ID = 200

_ID = re.compile(rb'"id"\s*:\s*"(resp[^"\\]{0,%d})"' % MAX_ID)


class Owner(NamedTuple):
    pod: str
    dp_rank: int | None  # any rank can serve it, but this one has its blocks
    tenant: str = ""  # these two are empty if it was found by asking the pods
    model: str = ""


class Owners(Protocol):
    """`ResponseOwners`, which may be in another process."""

    def add(self, response_id: str, owner: Owner) -> None:
        """Remember a response that this gateway is passing on."""

    async def known(self, response_id: str) -> Owner | None: ...

    async def find(
        self, response_id: str, authorization: Authorization, model: str | None = None
    ) -> Owner | None:
        """The owner, unless it lacks that `model`. An unknown id is looked for on the pods."""


def id_watcher(owners: Owners, owner: Owner, chosen_id: object) -> Callable[[bytes], bool]:
    """A function to call with a reply's chunks, until it has found the id and returns True."""
    tail = b""

    def watch(chunk: bytes) -> bool:
        nonlocal tail
        seen = tail + chunk
        tail = seen[-2 * MAX_ID :]
        if isinstance(chosen_id, str):
            response_id = chosen_id
        elif found := _ID.search(seen):
            response_id = found[1].decode(errors="replace")
        else:
            return False
        if len(response_id) <= MAX_ID:
            owners.add(response_id, owner)
        return True

    return watch


class ResponseOwners:
    def __init__(self, pods: Mapping[str, Pod], pool: ConnectionPool) -> None:
        self._pods = pods
        self._pool = pool
        self._owners: OrderedDict[str, Owner] = OrderedDict()
        self.on_new: Callable[[tuple[str, Owner]], None] | None = None  # of replies seen here

    def remember(self, response_id: str, owner: Owner) -> None:
        if len(response_id) <= MAX_ID:
            self._owners[response_id] = owner
            self._owners.move_to_end(response_id)
            if len(self._owners) > MAX_REMEMBERED:
                self._owners.popitem(last=False)

    def add(self, response_id: str, owner: Owner) -> None:
        self.remember(response_id, owner)
        if self.on_new and response_id.isprintable():
            self.on_new((response_id, owner))

    async def known(self, response_id: str) -> Owner | None:
        return self._owners.get(response_id)

    async def find(
        self, response_id: str, authorization: Authorization, model: str | None = None
    ) -> Owner | None:
        owner = self._owners.get(response_id)
        if owner is None or owner.pod not in self._pods:
            is_sane = len(response_id) <= MAX_ID and response_id.isprintable()
            is_sane &= bool(response_id.strip(".")) and "/" not in response_id
            owner = await self._search(response_id, authorization) if is_sane else None
        if owner:
            self.remember(response_id, owner)
        pod = self._pods.get(owner.pod) if owner else None
        return owner if model is None or (pod and model in pod.cards) else None

    async def _search(self, response_id: str, authorization: Authorization) -> Owner | None:
        async def ask(pod: Pod, url: str) -> Owner | None:
            client = EngineClient(self._pool, url, authorization(pod.address))
            return Owner(pod.name, None) if await client.has_response(response_id) else None

        pods = [(pod, pod.config.url) for pod in self._pods.values() if pod.healthy]
        if len(pods) > MAX_ASKED:
            return None
        asking = [asyncio.create_task(ask(pod, url)) for pod, url in pods if url]
        try:
            async with asyncio.timeout(SEARCH_BUDGET_S):
                for answer in asyncio.as_completed(asking):
                    if owner := await answer:
                        return owner
        except TimeoutError:
            pass
        finally:
            for task in asking:
                task.cancel()
        return None
