"""The settings, as validated models. docs/configuration.md describes each key."""

from collections import Counter
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    Field,
    model_validator,
)

from . import addresses
from .fields import (
    ONE_OR_MORE,
    Bindable,
    Endpoint,
    File,
    Key,
    Name,
    Port,
    Seconds,
    Secret,
    Section,
    Size,
    Source,
    Tokens,
    Url,
    Weight,
    Workers,
)
from .tenants import Alias, HeaderName, TenantConfig, TenantName, check_aliases, check_tenants

GroupKind = Literal[
    "full_attention",
    "mla_attention",
    "sink_full_attention",
    "sliding_window",
    "sliding_window_mla",
    "chunked_local_attention",
    "mamba",
]
MAX_GROUPS = 64  # of one pod; published models have at most about a dozen
MAX_DP_SIZE = 1024
MAX_BLOCKS_PER_POD = 2_000_000  # 32 million tokens in blocks of 16, and about 150 MB of index
MAX_HOLD_S = 30.0  # met only in overload, and half of a common proxy timeout
MAX_HELD = 1024  # bounds the memory of their bodies, and the cost of a dispatch


class GroupConfig(Section):
    """The layout of one KV-cache group, for engines whose events do not give it."""

    group_idx: Annotated[int, Field(ge=0, lt=MAX_GROUPS)] = 0
    kind: GroupKind | None = None
    block_size: Tokens | None = None
    sliding_window: Tokens | None = None
    attention_chunk_size: Tokens | None = None
    drop_last_block: bool = False


class PodConfig(Section):
    """One engine server. A plain string stands for its `url`."""

    url: Url | None = None
    name: str = ""
    model: Name | None = None
    events: Endpoint | None = None
    replay: Endpoint | None = None
    dp_size: Annotated[int, Field(ge=1, le=MAX_DP_SIZE)] | None = None
    groups: list[GroupConfig] = []
    role: Literal["both", "prefill", "decode"] = "both"
    tier: Endpoint | None = None
    tier_replay: Endpoint | None = None
    api_key: Key | None = Field(default=None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_url(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.url is None and (self.events is None or self.model is None):
            raise ValueError("a pod needs `url`, or else both `events` and `model`")
        if self.replay and not self.events:
            raise ValueError("`replay` needs `events`; leave both out to learn them from the pod")
        if self.tier_replay and not self.tier:
            raise ValueError("`tier_replay` needs `tier`, the tier's --events address")
        for endpoint in filter(None, (self.events, self.replay, self.tier, self.tier_replay)):
            if self.url is None and addresses.names_no_host(endpoint):
                raise ValueError(f"{endpoint!r} names no host; put in the pod's address")
        for endpoint in filter(None, (self.events, self.replay)):
            addresses.for_rank(endpoint, (self.dp_size or 1) - 1)
        if len({group.group_idx for group in self.groups}) < len(self.groups):
            raise ValueError("each entry of `groups` needs a `group_idx` of its own")
        address = urlsplit(self.url or self.events or "")
        self.name = self.name or address.netloc or address.path
        if not self.name.isprintable():
            raise ValueError(f"the name {self.name!r} has a character that cannot be printed")
        return self


class ModelConfig(Section):
    """The tokenizer and chat template of one model."""

    tokenizer: Source | None = None
    chat_template: File | None = None


class MediumWeights(Section):
    """The worth of a cached token on each medium, relative to one that needs no loading."""

    GPU: Weight = 1.0
    CPU: Weight = 0.8
    STORAGE: Weight = 0.3
    UNKNOWN: Weight = 0.3

    @model_validator(mode="before")
    @classmethod
    def _ignore_case(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError(f"{data!r} is not a mapping, such as {{CPU: 0.5}}")
        return {str(k).upper(): v for k, v in data.items()} if isinstance(data, dict) else data


class Settings(Section):
    """All the settings of `kvfold serve`."""

    pods: list[PodConfig] = []
    host: Name = "127.0.0.1"
    port: Port = 8080
    workers: Workers = 1
    tokenizer: Source | None = None
    chat_template: File | None = None
    models: dict[str, ModelConfig] = {}
    medium_weights: MediumWeights = MediumWeights()
    admin_key: Secret | None = Field(default=None, repr=False)
    pod_api_key: Key | None = Field(default=None, repr=False)
    tenants: dict[TenantName, TenantConfig] = {}
    tenant_header: HeaderName | None = None
    cache_secret: Secret | None = Field(default=None, repr=False)
    aliases: dict[Name, Alias] = {}
    pod_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    max_hold_s: Seconds = MAX_HOLD_S
    max_held_requests: Annotated[int, Field(ge=0)] = MAX_HELD
    reply_timeout_s: Annotated[Seconds, Field(gt=0)] = 1800.0
    client_timeout_s: Annotated[Seconds, Field(gt=0)] = 60.0
    drain_s: Seconds = 30.0
    max_body_bytes: Size = ByteSize(64 << 20)
    max_buffered_bytes: Size = ByteSize(256 << 20)
    max_blocks_per_pod: Annotated[int, Field(ge=1, lt=2**32)] = MAX_BLOCKS_PER_POD
    state_dir: File | None = None
    snapshot_interval_s: Annotated[Seconds, Field(gt=0)] = 10.0
    record: File | None = None
    record_max_bytes: Size = ByteSize(1 << 30)
    record_keep: Annotated[int, Field(ge=0)] | None = None
    log_format: Literal["text", "json"] = "text"
    log_requests: bool = False
    local_prefill_tokens: Annotated[int, Field(ge=0)] = 128
    k8s_selector: Name | None = None
    k8s_namespace: Name | None = None
    k8s_port: Annotated[Port, Field(ge=1)] = 8000
    k8s_api_url: Url | None = None
    k8s_token_file: File | None = None
    k8s_ca_file: File | None = None
    events_listen: Annotated[list[Bindable], ONE_OR_MORE] = []
    peer: Annotated[list[Url], ONE_OR_MORE] = []
    valkey: Name | None = Field(default=None, repr=False)
    picker_port: Port | None = None
    picker_tls_cert: File | None = None
    picker_tls_key: File | None = None
    picker_ca: File | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, count in Counter(pod.name for pod in self.pods).items():
            if count > 1:
                raise ValueError(f"{count} pods are named {name!r}; list each pod once")
        if self.tls_key and not self.tls_cert:
            raise ValueError("`tls_key` needs `tls_cert`")
        if (self.picker_tls_key or self.picker_ca) and not self.picker_tls_cert:
            raise ValueError("`picker_tls_key` and `picker_ca` need `picker_tls_cert`")
        if not self.k8s_selector and (self.k8s_namespace or self.k8s_api_url):
            raise ValueError("Kubernetes needs `k8s_selector`, the pods' labels, such as app=vllm")
        check_tenants(self.tenants, self.tenant_header)
        check_aliases(self.aliases)
        has_keys = self.pod_api_key or any(pod.api_key for pod in self.pods)
        if self.tenants and has_keys and self.picker_is_open():
            raise ValueError(
                "with `tenants`, the picker gives the pods' key to whoever calls it; "
                "set `picker_ca`, so that only your proxy can, or a loopback `host`"
            )
        return self

    def room_for_bodies(self, workers: int = 1) -> int:
        """Return a worker's share of `max_buffered_bytes`, raised so that the largest body fits."""
        return max(self.max_buffered_bytes // workers, self.max_body_bytes)

    def counts_usage(self) -> bool:
        """Return whether the tokens that each request uses are counted."""
        return self.log_requests or bool(self.tenants)

    def picker_is_open(self) -> bool:
        """Return whether any machine that reaches the picker's port may call it."""
        return not (self.picker_port is None or self.picker_ca or addresses.is_loopback(self.host))

    def model_configs(self) -> list[ModelConfig]:
        """Return every combination of tokenizer and template that the settings name."""
        common = ModelConfig(tokenizer=self.tokenizer, chat_template=self.chat_template)
        return [common, *map(self.for_model, self.models)]

    def for_model(self, model: str) -> ModelConfig:
        """Return the model's own entry in `models`, completed from the top-level keys."""
        own = self.models.get(model, ModelConfig())
        return ModelConfig(
            tokenizer=own.tokenizer or self.tokenizer,
            chat_template=own.chat_template or self.chat_template,
        )
