"""What a worker knows of the fleet and of stored responses, and how the main process tells it."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..engines.models import Authorization, ModelInfo, PodAddress
from ..fleet.fleet import Fleet
from ..fleet.interface import KeyedPods
from ..fleet.response_owners import MAX_ASKED, Owner, ResponseOwners
from .link import Link, LinkError

MAX_RESOLVED = 4096  # names of models and adapters


class _View(NamedTuple):
    by_key: dict[str | None, KeyedPods]
    has_keys: bool
    addresses: list[PodAddress]
    roots: set[tuple[str, str]]  # base models, with what their pods have loaded


class RemoteFleet:
    """A `FleetView`. It keeps the main process's answers until that says that a pod has changed."""

    def __init__(self, link: Link, prepare_tokenizer: Callable[[str, str], None]) -> None:
        self._link, self._prepare_tokenizer = link, prepare_tokenizer
        self._view = _View({}, True, [], set())
        self._resolved: dict[str | None, ModelInfo] = {}
        self._refreshing: asyncio.Task[None] | None = None
        link.handlers["fleet_changed"] = self.refresh

    def refresh(self) -> asyncio.Task[None]:
        self._resolved = {}
        self._refreshing = asyncio.create_task(self._fetch())
        return self._refreshing

    async def resolve(self, name: object) -> ModelInfo:
        if not isinstance(name, str | None):
            name = 0  # which is refused alike, and cannot be nested too deeply to be sent
        elif found := self._resolved.get(name):
            return found
        resolved = self._resolved
        info: ModelInfo = await self._link.call("resolve", name)
        if self._refreshing:  # or the check of its key could go by older pods
            await asyncio.shield(self._refreshing)
        if isinstance(name, str | None) and len(resolved) < MAX_RESOLVED:
            resolved[name] = info
        return info

    def by_key(self) -> dict[str | None, KeyedPods]:
        return self._view.by_key

    def has_keys(self) -> bool:
        return self._view.has_keys

    def addresses(self) -> list[PodAddress]:
        return self._view.addresses

    async def served(self, models: Collection[str], pod: str | None = None) -> list[str]:
        served: list[str] = await self._link.ask("served", list(models), pod)
        return served

    async def _fetch(self) -> None:
        with contextlib.suppress(LinkError):
            self._view = pickle.loads(await self._link.ask("view"))
        for model, root in self._view.roots:
            self._prepare_tokenizer(model, root)


class RemoteOwners:
    """`Owners`. The main process has the one table of them."""

    def __init__(self, link: Link, fleet: RemoteFleet) -> None:
        self._link, self._fleet = link, fleet

    def add(self, response_id: str, owner: Owner) -> None:
        self._link.tell("add_owner", response_id, tuple(owner))
        self._link.flush()  # before the client has the id

    async def known(self, response_id: str) -> Owner | None:
        owner: Owner | None = await self._link.call("known_owner", response_id)
        return owner

    async def find(
        self, response_id: str, authorization: Authorization, model: str | None = None
    ) -> Owner | None:
        pods = self._fleet.addresses()[:MAX_ASKED]  # in a larger fleet, none is asked
        headers = {pod.name: authorization(pod) for pod in pods}
        owner: Owner | None = await self._link.call("find_owner", response_id, headers, model)
        return owner


class FleetService:
    """Serves all workers."""

    def __init__(self, fleet: Fleet, owners: ResponseOwners) -> None:
        self._fleet, self._owners = fleet, owners
        self._view: bytes | None = None
        self._informed: set[Link] = set()  # those that have asked since the last change
        fleet.on_change = self._tell_of_change

    def serve(self, link: Link) -> None:
        link.handlers |= {
            "view": lambda: self._view_for(link),
            "resolve": self._fleet.resolve,
            "served": self._fleet.served,
            "add_owner": lambda response_id, owner: self._owners.add(response_id, Owner(*owner)),
            "known_owner": self._owners.known,
            "find_owner": self._find_owner,
        }

    def _tell_of_change(self) -> None:
        self._view = None
        while self._informed:
            self._informed.pop().tell("fleet_changed")

    def _view_for(self, link: Link) -> bytes:
        if self._view is None:
            fleet = self._fleet
            roots = {(pod.model, pod.root) for pod in fleet.pods.values() if pod.model}
            view = _View(fleet.by_key(), fleet.has_keys(), fleet.addresses(), roots)
            self._view = pickle.dumps(view)
        self._informed = {link, *(each for each in self._informed if not each.closed.is_set())}
        return self._view

    async def _find_owner(
        self, response_id: str, headers: dict[str, str | None], model: str | None
    ) -> Owner | None:
        return await self._owners.find(response_id, lambda pod: headers.get(pod.name), model)
