"""The set of pods, and which of them serve a model."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ..config import PodConfig
from ..indexer import PrefixIndex
from ..indexer.keeper import Keeper
from ..indexer.recorder import Recorder
from ..indexer.subscriber import Subscriber
from .discovery import Inquiry
from .errors import ApiError
from .pod import Pod
from .policy import Policy, Target
from .tiers import Tiers
from .upstream import Pool
from .visits import Visits, keep_ticking

FIRST_PROBE_WAIT_S = 1.0
ADAPTER_WAIT_S = 1.0  # for pods to say whether they have just loaded an unknown `model`
ADAPTER_PAUSE_S = 0.05  # a pod, before they are asked again; so 20 such calls a second at most


class Candidates(NamedTuple):
    """The pods that know a request's `model`, and the adapter that it names, if any."""

    pods: list[Pod]
    lora_name: str | None
    name: str
    targets: list[Target]  # in the order of ties in a score, which is then quick to sort
    preferred: list[Target]  # those that take a request's first attempt
    prefillers: list[Target]
    until: float  # when a pod that is being avoided is due for another try


class Fleet:
    def __init__(
        self,
        index: PrefixIndex,
        policy: Policy,
        pool: Pool,
        on_described: Callable[[Pod], None],
        keeper: Keeper | None = None,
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
        self._visits: dict[Pod, Visits] = {}  # a removed pod's too, while it has requests
        self._ticking = asyncio.create_task(keep_ticking(self._visits.values()))
        self._rounds: set[asyncio.Task[None]] = set()  # of asking for adapters
        self._next_round: asyncio.Task[None] | None = None
        self._ask_again_at = float("-inf")

    def add(self, config: PodConfig) -> Pod:
        if config.name in self.pods:
            raise ApiError(409, f"there is already a pod named {config.name!r}; delete it first")
        pod = self.pods[config.name] = self._start(config)
        self._rosters.clear()
        return pod

    def remove(self, name: str) -> None:
        """Requests in flight there carry on."""
        if name not in self.pods:
            raise ApiError(404, f"there is no pod named {name!r}")
        pod = self.pods.pop(name)
        self._rosters.clear()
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
        self._rosters.clear()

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

    def models(self) -> dict[str, Any]:
        """The reply to GET /v1/models."""
        pods = (pod for pod in self.pods.values() if pod.config.url)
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
            usable = self.usable(name)
            avoided = (pod.health.avoid_until for pod in usable if pod.health.is_failing(now))
            roster = Candidates(
                pods,
                name if pods and pods[0].cards[name].parent else None,
                name,
                sorted(targets_of(pods), key=attrgetter("name", "dp_rank")),
                preferred_targets([pod for pod in usable if not pod.only_prefills], now),
                targets_of(p for p in usable if p.only_prefills and not p.health.is_failing(now)),
                min(avoided, default=math.inf),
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
            raise ApiError(400, f"`model` is needed, as there are several: {', '.join(models)}")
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

    def _start(self, config: PodConfig) -> Pod:
        shared = self._index, self.subscriber, self.tiers, self._keeper
        pod = Pod(config, *shared, self._rosters.clear)
        inquiry = partial(self._inquiry, pod)
        self._visits[pod] = Visits(pod, inquiry, self._policy, self._on_described)
        return pod

    def _inquiry(self, pod: Pod) -> Inquiry:
        return Inquiry(self._pool, pod.config.url or "", self.authorization_for(pod))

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


def preferred_targets(pods: list[Pod], now: float) -> list[Target]:
    return targets_of([pod for pod in pods if not pod.health.is_failing(now)] or pods)


async def await_first_probes(pods: Iterable[Pod]) -> None:
    """Briefly, so that a pod which is up is usable at once, and one that hangs delays nobody."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FIRST_PROBE_WAIT_S):
            for pod in list(pods):
                await pod.probed.wait()
