"""The set of pods, and which of them serve a model."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ...config import PodConfig
from ...indexer import PrefixIndex
from ...indexer.events.subscriber import Subscriber
from ...indexer.service.tiers import Tiers
from ...indexer.storage.recorder import Recorder
from ...indexer.storage.snapshot_store import SnapshotStore
from ..engines.client import EngineClient
from ..engines.failures import Failure
from ..net.errors import ApiError
from ..net.upstream import Pool
from ..scheduling.scheduler import Scheduler, Target
from .duplicates import name_duplicates
from .eligibility import eligible, engine_of, in_service
from .outliers import Outcomes
from .pod import Pod
from .prober import Prober, keep_ticking

log = logging.getLogger(__name__)

FIRST_PROBE_WAIT_S = 1.0
ADAPTER_WAIT_S = 1.0  # for pods to say whether they have just loaded an unknown `model`
ADAPTER_PAUSE_S = 0.05  # a pod, before they are asked again; so 20 such calls a second at most


class Candidates(NamedTuple):
    """The pods that know a request's `model`, and the adapter that it names, if any."""

    pods: list[Pod]
    lora_name: str | None
    name: str
    targets: list[Target]  # in the order of ties in a score, which is then quick to sort
    eligible: list[Target]  # for the first attempt of a request that fits `least_context`
    prefillers: list[Pod]
    scored: frozenset[Target]  # those that a score may name as the best, on the same terms
    least_context: int
    until: float  # when an ejection ends


class Keys(NamedTuple):
    """One base model's pods, by whether they ask their clients for a key."""

    keyed: list[Pod]
    keyless: list[Pod]
    key: bytes | None  # kvfold's own `Authorization`, if most of them take it


class Fleet:
    def __init__(
        self,
        index: PrefixIndex,
        policy: Scheduler,
        pool: Pool,
        on_described: Callable[[Pod], None],
        keeper: SnapshotStore | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self.api_key: str | None = None  # for pods with none of their own
        self.awaited: dict[str, float] = {}  # until when a model with no pod gets 503, and not 404
        self._index = index
        self._policy = policy
        self._pool = pool
        self._on_described = on_described
        self.subscriber = Subscriber(index, recorder)
        self.tiers = Tiers(index, self.subscriber)
        self._keeper = keeper
        if keeper:
            keeper.start(self.subscriber)
        self._rosters: dict[str, Candidates] = {}  # until any pod changes
        self._has_keys = False
        self._keys: dict[str | None, Keys] | None = None  # the same
        self._visits: dict[Pod, Prober] = {}  # a removed pod's too, while it has requests
        self._ticking = asyncio.create_task(keep_ticking(self._visits.values()))
        self._rounds: set[asyncio.Task[None]] = set()  # of asking for adapters
        self._next_round: asyncio.Task[None] | None = None
        self._ask_again_at = float("-inf")

    def add(self, config: PodConfig) -> Pod:
        if config.name in self.pods:
            raise ApiError(409, f"there is already a pod named {config.name!r}; delete it first")
        pod = self.pods[config.name] = self._start(config)
        self._forget()
        return pod

    def remove(self, name: str) -> None:
        """Requests in flight there carry on."""
        if name not in self.pods:
            raise ApiError(404, f"there is no pod named {name!r}")
        pod = self.pods.pop(name)
        self._forget()
        pod.close()
        self._visits[pod].see_out().add_done_callback(lambda _: self._visits.pop(pod))

    async def replace(self, names: Iterable[str], configs: Sequence[PodConfig]) -> None:
        """Put `configs` for those pods. Unchanged ones stay, and new ones are probed first."""
        started = []
        for config in configs:
            pod = self.pods.get(config.name)
            if pod and pod.config.model_copy(update={"api_key": config.api_key}) == config:
                pod.config = config
            else:
                started.append(self._start(config))
        for pod in started:
            await pod.probed.wait()
        gone = set(names) - {config.name for config in configs}
        for name in (gone | {pod.name for pod in started}) & self.pods.keys():
            self.remove(name)
        self.pods |= {pod.name: pod for pod in started}
        self._forget()

    async def close(self) -> None:
        tasks = [self._ticking, *self._rounds]
        tasks += [task for visits in self._visits.values() for task in visits.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._keeper:
            await asyncio.to_thread(self._keeper.close)
        self.subscriber.close()

    def authorization_for(self, pod: Pod) -> str | None:
        key = pod.config.api_key or self.api_key
        return f"Bearer {key}" if key else None

    def by_model(self) -> dict[str | None, Keys]:
        """Empty if no pod needs a key. None stands for the pods that have yet to name a model."""
        if self._keys is None:
            groups: dict[str | None, list[Pod]] = {}
            for pod in self.pods.values():
                # Of a pod that is down, only that it once needed a key is worth knowing.
                if pod.needs_key or (pod.config.url and pod.healthy):
                    groups.setdefault(pod.model, []).append(pod)
            self._keys = {model: _keys_of(pods) for model, pods in groups.items()}
            self._has_keys = any(pod.config.api_key or pod.needs_key for pod in self.pods.values())
            if not any(keys.keyed for keys in self._keys.values()):
                self._keys = {}
        return self._keys

    def has_keys(self) -> bool:
        """Whether any pod has a key, by the settings or by its own word."""
        self.by_model()
        return self._has_keys or self.api_key is not None

    def describe(self, pods: Iterable[Pod] | None = None) -> list[dict[str, Any]]:
        """The entries of GET /kv/v1/pods, for those pods or for all."""
        groups: dict[object, list[Pod]] = {}
        for pod in self.pods.values():
            groups.setdefault(_peer_group(pod), []).append(pod)
        now = time.monotonic()
        chosen = {target for peers in groups.values() for target in in_service(peers, now)}
        entries = [entry for pod in self.pods.values() for entry in pod.describe(chosen)]
        name_duplicates(entries)
        names = self.pods if pods is None else {pod.name for pod in pods}
        return [entry for entry in entries if entry["name"] in names]

    def blame(self, target: Target, failure: Failure, *, is_proven: bool) -> None:
        """Count a failure towards ejection. It `is_proven` if another pod served the request."""
        now, outcomes = time.monotonic(), engine_of(target).outcomes
        group = _peer_group(target.owner)
        pods = (pod for pod in self.pods.values() if pod.healthy and _peer_group(pod) == group)
        engines = (engine_of(peer) for peer in targets_of(pods) if peer is not target)
        peers = [e.outcomes for e in engines if e.is_present and not e.progress.is_stalled]
        if target.owner.only_prefills:  # its peers include doing without one, which never fails
            peers.append(Outcomes())
        if outcomes.count(peers, now, is_proven=is_proven):
            pause_s = outcomes.ejected_until - now
            log.warning("pod %s: ejected for %g s; %s", target.name, pause_s, failure.cause)
            self._forget()

    def models(self, bases: Container[str | None] | None = None) -> dict[str, Any]:
        """The reply to GET /v1/models, for a client that may use those base models, or all."""
        pods = (pod for pod in self.pods.values() if pod.config.url)
        pods = (pod for pod in pods if bases is None or pod.model in bases)
        cards = {name: card for pod in pods for name, card in pod.cards.items()}
        defaults = {"object": "model", "created": 0, "owned_by": "kvfold"}
        return {"object": "list", "data": [defaults | card.model_dump() for card in cards.values()]}

    def usable(self, model: str | None) -> list[Pod]:
        pods = (pod for pod in self.pods.values() if pod.healthy and pod.config.url)
        return [pod for pod in pods if model is None or model in pod.cards]

    def roster(self, name: str) -> Candidates:
        """Kept between requests, so that they need not go through the pods."""
        roster, now = self._rosters.get(name), time.monotonic()
        if roster is None or now >= roster.until:
            pods = [pod for pod in self.pods.values() if name in pod.cards]
            usable, targets = self.usable(name), targets_of(pods)
            ends = (engine_of(target).outcomes.ejected_until for target in targets)
            roster = Candidates(
                pods,
                name if pods and pods[0].cards[name].parent else None,
                name,
                sorted(targets, key=attrgetter("name", "dp_rank")),
                eligible((pod for pod in usable if not pod.only_prefills), now),
                [pod for pod in usable if pod.only_prefills],
                scored(pods, now),
                min((pod.max_model_len for pod in pods), default=0),
                min((end for end in ends if end > now), default=math.inf),
            )
            if pods:
                self._rosters[name] = roster
        return roster

    async def serving(self, name: object) -> Candidates:
        """`name` is a body's `model`. As with vLLM, it may be left out where there is but one."""
        if not isinstance(name, str | None):
            raise ApiError(400, "`model` must be a string")
        models = sorted({pod.model for pod in self.pods.values() if pod.model}) if not name else []
        if len(models) > 1:
            named = "GET /v1/models lists them" if self.by_model() else ", ".join(models)
            raise ApiError(400, f"`model` is needed, as there are several: {named}")
        name = name or next(iter(models), "")
        if not (roster := self._known_as(name)).pods:
            await self._ask_for_adapters()
            roster = self._known_as(name)
        if roster.pods:
            return roster
        is_awaited = time.monotonic() < self.awaited.get(name, 0)
        if is_awaited or not any(pod.healthy for pod in self.pods.values()):
            raise no_healthy_pod()
        unknown = sum(pod.model is None for pod in self.pods.values())
        note = f"; {unknown} of the pods have yet to say what they serve" if unknown else ""
        said = f"no pod serves the model {name[:200]!r}{note or '; GET /v1/models lists theirs'}"
        raise ApiError(404, said, "model_not_found")

    def _known_as(self, name: str) -> Candidates:
        """SGLang lists an adapter by its name, and is asked for it as `base:name`."""
        if (roster := self.roster(name)).pods or ":" not in name:
            return roster
        base, _, adapter = name.partition(":")
        adapted = self.roster(adapter)
        return adapted if adapted.pods and adapted.pods[0].cards[adapter].parent == base else roster

    def _forget(self) -> None:
        self._rosters.clear()
        self._keys = None

    def _start(self, config: PodConfig) -> Pod:
        shared = self._index, self.subscriber, self.tiers, self._keeper
        pod = Pod(config, *shared, self._forget)
        inquiry = partial(self._inquiry, pod)
        self._visits[pod] = Prober(pod, inquiry, self._policy, self._on_described)
        return pod

    def _inquiry(self, pod: Pod) -> EngineClient:
        return EngineClient(self._pool, pod.config.url or "", self.authorization_for(pod))

    async def _ask_for_adapters(self) -> None:
        """Many requests share one round of calls, and none is told of a round from before it."""
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._ask_in_turn())
            self._rounds.add(self._next_round)
            self._next_round.add_done_callback(self._rounds.discard)
        await asyncio.wait([self._next_round], timeout=ADAPTER_WAIT_S)

    async def _ask_in_turn(self) -> None:
        await asyncio.sleep(max(0, self._ask_again_at - time.monotonic()))
        pods, self._next_round = self.usable(None), None
        self._ask_again_at = time.monotonic() + ADAPTER_PAUSE_S * len(pods)
        await asyncio.gather(*(pod.ask_for_adapters(self._inquiry(pod)) for pod in pods))


def no_healthy_pod() -> ApiError:
    return ApiError(503, "no healthy pod can take this; GET /kv/v1/pods says why", "no_healthy_pod")


def targets_of(pods: Iterable[Pod]) -> list[Target]:
    return [target for pod in pods for target in pod.targets.values()]


def scored(pods: list[Pod], now: float, context: int = 0) -> frozenset[Target]:
    """A score names a prefill pod only if the model has no other kind."""
    return frozenset(eligible([pod for pod in pods if not pod.only_prefills] or pods, now, context))


def _peer_group(pod: Pod) -> tuple[object, ...]:
    """Pods that can stand in for one another have the same."""
    return pod.model, pod.only_prefills, pod.config.url is None


def _keys_of(pods: list[Pod]) -> Keys:
    keyed = [pod for pod in pods if pod.needs_key]
    ((key, taking),) = Counter(pod.accepted_key for pod in pods).most_common(1)
    is_usual = 2 * taking >= len(pods)
    keyless = [pod for pod in pods if not pod.needs_key]
    return Keys(keyed, keyless, key.encode() if key and is_usual else None)


async def await_first_probes(pods: Iterable[Pod]) -> None:
    """Briefly, so that a pod which is up is usable at once, and one that hangs delays nobody."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FIRST_PROBE_WAIT_S):
            for pod in list(pods):
                await pod.probed.wait()
