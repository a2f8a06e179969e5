"""The set of pods, and which of them serve a model."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ...config import PodConfig
from ...indexer.service.indexer import Indexer
from ..engines.failures import Failure
from ..engines.models import ModelCard, ModelInfo, PodAddress
from ..net.errors import ApiError
from .duplicates import name_duplicates
from .eligibility import eligible, engines_of, scorable, shown_as_healthy, uncordoned
from .interface import KeyedPods
from .outliers import FailureStats
from .pod import ANY_LENGTH, Engine, Pod, PodStatus
from .prober import Prober

log = logging.getLogger(__name__)

FIRST_PROBE_WAIT_S = 1.0
FIRST_POD_WAIT_S = 5.0  # at the start, while no pod could take a request


class ModelPods(NamedTuple):
    """The pods that serve one model or adapter. It is kept until any pod changes."""

    info: ModelInfo
    pods: list[Pod]
    engines: list[Engine]  # in the order of ties in a score, which is then quick to sort
    min_context: int  # the next two hold for a request that needs no more
    eligible: list[Engine]  # for a first attempt
    scorable: frozenset[Engine]
    until: float  # when an ejection ends


class Fleet:
    """The pods that the gateway knows. With no `prober`, none is asked anything."""

    def __init__(
        self, indexer: Indexer, prober: Prober | None = None, api_key: str | None = None
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self.awaited: dict[str, float] = {}  # until when a model with no pod gets 503, and not 404
        self.cordoned: set[str] = set()  # names, so that a pod which goes and returns keeps its own
        self.on_change: Callable[[], None] = lambda: None  # of anything that a `FleetView` shows
        self._indexer, self._prober = indexer, prober
        self._api_key = api_key  # for pods with none of their own
        self._by_model: dict[str, ModelPods] = {}
        self._by_key: dict[str | None, KeyedPods] | None = None
        self._has_keys = False

    def named(self, name: str) -> Pod:
        if name not in self.pods:
            raise ApiError(404, f"there is no pod named {name!r}", "pod_not_found")
        return self.pods[name]

    def check_free(self, name: str) -> None:
        if name in self.pods:
            raise ApiError(409, f"there is already a pod named {name!r}; delete it first")

    def add(self, config: PodConfig) -> Pod:
        self.check_free(config.name)
        pod = self.pods[config.name] = self._start(config)
        pod.is_cordoned = pod.name in self.cordoned
        if pod.is_cordoned:
            log.info("pod %s: still cordoned", pod.name)
        self._forget()
        return pod

    def remove(self, name: str) -> None:
        """Remove a pod. Its requests in flight carry on."""
        pod = self.named(name)
        del self.pods[name]
        self._forget()
        pod.close()
        if self._prober:
            self._prober.stop(pod)

    def set_cordon(self, name: str, is_cordoned: bool) -> None:
        """Give the pod of that name no new requests, or do so again. It need not be here yet."""
        (self.cordoned.add if is_cordoned else self.cordoned.discard)(name)
        if (pod := self.pods.get(name)) and pod.is_cordoned != is_cordoned:
            log.info("pod %s: %s", name, "cordoned" if is_cordoned else "uncordoned")
            pod.is_cordoned = is_cordoned
            self._forget()

    async def replace(
        self, old: Sequence[PodConfig], configs: Sequence[PodConfig], api_key: str | None
    ) -> None:
        """Put `configs` for `old`. Unchanged ones stay, and new ones are probed first."""
        self._api_key, started = api_key, []
        for config in configs:
            pod = self.pods.get(config.name)
            if pod and pod.config.model_copy(update={"api_key": config.api_key}) == config:
                pod.config = config
            else:
                started.append(self._start(config))
        for pod in self.pods.values():
            self._authorize(pod)
        self._forget()
        for pod in started:
            await pod.probed.wait()
        gone = {config.name for config in old} - {config.name for config in configs}
        for name in (gone | {pod.name for pod in started}) & self.pods.keys():
            self.remove(name)
        for pod in started:
            self.pods[pod.name], pod.is_cordoned = pod, pod.name in self.cordoned
        self._forget()

    def status(self) -> list[PodStatus]:
        groups: dict[object, list[Pod]] = {}
        for pod in self.pods.values():
            groups.setdefault(_peer_group(pod), []).append(pod)
        now = time.monotonic()
        serving = {engine for peers in groups.values() for engine in shown_as_healthy(peers, now)}
        entries = [entry for pod in self.pods.values() for entry in pod.status(serving)]
        name_duplicates(entries)
        return entries

    def models(self, bases: Container[str | None] | None = None) -> dict[str, ModelCard]:
        """The models and adapters that take traffic, of those base models or of all."""
        pods = (pod for pod in self.pods.values() if pod.config.url)
        pods = (pod for pod in pods if bases is None or pod.model in bases)
        return {name: card for pod in pods for name, card in pod.cards.items()}

    def usable(self, model: str | None = None) -> list[Pod]:
        """The healthy pods that have a URL, and serve that model if one is named."""
        pods = (pod for pod in self.pods.values() if pod.healthy and pod.config.url)
        return [pod for pod in pods if model is None or model in pod.cards]

    def addresses(self) -> list[PodAddress]:
        return [pod.address for pod in self.usable()]

    async def served(self, models: Collection[str], pod: str | None = None) -> list[str]:
        if pod is None:
            return [model for model in models if self.serving(model).eligible]
        return [model for model in models if pod in self.pods and model in self.pods[pod].cards]

    def serving(self, name: str) -> ModelPods:
        found = self._by_model.get(name)
        if found is None or time.monotonic() >= found.until:
            found = self._group(name, time.monotonic())
            if found.pods:
                self._by_model[name] = found
        return found

    async def resolve(self, name: object) -> ModelInfo:
        if not isinstance(name, str | None):
            raise ApiError(400, "`model` must be a string")
        models = sorted({pod.model for pod in self.pods.values() if pod.model}) if not name else []
        if len(models) > 1:
            named = "GET /v1/models lists them" if self.by_key() else ", ".join(models)
            raise ApiError(400, f"`model` is needed, as there are several: {named}")
        name = name or next(iter(models), "")
        if not (found := self._known_as(name)).pods and self._prober:
            await self._prober.ask_for_adapters(self.usable)
            found = self._known_as(name)
        if found.pods:
            return found.info
        is_awaited = time.monotonic() < self.awaited.get(name, 0)
        if is_awaited or not any(pod.healthy for pod in self.pods.values()):
            raise no_healthy_pod()
        unknown = sum(pod.model is None for pod in self.pods.values())
        note = f"; {unknown} of the pods have yet to say what they serve" if unknown else ""
        said = f"no pod serves the model {name[:200]!r}{note or '; GET /v1/models lists theirs'}"
        raise ApiError(404, said, "model_not_found")

    def by_key(self) -> dict[str | None, KeyedPods]:
        if self._by_key is None:
            groups: dict[str | None, list[Pod]] = {}
            for pod in self.pods.values():
                groups.setdefault(pod.model, []).append(pod)
            self._by_key = {m: each for m, pods in groups.items() if (each := _by_key(pods))}
            self._has_keys = any(pod.config.api_key or pod.needs_key for pod in self.pods.values())
            if not any(group.keyed for group in self._by_key.values()):
                self._by_key = {}
        return self._by_key

    def has_keys(self) -> bool:
        self.by_key()
        return self._has_keys or self._api_key is not None

    def blame(self, engine: Engine, failure: Failure, *, is_proven: bool) -> None:
        """Count a failure towards ejection. It `is_proven` if another pod served the request."""
        now, group = time.monotonic(), _peer_group(engine.pod)
        pods = (pod for pod in self.pods.values() if pod.healthy and _peer_group(pod) == group)
        engines = engines_of(uncordoned(pods))
        others = (each for each in engines if each is not engine and each.is_present)
        peers = [each.failure_stats for each in others if not each.progress.is_stalled]
        if engine.pod.only_prefills:  # its peers include doing without one, which never fails
            peers.append(FailureStats())
        if engine.failure_stats.count(peers, now, is_proven=is_proven):
            pause_s = engine.failure_stats.ejected_until - now
            log.warning("pod %s: ejected for %g s; %s", engine.name, pause_s, failure.cause)
            self._forget()

    def _group(self, name: str, now: float) -> ModelPods:
        pods = [pod for pod in self.pods.values() if name in pod.cards]
        usable, engines = self.usable(name), engines_of(pods)
        lengths = {pod.max_model_len for pod in pods}
        info = ModelInfo(
            name,
            pods[0].model if pods else None,
            name if pods and pods[0].cards[name].parent else None,
            tuple(pod.address for pod in usable),
            tuple(dict.fromkeys(pod.root for pod in pods if pod.healthy)),
            min(lengths) if len(lengths) == 1 and ANY_LENGTH not in lengths else None,
            len(engines),
            any(pod.only_prefills for pod in uncordoned(usable)),
            frozenset(pod.address for pod in usable if pod.is_cordoned),
        )
        ends = (engine.failure_stats.ejected_until for engine in engines)
        return ModelPods(
            info,
            pods,
            sorted(engines, key=attrgetter("name", "dp_rank")),
            min(lengths, default=0),
            eligible((pod for pod in usable if not pod.only_prefills), now),
            scorable(pods, now),
            min((end for end in ends if end > now), default=math.inf),
        )

    def _known_as(self, name: str) -> ModelPods:
        """SGLang lists an adapter by its name, and is asked for it as `base:name`."""
        if (found := self.serving(name)).pods or ":" not in name:
            return found
        base, _, adapter = name.partition(":")
        adapted = self.serving(adapter)
        return adapted if adapted.pods and adapted.pods[0].cards[adapter].parent == base else found

    def _forget(self) -> None:
        self._by_model.clear()
        self._by_key = None
        self.on_change()

    def _start(self, config: PodConfig) -> Pod:
        self._authorize(pod := Pod(config, self._indexer, self._forget))
        if self._prober:
            self._prober.start(pod)
        return pod

    def _authorize(self, pod: Pod) -> None:
        key = pod.config.api_key or self._api_key
        pod.address.authorization = f"Bearer {key}" if key else None


def no_healthy_pod() -> ApiError:
    said = "every pod that could take this is unhealthy or cordoned; GET /kv/v1/pods says which"
    return ApiError(503, said, "no_healthy_pod")


async def await_first_probes(pods: Iterable[Pod]) -> None:
    """Wait briefly, so that a pod which is up is usable at once, and one that hangs delays none."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FIRST_PROBE_WAIT_S):
            for pod in list(pods):
                await pod.probed.wait()


async def await_first_healthy(pods: Collection[Pod]) -> None:
    """Wait for one of the pods that have yet to answer, or a restart's requests would all fail."""
    give_up_at = time.monotonic() + FIRST_POD_WAIT_S
    while time.monotonic() < give_up_at and not all(pod.probed.is_set() for pod in pods):
        if any(pod.config.url and pod.healthy for pod in pods):
            return
        await asyncio.sleep(0.02)


def _peer_group(pod: Pod) -> tuple[object, ...]:
    """A key that is equal for pods that can stand in for one another."""
    return pod.model, pod.only_prefills, pod.config.url is None


def _by_key(all_pods: list[Pod]) -> KeyedPods | None:
    # Of a pod that is down, only that it once needed a key is worth knowing.
    if not (pods := [pod for pod in all_pods if pod.needs_key or (pod.config.url and pod.healthy)]):
        return None
    ((key, taking),) = Counter(pod.accepted_key for pod in pods).most_common(1)
    return KeyedPods(
        [pod.address for pod in pods if pod.needs_key],
        [pod.address for pod in pods if pod.needs_key and (pod.healthy or pod.model is None)],
        [pod.address for pod in pods if not pod.needs_key],
        frozenset(pod.name for pod in all_pods),
        key.encode() if key and 2 * taking >= len(pods) else None,
    )
