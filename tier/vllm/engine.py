"""Reads an engine's settings for the tier. All differences between releases are here."""

import hashlib
import os
import re
from array import array
from typing import Literal

import vllm
from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.request import Request

from ...config import addresses
from ...config.fields import nearest
from ..access import SharedKey, key_for
from ..client import Client
from ..event_sockets import host_bound_by
from ..layout import Group, Namespace
from ..pages import Pages
from ..protocol import Content, TierError
from . import identity, release

OPTIONS = ("tier", "key_file", "namespace", "events")
# Their KV for a block depends on the token after it.
DRAFTS_THAT_READ_AHEAD = ("eagle", "eagle3", "mtp", "dflash", "dspark")
# By the name of a group's spec (up to 0.34) or manager. A subclass may have rules of its own.
KINDS: dict[str, Literal["full_attention", "sliding_window", "mamba"]] = {
    "FullAttention": "full_attention",
    "MLAAttention": "full_attention",
    "SinkFullAttention": "full_attention",
    "SlidingWindow": "sliding_window",
    "SlidingWindowMLA": "sliding_window",
    "ChunkedLocalAttention": "sliding_window",  # it never looks back further than its span
    "Mamba": "mamba",
}


class Unsupported(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"KvfoldConnector cannot serve {what}")


def address_of(config: VllmConfig) -> str:
    options = config.kv_transfer_config.kv_connector_extra_config
    for key, value in options.items():
        if key not in OPTIONS:
            hint = f"did you mean {near!r}?" if (near := nearest(key, OPTIONS)) else ""
            raise Unsupported(f"the option {key!r}; {hint or 'it has ' + ', '.join(OPTIONS)}")
        if not isinstance(value, str):
            raise Unsupported(f"{value!r} as its {key!r}, which must be a string")
    if options.get("events", "auto") != "auto":
        raise Unsupported(f"{options['events']!r} as its 'events', which can only be 'auto'")
    try:
        return addresses.zmq_endpoint(options.get("tier", addresses.DEFAULT_TIER))
    except ValueError as error:
        raise Unsupported(f"that 'tier': {error}") from None


def key_of(config: VllmConfig) -> SharedKey | None:
    file = config.kv_transfer_config.kv_connector_extra_config.get("key_file")
    try:
        return key_for(address_of(config), file, "the option 'key_file'")
    except TierError as error:
        raise Unsupported(f"that 'tier': {error}") from None


def connect(
    config: VllmConfig, namespace: Namespace, pages: Pages | None = None, rank: int = 0
) -> Client:
    instance = config.kv_transfer_config.engine_id
    address, key, host = address_of(config), key_of(config), events_host_of(config)
    return Client(address, instance, namespace, pages, rank, key=key, events_host=host)


def events_host_of(config: VllmConfig) -> str | None:
    """Return the address of the pod's own events, if the tier is to publish there too."""
    own, options = config.kv_events_config, config.kv_transfer_config.kv_connector_extra_config
    publishes = own and own.enable_kv_cache_events and own.publisher == "zmq"
    is_asked = "events" in options and address_of(config).startswith("ipc://")
    return host_bound_by(own.endpoint, get_ip) if publishes and is_asked else None


def refuse_unsupported(config: VllmConfig) -> None:
    if release.running() < release.OLDEST:
        raise Unsupported("vLLM {}; it needs {}.{}".format(vllm.__version__, *release.OLDEST))
    cache, parallel, draft = config.cache_config, config.parallel_config, config.speculative_config
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        raise Unsupported('an engine without "kv_load_failure_policy":"recompute"')
    if parallel.decode_context_parallel_size > 1:
        raise Unsupported("--decode-context-parallel-size above 1")
    if parallel.prefill_context_parallel_size > 1:
        raise Unsupported("--prefill-context-parallel-size above 1")
    if parallel.nnodes_within_dp > 1 and address_of(config).startswith("ipc://"):
        raise Unsupported("--nnodes above 1 over ipc://, as all ranks must reach one server")
    if config.diffusion_config is not None:
        raise Unsupported("a diffusion model")
    if draft and draft.method in DRAFTS_THAT_READ_AHEAD and not lookahead_of(config):
        raise Unsupported(f"{draft.method!r} drafts without lookahead hashes, which need vLLM 0.34")
    if "xxhash" in cache.prefix_caching_hash_algo and "PYTHONHASHSEED" not in os.environ:
        algorithm = f"--prefix-caching-hash-algo {cache.prefix_caching_hash_algo}"
        raise Unsupported(f"{algorithm} without PYTHONHASHSEED, as no two pods' hashes would agree")
    for model in identity.models_of(config):
        source = identity.source_of(model)
        is_commit = re.fullmatch("[0-9a-f]{40}", identity.revision_of(model))
        is_named = "namespace" in config.kv_transfer_config.kv_connector_extra_config
        if not (is_commit or is_named or os.path.exists(source)):  # noqa: PTH110
            fix = "set the option 'namespace', and change it whenever they change"
            raise Unsupported(f"weights that it cannot identify, {source}; {fix}")


def lookahead_of(config: VllmConfig) -> int:
    return int(getattr(config, "num_hash_lookahead_tokens", 0))


def groups_of(cache: KVCacheConfig) -> tuple[Group, ...]:
    if not cache.kv_cache_groups:
        raise Unsupported("a model without a KV cache")
    groups = []
    for number, group in enumerate(cache.kv_cache_groups):
        if hasattr(group, "manager_config"):
            rules, name = group.manager_config.params, group.manager_cls.__name__
            block_size = group.block_size
        else:
            rules = group.kv_cache_spec
            rules = next(iter(getattr(rules, "kv_cache_specs", {}).values()), rules)
            name, block_size = type(rules).__name__, rules.block_size
        kind = KINDS.get(name.removesuffix("Manager").removesuffix("Spec"))
        if not kind or group.host_resident or number not in cache.prefix_cacheable_group_ids:
            raise Unsupported(f"KV-cache group {number}, a {name}")
        window = 0
        if kind == "sliding_window":
            window = getattr(rules, "attention_chunk_size", None) or rules.sliding_window
            window += getattr(rules, "extra_retained_tokens", 0)
        groups.append(Group(kind, block_size, window))
    return tuple(groups)


def specs_of(cache: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
    """Return each group's KV-cache specs, by layer."""
    found = []
    for group in cache.kv_cache_groups:
        whole = getattr(group, "kv_cache_spec", group)
        each = getattr(whole, "kv_cache_specs", {})
        found.append({name: each.get(name, whole) for name in group.layer_names})
    return found


def ranks_share_one_copy(config: VllmConfig, cache: KVCacheConfig) -> bool:
    replicas, ranks = cache.kv_tp_replicas, config.parallel_config.tensor_parallel_size
    return bool(config.model_config.use_mla and replicas == ranks)


class RequestChunks:
    """A vLLM request, as the planner sees it. `salt` is what its block hashes leave out."""

    def __init__(
        self, request: Request, namespace: Namespace, hash_block_size: int, salt: bytes = b""
    ) -> None:
        self.request, self._salt = request, salt
        self._size, self._lookahead = namespace.block_size, namespace.layout.lookahead
        self._step = namespace.block_size // hash_block_size

    @property
    def num_tokens(self) -> int:
        return int(self.request.num_tokens)

    def block_hashes(self, start: int, stop: int) -> list[bytes]:
        """Return the engine's own block hashes at the ends of those chunks."""
        step = self._step
        return list(self.request.block_hashes[(start + 1) * step - 1 : stop * step : step])

    def hashes(self, start: int, stop: int) -> list[bytes]:
        own = self.block_hashes(start, stop)
        return [hashlib.sha256(self._salt + each).digest() for each in own] if self._salt else own

    def content(self, chunk: int) -> Content:
        request, start = self.request, chunk * self._size
        stop = start + self._size + self._lookahead
        tagged, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, stop, 0)
        keys = kv_cache_utils.to_event_extra_keys([tagged])[0]
        keys = keys and tuple(key.hex() if isinstance(key, bytes) else key for key in keys)
        tokens = array("I", request.all_token_ids[start:stop]).tobytes()
        try:
            return Content(tokens, request.lora_request and request.lora_request.lora_name, keys)
        except ValueError:  # too long for an event: pods still find the chunk, but no router does
            return Content(tokens, None, (hashlib.sha256(ascii(keys).encode()).hexdigest(),))
