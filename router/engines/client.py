"""Asking a pod about itself over HTTP."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import Annotated, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from ...config import PodConfig, addresses
from ...config.addresses import Endpoints
from ...config.loading import describe_errors
from ...config.settings import MAX_DP_SIZE
from ..net.relay import RANK_HEADER
from ..net.upstream import BadCertificate, ConnectionPool, Headers, HttpError, OutOfResources
from .models import ModelCard

TIMEOUT_S = 5.0
MAX_BYTES = 64 << 20
_MIN_REQUESTS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1, "stream": True},
    "/v1/embeddings": {"input": "Hi"},
    "/pooling": {"input": "Hi"},
}
_KEY_REFUSED = (401, 403)

_T = TypeVar("_T")


class PodError(Exception):
    """The pod did not answer, or not as an engine does."""


class NoSuchRoute(PodError):
    pass


class NoAnswer(PodError):
    """Not even a refusal came in time."""


class KeyRefused(PodError):
    pass


class Untrusted(PodError):
    """The pod's TLS certificate could not be verified."""


class LocalError(PodError):
    """kvfold could not ask, through no fault of the pod's."""


class _ModelList(BaseModel):
    data: list[ModelCard]


class _Source(BaseModel):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _SglangSource(BaseModel):
    endpoint_host: str = "*"
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: Annotated[int, Field(ge=1, le=MAX_DP_SIZE)] = 1


class _SglangInfo(BaseModel):
    kv_events: _SglangSource | None


_MODEL_LIST = TypeAdapter(_ModelList)
_SOURCES = TypeAdapter(dict[int, _Source | None])
_SGLANG_INFO = TypeAdapter(_SglangInfo)


class EngineClient:
    """kvfold's own calls to one pod. They raise `PodError`."""

    def __init__(self, pool: ConnectionPool, url: str, authorization: str | None) -> None:
        self.url = url
        self._pool = pool
        self.authorization = authorization

    async def check_health(self) -> None:
        """Raise unless the pod is up. vLLM answers 503 once its engine has died; a 4xx is up."""
        status, _ = await self._call("/health")
        if status >= 500:
            raise PodError(f"{self.url}/health answered {status}")

    async def models(self) -> list[ModelCard]:
        return (await self._fetch("/v1/models", _MODEL_LIST)).data

    async def takes_key(self, key: Headers) -> bool:
        """Whether the pod lets in a client that sends those headers."""
        async with self._in_time("/v1/models"):
            status, _ = await self._pool.fetch(self.url, "/v1/models", None, MAX_BYTES, b"", key)
        if status >= 500 or status == 429:
            raise PodError(f"{self.url}/v1/models answered {status}")
        return status not in _KEY_REFUSED

    async def runs_its_model(self, model: str, dp_rank: int | None, timeout_s: float) -> bool:
        """Whether it serves a tiny request, whose prompt is too short to be cached."""
        headers = [] if dp_rank is None else [(RANK_HEADER, b"%d" % dp_rank)]
        for path, fields in _MIN_REQUESTS.items():
            body = json.dumps({"model": model, **fields}).encode()
            status, _ = await self._call(path, body, headers, timeout_s)
            if status not in (400, 404, 501):  # as a model for another task answers
                return status == 200
        return False

    async def health_generate(self, timeout_s: float) -> int:
        """The status of the engine's own test that it can run its model."""
        return (await self._call("/health_generate", timeout_s=timeout_s))[0]

    async def preflight(self, origin: bytes) -> Headers:
        asked = [(b"origin", origin), (b"access-control-request-method", b"GET")]
        async with self._in_time("/v1/models"):
            return await self._pool.options(self.url, "/v1/models", asked)

    async def metrics(self) -> bytes:
        status, page = await self._call("/metrics")
        if status != 200:
            raise PodError(f"{self.url}/metrics answered {status}")
        return page

    async def has_response(self, response_id: str) -> bool:
        try:
            return (await self._call(f"/v1/responses/{quote(response_id)}"))[0] == 200
        except PodError:
            return False

    async def sources(self) -> dict[int, Endpoints]:
        """Where each data-parallel rank publishes. Empty if the pod has its events off."""
        reported = await self.reported_sources()
        return {rank: reachable(self.url, *endpoints) for rank, endpoints in reported.items()}

    async def reported_sources(self) -> dict[int, Endpoints]:
        """Where each rank publishes, as the pod spells it, such as `tcp://*:5557`."""
        try:
            sources = await self._fetch("/kv_event_sources", _SOURCES)
        except NoSuchRoute as not_vllm:
            try:
                info = await self._fetch("/server_info", _SGLANG_INFO)
            except PodError:
                raise not_vllm from None
            sources = _sglang_sources(info.kv_events) if info.kv_events else {}
        return {
            rank: Endpoints(source.endpoint, source.replay_endpoint)
            for rank, source in sorted(sources.items())
            if source and source.endpoint and source.enable_kv_cache_events
            if source.publisher != "null"
        }

    async def post(
        self,
        path: str,
        body: object,
        shape: TypeAdapter[_T],
        dp_rank: int | None = None,
        timeout_s: float | None = None,
    ) -> _T:
        headers = [] if dp_rank is None else [(RANK_HEADER, b"%d" % dp_rank)]
        answer = await self._call(path, json.dumps(body).encode(), headers, timeout_s)
        return self._read(path, *answer, shape)

    async def _call(
        self,
        path: str,
        body: bytes = b"",
        headers: Headers | None = None,
        timeout_s: float | None = None,
    ) -> tuple[int, bytes]:
        async with self._in_time(path, timeout_s):
            key = self.authorization
            return await self._pool.fetch(self.url, path, key, MAX_BYTES, body, headers)

    @contextlib.asynccontextmanager
    async def _in_time(self, path: str, timeout_s: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s or TIMEOUT_S):
                yield
        except OutOfResources as error:
            raise LocalError(str(error)) from None
        except TimeoutError:
            raise NoAnswer(f"{self.url}{path}: no answer in time") from None
        except HttpError as error:
            kind = Untrusted if isinstance(error, BadCertificate) else PodError
            raise kind(f"{self.url}{path}: {error}") from None

    async def _fetch(self, path: str, shape: TypeAdapter[_T]) -> _T:
        return self._read(path, *await self._call(path), shape)

    def _read(self, path: str, status: int, body: bytes, shape: TypeAdapter[_T]) -> _T:
        url = self.url + path
        if status != 200:
            failure = NoSuchRoute if status in (404, 405, 501) else PodError
            raise (KeyRefused if status in _KEY_REFUSED else failure)(f"{url} answered {status}")
        try:
            return shape.validate_json(body)
        except ValidationError as error:
            found = describe_errors(error.errors())
            raise PodError(f"{url} gave an odd answer ({found})") from None


def _sglang_sources(base: _SglangSource) -> dict[int, _Source | None]:
    host = base.endpoint_host.strip("[]")

    def endpoint(port: int | None, rank: int) -> str | None:
        return None if port is None else f"tcp://{addresses.join(host, port + rank)}"

    return {
        rank: _Source(
            endpoint=endpoint(base.endpoint_port_base, rank),
            replay_endpoint=endpoint(base.replay_endpoint_port_base, rank),
        )
        for rank in range(base.dp_size)
    }


def first_rank(card: ModelCard | None, ranks: Iterable[int]) -> int:
    """The rank of the events that is 0 in a request. vLLM's Rust front end counts as events do."""
    return 0 if getattr(card, "owned_by", None) == "vllm-frontend-rs" else min(ranks, default=0)


def endpoints_by_rank(
    config: PodConfig, reported: Mapping[int, Endpoints]
) -> dict[int, Endpoints | None]:
    """Each rank's endpoints, or None if it has no events. The settings overrule the pod."""
    first = min(reported, default=0)
    ranks = range(first, first + config.dp_size) if config.dp_size else list(reported) or [0]
    if config.events is None:
        return {rank: reported.get(rank) for rank in ranks}
    events, replay = reachable(config.url or "", config.events, config.replay)
    try:
        return {
            rank: Endpoints(addresses.for_rank(events, i), replay and addresses.for_rank(replay, i))
            for i, rank in enumerate(ranks)
        }
    except ValueError as error:
        raise PodError(str(error)) from None


def tier_endpoints(config: PodConfig) -> Endpoints | None:
    """Where the pod's tier publishes. Its `events` also name the tier."""
    if not config.tier:
        return None
    locate = partial(addresses.on_host_of, config.url or "")
    return Endpoints(locate(config.tier), config.tier_replay and locate(config.tier_replay))


def reachable(url: str, events: str, replay: str | None) -> Endpoints:
    def reach(endpoint: str) -> str:
        return addresses.on_host_of(url, addresses.zmq_endpoint(endpoint))

    try:
        return Endpoints(reach(events), reach(replay) if replay else None)
    except ValueError as error:
        raise PodError(f"{url} reports an unusable endpoint: {error}") from None
