"""Probes a pod and collects the evidence that `diagnosis.py` interprets."""

import asyncio
import contextlib
import random
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, Field, TypeAdapter

from ..config import PodConfig, Settings
from ..config.addresses import Endpoints
from ..decoder import BlockStored, DecodeError, decode_batch
from ..indexer import PodCache, PrefixIndex
from ..router.engines.client import (
    EngineClient,
    PodError,
    endpoints_by_rank,
    first_rank,
    reachable,
    tier_endpoints,
)
from ..router.engines.models import ModelCard
from ..router.engines.tier import ForeignTier, reported_tier, tier_samples
from ..router.net.upstream import ConnectionPool
from ..router.rendering.errors import RenderError
from ..router.rendering.prompt import Api, render
from ..router.rendering.renderer import tokenizer_source
from ..router.rendering.tokenizer import Tokenizer, TokenizerError
from . import event_probe

PROBE_IDS = range(32, 128)  # every vocabulary has them
PROBE_BLOCKS = 3
MIN_PROBE, DEFAULT_PROBE = 256, 1200  # tokens; mamba models' blocks are of several hundred
PROBE_TIMEOUT_S = 60.0  # it may wait behind other requests
EVENTS_WITHIN_S, POLL_S, SETTLE_S = 3.0, 0.05, 0.3
TEXT = (
    "Prefix caching, 2048 tokens at 3.14 ms:\n\n\tdef  f(x): return x  # naïve café, 缓存 🙂 It's"
)
_ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}}
_FUNCTION = {"name": "weather", "description": "The forecast", "parameters": _ARGUMENTS}
_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
SAMPLES: dict[str, tuple[Api, dict[str, Any]]] = {
    "completions": ("completions", {"prompt": TEXT}),
    "chat": ("chat", {"messages": [_USER]}),
    "agent": ("chat", {"messages": [_SYSTEM, _USER], "tools": _TOOLS}),
}
_PIXEL = (  # a PNG
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4//8/AAX+Av4N70a4AAAAAElFTkSuQmCC"
)
_IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_PIXEL}"}}
_WORDS = {"type": "text", "text": "Hi"}
WITH_IMAGE = {"messages": [{"role": "user", "content": [_WORDS, _IMAGE]}]}
WITHOUT_IMAGE = {"messages": [{"role": "user", "content": [_WORDS]}]}
_CONNECTOR = re.compile(rb"^vllm:external_prefix_cache_queries_total\S* (\S+)", re.MULTILINE)
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)

_CACHED_TOKENS = AliasPath("usage", "prompt_tokens_details", "cached_tokens")
_IDS_OF_FIRST_CHOICE = AliasPath("choices", 0, "prompt_token_ids")
_BOOLEANS: dict[bytes | None, bool] = {b"True": True, b"False": False}

LoadTokenizer = Callable[[str, Path | None], Awaitable[Tokenizer]]


class ModelNotServed(PodError):
    """The pod lists no model, or not the one that its settings name."""


class _Completion(BaseModel):
    cached_tokens: int | None = Field(None, validation_alias=_CACHED_TOKENS)
    chat_ids: list[int] | None = Field(None, validation_alias="prompt_token_ids")
    ids: list[int] | None = Field(None, validation_alias=_IDS_OF_FIRST_CHOICE)


class _Tokens(BaseModel):
    tokens: list[int]


@dataclass
class RankEvidence:
    """The evidence about one rank's publisher. None stands for what could not be found out."""

    dp_rank: int
    endpoints: Endpoints | None
    own_endpoint: str | None  # as the pod was given it
    cache: PodCache
    live: event_probe.Batches | None = None
    replayed: event_probe.Batches | None = None
    probe: list[int] = field(default_factory=list)
    was_probed: bool = False
    probe_error: PodError | None = None
    probe_is_live: bool = False  # a batch on the live socket has stored it
    malformed: str | None = None  # what was wrong with a batch
    predicted: int | None = None
    cached: int | None = None  # of the second probe, by the engine


@dataclass
class Evidence:
    config: PodConfig
    error: PodError | None = None  # why it cannot be asked
    card: ModelCard | None = None
    caches_prefixes: bool | None = None  # according to its /metrics
    block_size: int | None = None  # likewise
    sources_error: str | None = None
    ranks: list[RankEvidence] = field(default_factory=list)
    tier: str | None = None
    tier_error: str | None = None  # why the one that the pod names is not followed
    tier_listens: bool = False
    tier_has_probe: bool = False
    has_connector: bool = False  # it has looked outside its own cache for a prompt
    takes_images: bool = False
    renders_images: bool = False
    tokenizer: str | None = None
    tokenizer_is_named: bool = False  # by the settings
    tokenizer_error: TokenizerError | None = None
    renderer: str | None = None  # what the pod renders chats with, if not with a template
    has_library: bool = False  # kvfold has that renderer's library too
    our_ids: dict[str, list[int] | RenderError] = field(default_factory=dict)  # by sample
    pod_ids: dict[str, list[int] | PodError] = field(default_factory=dict)
    can_tokenize: bool = False


async def examine(
    config: PodConfig, settings: Settings, pool: ConnectionPool, load: LoadTokenizer
) -> Evidence:
    key, evidence = config.api_key or settings.pod_api_key, Evidence(config)
    client = EngineClient(pool, config.url or "", f"Bearer {key}" if key else None)
    reported = await _describe_pod(client, evidence) if config.url else {}
    try:
        sources = {rank: reachable(client.url, *found) for rank, found in reported.items()}
    except PodError as error:
        sources, evidence.sources_error = {}, str(error)
    try:
        by_rank = endpoints_by_rank(config, sources)
    except PodError as error:
        by_rank, evidence.sources_error = dict.fromkeys(sources or [0]), str(error)
    index = PrefixIndex()
    for dp_rank, endpoints in by_rank.items():
        own = reported[dp_rank].events if dp_rank in reported else None
        cache = index.add_pod(config.name, f"rank {dp_rank}", groups=config.groups)
        evidence.ranks.append(RankEvidence(dp_rank, endpoints, own, cache))
    tier = tier_endpoints(config) or await _ask_for_tier(client, evidence)
    evidence.tier = tier.events if tier else None
    async with (
        event_probe.listening(evidence.tier) if evidence.tier else contextlib.nullcontext() as tiers
    ):
        await asyncio.gather(
            _compare_tokens(client, evidence, settings, load),
            _try_an_image(client, evidence),
            *(_follow_a_probe(client, evidence, rank, index) for rank in evidence.ranks),
        )
        await _check_tier(client, evidence, tiers)
    return evidence


async def _describe_pod(client: EngineClient, evidence: Evidence) -> dict[int, Endpoints]:
    """Record the pod's model and cache settings, and return the endpoints that it reports."""
    model = evidence.config.model
    try:
        await client.check_health()
        cards = await client.models()
        served = (card for card in cards if (card.id == model if model else card.parent is None))
        if (card := next(served, None)) is None:
            listed = ", ".join(repr(card.id) for card in cards) or "no model"
            wanted = f", not {model!r}" if model else ""
            raise ModelNotServed(f"{client.url}/v1/models lists {listed}{wanted}")
        evidence.card = card
    except PodError as error:
        evidence.error = error
    with contextlib.suppress(PodError):
        if found := _CACHE_CONFIG.search(await client.metrics()):
            labels = dict(re.findall(rb'(\w+)="([^"]*)"', found[1]))
            evidence.caches_prefixes = _BOOLEANS.get(labels.get(b"enable_prefix_caching"))
            block = labels.get(b"block_size", b"")
            evidence.block_size = int(block[:6]) if block.isdigit() else None
    try:
        return await client.reported_sources()
    except PodError as error:
        evidence.sources_error = str(error)
        return {}


async def _ask_for_tier(client: EngineClient, evidence: Evidence) -> Endpoints | None:
    try:
        page = await client.metrics() if evidence.card else b""
        return reported_tier(
            tier_samples(page), client.url, [rank.endpoints for rank in evidence.ranks]
        )
    except ForeignTier as error:
        evidence.tier_error = str(error)
    except PodError:
        pass
    return None


async def _check_tier(
    client: EngineClient, evidence: Evidence, batches: event_probe.Batches | None
) -> None:
    """Record whether a connector stored the probes in the tier, and counted them in /metrics."""
    evidence.tier_listens = batches is not None
    if not (probes := [rank.probe for rank in evidence.ranks if rank.was_probed]):
        return
    if batches is not None:
        evidence.tier_has_probe = all([await _wait_for_store(probe, batches) for probe in probes])
    with contextlib.suppress(PodError, ValueError):
        evidence.has_connector = any(map(float, _CONNECTOR.findall(await client.metrics())))


async def _try_an_image(client: EngineClient, evidence: Evidence) -> None:
    """Record whether the pod renders images. A text model refuses one, or gives it no token."""
    if evidence.card:
        body, tokens = {"model": evidence.card.id, **WITH_IMAGE}, TypeAdapter(_Tokens)
        with contextlib.suppress(PodError):
            seen = await client.post("/tokenize", body, tokens, timeout_s=PROBE_TIMEOUT_S)
            bare = await client.post("/tokenize", body | WITHOUT_IMAGE, tokens)
            if len(seen.tokens) <= len(bare.tokens):
                return
            evidence.takes_images = True
            route = "/v1/chat/completions/render"
            await client.post(route, body, TypeAdapter(dict), timeout_s=PROBE_TIMEOUT_S)
            evidence.renders_images = True


async def _follow_a_probe(
    client: EngineClient, evidence: Evidence, rank: RankEvidence, index: PrefixIndex
) -> None:
    """Send a probe twice and record its events. As token ids, it works with a wrong tokenizer."""
    ids = rank.probe = random.choices(PROBE_IDS, k=_probe_length(evidence))

    async def send() -> int | None:
        assert evidence.card
        body = {"model": evidence.card.id, "prompt": ids, "max_tokens": 1}
        first = first_rank(evidence.card, (each.dp_rank for each in evidence.ranks))
        pinned = rank.dp_rank - first if len(evidence.ranks) > 1 else None
        return (await _complete(client, "/v1/completions", body, pinned)).cached_tokens

    events, replay = rank.endpoints or (None, None)
    async with event_probe.listening(events) if events else contextlib.nullcontext() as rank.live:
        try:
            if evidence.card:
                await send()
                rank.was_probed = True
        except PodError as error:
            rank.probe_error = error
        if rank.live is not None:
            rank.probe_is_live = await _wait_for_store(ids, rank.live)
        await asyncio.sleep(SETTLE_S)
    if replay:
        rank.replayed = await event_probe.replayed(replay, min(rank.live or [0]))
    batches = rank.live or rank.replayed or {}
    for payload in batches.values():
        if not rank.cache.try_apply(payload):
            rank.malformed = rank.malformed or str(rank.cache.decode_error(payload))
    hit = sum(each.hit_tokens for each in index.score(rank.cache.model, ids))
    rank.predicted = hit if hit or rank.probe_is_live else None
    try:
        rank.cached = await send() if rank.was_probed else None
    except PodError as error:
        rank.probe_error = error


def _probe_length(evidence: Evidence) -> int:
    block = evidence.block_size
    wanted = DEFAULT_PROBE if block is None else max(PROBE_BLOCKS * block, MIN_PROBE)
    context = getattr(evidence.card, "max_model_len", None)
    return min(wanted + 1, context - 1) if isinstance(context, int) and context > 1 else wanted + 1


async def _wait_for_store(ids: list[int], batches: event_probe.Batches) -> bool:
    """Return whether a batch stores a part of `ids` within EVENTS_WITHIN_S."""
    looked_at = 0
    for _ in range(int(EVENTS_WITHIN_S / POLL_S)):
        payloads = list(batches.values())
        if any(_stores(payload, bytes(ids)) for payload in payloads[looked_at:]):
            return True
        looked_at = len(payloads)
        await asyncio.sleep(POLL_S)
    return False


def _stores(payload: bytes, probe: bytes) -> bool:
    with contextlib.suppress(DecodeError):
        for event in decode_batch(payload).events:
            tokens = event.token_ids[:16] if isinstance(event, BlockStored) else ()
            head = [token if isinstance(token, int) else token[0] for token in tokens]
            if len(head) > 3 and all(each in PROBE_IDS for each in head) and bytes(head) in probe:
                return True
    return False


async def _compare_tokens(
    client: EngineClient, evidence: Evidence, settings: Settings, load: LoadTokenizer
) -> None:
    if not (card := evidence.card):
        return
    named, tokenizer = settings.for_model(card.id), None
    evidence.tokenizer = tokenizer_source(named, card.root or card.id)
    evidence.tokenizer_is_named = named.tokenizer is not None
    try:
        if evidence.tokenizer:
            tokenizer = await load(evidence.tokenizer, named.chat_template)
            evidence.renderer = tokenizer.renderer
            evidence.has_library = tokenizer.library is not None
    except TokenizerError as error:
        evidence.tokenizer_error = error
    for name, (api, sample) in SAMPLES.items():
        body = {"model": card.id, **sample}
        try:
            evidence.our_ids[name] = list(render(body, api, tokenizer)[0])
        except RenderError as error:
            evidence.our_ids[name] = error
        try:
            evidence.pod_ids[name] = await _pod_ids(client, evidence, api, body)
        except PodError as error:
            evidence.pod_ids[name] = error


async def _pod_ids(
    client: EngineClient, evidence: Evidence, api: Api, body: dict[str, Any]
) -> list[int]:
    with contextlib.suppress(PodError):
        tokens = (await client.post("/tokenize", body, TypeAdapter(_Tokens))).tokens
        evidence.can_tokenize = True
        return tokens
    route = "/v1/chat/completions" if api == "chat" else "/v1/completions"
    reply = await _complete(client, route, body | {"max_tokens": 1, "return_token_ids": True})
    if ids := reply.chat_ids or reply.ids:
        return ids
    raise PodError(f"{client.url} has neither /tokenize nor `return_token_ids`")


async def _complete(
    client: EngineClient, route: str, body: dict[str, Any], dp_rank: int | None = None
) -> _Completion:
    return await client.post(route, body, TypeAdapter(_Completion), dp_rank, PROBE_TIMEOUT_S)
