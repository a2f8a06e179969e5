"""One pod and its engines: what it serves, whether it is up, and where its events come from."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container

from ...config import PodConfig
from ...config.addresses import Endpoints
from ...indexer.service.followed import FollowedPod, IndexStatus
from ...indexer.service.indexer import Indexer
from ..engines import client
from ..engines.client import EngineClient, KeyRefused, LocalError, PodError
from ..engines.models import ModelCard, PodAddress
from ..engines.tier import ForeignTier, reported_rates, reported_tier, tier_samples
from ..scheduling.target import Target
from .health import Health
from .outliers import FailureStats
from .progress import Progress

log = logging.getLogger(__name__)

ANY_LENGTH = 2**63  # the `max_model_len` of a pod that states none
GONE_S = 5.0  # without its publisher, after which a pod with no `url` is taken to be down


class PodStatus(IndexStatus):
    """An entry of GET /kv/v1/pods, which has one for each rank."""

    name: str
    dp_rank: int
    url: str | None
    model: str | None
    role: str | None
    healthy: bool
    problem: str | None
    in_flight: int = 0
    shared_in_flight: int = 0
    cordoned: bool = False


class Engine(Target):
    """One data-parallel rank of a pod: its load, its part of the index, and how well it serves."""

    def __init__(self, pod: "Pod", followed: FollowedPod) -> None:
        super().__init__(pod.name, followed.dp_rank, followed.model)
        self.pod, self.followed = pod, followed
        self.failure_stats = FailureStats()
        self.progress = Progress()
        self.is_asleep = False
        self.is_gone = False  # its pod has no `url`, and its publisher cannot be reached

    @property
    def is_present(self) -> bool:
        return not (self.is_asleep or self.is_gone)

    def problem(self, now: float) -> str | None:
        if self.is_gone:
            return "its publisher cannot be reached"
        if self.is_asleep:
            return "its engine is asleep"
        if self.progress.is_stalled:
            return "its engine has stalled: it takes requests, and gives no token"
        return self.failure_stats.problem(now)


class Pod:
    """One vLLM server, with an `Engine` for each of its data-parallel ranks."""

    def __init__(self, config: PodConfig, indexer: Indexer, on_change: Callable[[], None]) -> None:
        """`on_change` is called when anything changes that decides which requests it may get."""
        self.config = config
        self.name = config.name
        self.model = config.model
        self.address = PodAddress(config.name, config.url or "")
        self.only_prefills = config.role == "prefill"
        self.is_cordoned = False  # it gets only the requests for its stored responses
        self.health = Health(is_up=config.url is None, on_change=on_change)
        self.problem: str | None = None  # why it is unhealthy, or has no events
        self.cards: dict[str, ModelCard] = {}  # by the name that a request gives as `model`
        self.engines: dict[int, Engine] = {}  # by data-parallel rank
        self.max_model_len = ANY_LENGTH
        self.root = ""  # the Hugging Face name or the folder of its base model
        self.needs_key = False
        self.accepted_key: str | None = None  # kvfold's `Authorization`, if the pod takes it
        self.pinned: dict[int, Endpoints] = {}  # by rank; these overrule all others
        self.node: str | None = None  # its node's address, if discovery knows it
        self.probed = asyncio.Event()
        self.described_at = float("-inf")
        self.on_change = on_change
        self._indexer = indexer
        self._tier: Endpoints | None = None  # that is followed
        self._reported_tier: Endpoints | None = None
        self._tier_problem: str | None = None
        self._is_closed = False
        self._unready_for: str | None = None
        self._reported: dict[int, Endpoints] = {}  # by the pod itself
        self._take_cards([])
        self._follow()

    @property
    def healthy(self) -> bool:
        return self.health.is_up

    def rank_header(self, rank: int) -> int | None:
        """The value for `X-data-parallel-rank`, which numbers ranks within this pod.

        Events number them across all nodes of a deployment.
        """
        if len(self.engines) < 2:
            return None
        return rank - client.first_rank(self.cards.get(self.model or ""), self._reported)

    def status(self, in_service: Container[Engine]) -> list[PodStatus]:
        config, own, entries = self.config, self._unready_for or self.problem, []
        for rank in self.engines or range(config.dp_size or 1):
            entry = PodStatus(self.name, rank, config.url, self.model, config.role, False, own)
            entry.cordoned = self.is_cordoned
            if engine := self.engines.get(rank):
                of_events = self._indexer.fill_status(engine.followed, entry)
                of_engine = engine.problem(time.monotonic()) if self.healthy else None
                entry.healthy, entry.problem = engine in in_service, of_engine or own or of_events
                entry.problem = entry.problem or self._tier_problem
                if not (config.url or entry.subscribed) and entry.last_seq is None:
                    entry.healthy = False  # it has given no sign of life
                entry.in_flight, entry.shared_in_flight = engine.in_flight, engine.shared_requests
            entries.append(entry)
        return entries

    def report(self, problem: str | None) -> None:
        """Set its `problem`, and log a change."""
        if problem and problem != self.problem:
            log.warning("pod %s: %s", self.name, problem)
        elif not problem and (self.problem or not self.probed.is_set()):
            log.info("pod %s: up, serving %r", self.name, self.model)
        self.problem = problem

    def mark_down(self, problem: str) -> None:
        """Give it no traffic until a health check succeeds."""
        self.health.set_up(False)
        self.report(problem)

    def mark_unready(self, cause: str | None) -> None:
        """Give it no new requests for that cause, or with None, do so again."""
        if cause and not self._unready_for:
            log.info("pod %s: %s", self.name, cause)
        self._unready_for = cause
        self.health.set_ready(cause is None)

    def pin(self, rank: int, events: str | None, replay: str | None = None) -> None:
        """Take that rank's events from there, or with None, no longer."""
        if events is None:
            del self.pinned[rank]
        else:
            self.pinned[rank] = Endpoints(events, replay)
        self._follow()
        if self.healthy:
            self.report(None)

    def learn_tier(self, page: bytes) -> None:
        """Read its tier from its /metrics, and follow that unless the settings name one."""
        samples = tier_samples(page)
        rates = reported_rates(samples)
        for engine in self.engines.values():
            engine.tier = rates
        if self.config.tier or self._is_closed:
            return
        own = [engine.followed.endpoints for engine in self.engines.values()]
        try:
            tier, problem = reported_tier(samples, self.address.url, own, self.node), None
        except ForeignTier as error:
            tier, problem = None, f"{error}; set this pod's `tier`"
        if problem and problem != self._tier_problem:
            log.warning("pod %s: %s", self.name, problem)
        self._tier_problem = problem
        if tier != self._reported_tier:
            uses = f"the cache tier at {tier.events}" if tier else "no cache tier"
            log.info("pod %s: uses %s", self.name, uses)
            self._reported_tier = tier
            self._follow()

    def describe_again(self) -> None:
        """Ask what it serves at its next health check."""
        self.described_at = float("-inf")

    def tick(self, now: float) -> None:
        for engine in self.engines.values():
            self._indexer.tick(engine.followed, now)
            # With no `url`, its publishers are the only sign of life.
            if not self.config.url and (subscription := engine.followed.subscription):
                was_gone, engine.is_gone = engine.is_gone, subscription.disconnected_s(now) > GONE_S
                if engine.is_gone != was_gone:
                    self.on_change()

    def close(self) -> None:
        self._is_closed = True
        for engine in self.engines.values():
            self._indexer.unfollow(engine.followed)
        if self._tier:
            self._indexer.unfollow_tier(self._tier)

    async def ask_for_adapters(self, pod_client: EngineClient) -> None:
        with contextlib.suppress(PodError):
            cards = await pod_client.models()
            self.cards |= {card.id: card for card in cards if card.parent}
            self.on_change()

    async def describe(self, pod_client: EngineClient) -> None:
        """Ask for its models and its endpoints. What it fails to say stays as it was."""
        try:
            cards = await pod_client.models()
            needs_key = bool(pod_client.authorization) and not await pod_client.takes_key([])
            self._note_key(needs_key, pod_client.authorization)
            self._take_cards(cards)
        except LocalError:
            raise
        except PodError as error:
            if isinstance(error, KeyRefused):
                self._note_key(True, None)
            if self.model is None:
                raise PodError(f"{error}; set `pod_api_key`, or this pod's `model`") from None
        if self.model is None:
            raise PodError(f"{pod_client.url}/v1/models lists no model; set this pod's `model`")

        problem = "its KV events are off; start it with $(kvfold pod-flags), or --kv-events-config"
        if not (self.config.events and self.config.dp_size):
            try:
                self._reported = await pod_client.sources()
            except PodError as error:
                problem = f"{error}; before vLLM 0.31, set this pod's `events` and `replay`"
        self._follow()
        self.described_at = time.monotonic()
        has_events = any(engine.followed.endpoints for engine in self.engines.values())
        self.report(None if has_events else f"its cache is unknown: {problem}")

    def set_engines(self, followed: list[FollowedPod]) -> None:
        """Have an engine for each of those. A rank that stays keeps its load and its health."""
        known = self.engines
        self.engines = {f.dp_rank: known.get(f.dp_rank) or Engine(self, f) for f in followed}
        for engine, each in zip(self.engines.values(), followed, strict=True):
            engine.followed, engine.model, engine.cache = each, each.model, each.cache
        if self.engines != known:
            self.on_change()

    def _note_key(self, needs_key: bool, accepted: str | None) -> None:
        if (needs_key, accepted) != (self.needs_key, self.accepted_key):
            self.needs_key, self.accepted_key = needs_key, accepted
            self.on_change()

    def _take_cards(self, cards: list[ModelCard]) -> None:
        before = self._offered()
        bases = (card.id for card in cards if card.parent is None)
        self.model = self.config.model or next(bases, self.model)
        self.cards = {card.id: card for card in cards}
        if self.model is not None:
            base = self.cards.setdefault(self.model, ModelCard(id=self.model))
            stated, self.root = getattr(base, "max_model_len", None), base.root or base.id
            self.max_model_len = stated if type(stated) is int and stated > 0 else ANY_LENGTH
        if self._offered() != before:
            self.on_change()

    def _offered(self) -> object:
        parents = {name: card.parent for name, card in self.cards.items()}
        return self.model, self.root, self.max_model_len, parents

    def _follow(self) -> None:
        """Have an engine for each rank, subscribed to where that rank now publishes."""
        if (model := self.model) is None:
            return
        wanted = client.endpoints_by_rank(self.config, self._reported)
        if self.pinned:
            own, wanted = wanted, wanted.copy() if self.config.dp_size or self._reported else {}
            for rank, (events, replay) in self.pinned.items():
                wanted[rank] = Endpoints(events, replay or (own.get(rank) or (None, None))[1])
        kept = {rank: engine.followed for rank, engine in self.engines.items()}
        tier, groups = client.tier_endpoints(self.config) or self._reported_tier, self.config.groups
        for rank, old in list(kept.items()):
            is_same = rank in wanted and (old.model, old.endpoints) == (model, wanted[rank])
            # A rank with no events has a cache only while it has a tier.
            if not is_same or (old.tier != tier and not old.endpoints):
                self._indexer.unfollow(kept.pop(rank), will_return=True)
            elif old.tier != tier:
                self._indexer.change_tier(old, tier)
        for rank in sorted(wanted.keys() - kept.keys()):
            kept[rank] = self._indexer.follow(self.name, rank, model, wanted[rank], groups, tier)
        self.set_engines([kept[rank] for rank in wanted])
        if tier != self._tier:
            if self._tier:
                self._indexer.unfollow_tier(self._tier)
            if tier:
                self._indexer.follow_tier(tier)
            self._tier = tier
