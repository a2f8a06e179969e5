"""Asks a pod for a request's token ids: by its render route, or else by /tokenize."""

import asyncio
import contextlib
import json
import random
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from ...indexer import Prompt
from ..engines.client import NoSuchRoute, PodError
from ..engines.models import Authorization, ModelInfo, PodAddress
from ..net.bodies import Body
from ..net.upstream import ConnectionPool, HttpError
from .fields import Ids, Json
from .prompt import MAX_PROMPTS, MAX_TOKEN_ID, NO_FRAME, Api, adds_special_tokens, truncate
from .quirks import NO_QUIRKS, BadRequest, Quirks, depends_on_quirks, is_harmony, probe, release_of
from .tokenize_request import as_tokenize_request, is_equivalent, without_refused_fields

T = TypeVar("T")

BUDGET_S = 1.0  # for all calls about one request
PAUSE_S = 10.0  # in which a pod that overran that is not asked about such requests
MEDIA_OVERRUNS = 3  # in a row, before that pause: it may be one image's host that is slow
LACKING_TTL_S = (
    300.0  # in which a route that a pod lacks is not tried there; it takes a restart to add
)
QUIRKS_TTL_S = 300.0  # they change only when pods are restarted with another template
MAX_REPLY_BYTES = 8 << 20  # a million ids
MAX_MEDIA_REPLY_BYTES = 64 << 20  # before vLLM 0.32, the tensors come too
MAX_TEXT_BODY_BYTES = 2 << 20  # more is mostly media
SMALL_BYTES = 1 << 16  # larger bodies are alike if their sizes are within a factor of about 4
_LACKING = (403, 404, 405)  # vLLM 0.35 answers 403 without --enable-scale-out
_NO_TENSORS = b',"mm_payload":"none"}'  # ends a body; of two equal keys the last counts

_Unsigned = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_ID)]


class _Placeholder(msgspec.Struct):
    offset: _Unsigned


class _Features(msgspec.Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _Rendered(msgspec.Struct):
    token_ids: list[_Unsigned]
    features: _Features | None = None


class _Tokenized(msgspec.Struct):
    tokens: list[_Unsigned]


class _Version(msgspec.Struct):
    version: str


class _Counted(msgspec.Struct):
    input_tokens: int


_RENDERED = msgspec.json.Decoder(
    _Rendered | Annotated[list[_Rendered], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]
)


class RenderRequest(NamedTuple):
    body: Body
    api: Api
    model: ModelInfo
    authorization: Authorization


class RemoteResult(NamedTuple):
    source: Literal["render", "tokenize"]
    prompts: list[Prompt]  # they lack only adapter and salt


class _Kind(NamedTuple):
    """A class of requests that take a pod about equally long to render."""

    has_media: bool
    size_class: int


class _Context(NamedTuple):
    """The request and the deadline that all the calls about one request share."""

    request: RenderRequest
    kind: _Kind
    budget_s: float
    deadline: float


_Route = tuple[str, str | None]  # a path, and an adapter


@dataclass
class _PodState:
    """The routes that a pod lacks, and the kinds of request that it has been too slow for."""

    lacking_until: dict[_Route, float] = field(default_factory=dict)
    paused_until: dict[_Kind, float] = field(default_factory=dict)
    overruns: Counter[_Kind] = field(default_factory=Counter)
    has_answered: bool = False


class RemoteRenderer:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._states: WeakKeyDictionary[PodAddress, _PodState] = WeakKeyDictionary()
        self._quirks: dict[tuple[str | None, Api], tuple[Quirks, float]] = {}  # and until when
        self._first_calls: set[asyncio.Task[bytes]] = set()

    def close(self) -> None:
        for call in self._first_calls:
            call.cancel()

    def slow_pods(self) -> list[str]:
        now = time.monotonic()
        return sorted(
            pod.name
            for pod, state in self._states.items()
            if any(state.paused_until.get(kind, now) > now for kind in state.overruns)
        )

    def lacking_routes(self) -> dict[str, list[str]]:
        """Return, by pod, the routes that are not being tried there."""
        now, lacking = time.monotonic(), {}
        for pod, state in self._states.items():
            if routes := {path for (path, _), until in state.lacking_until.items() if until > now}:
                lacking[pod.name] = sorted(routes)
        return lacking

    async def render(self, request: RenderRequest, budget_s: float | None = None) -> RemoteResult:
        """Return a pod's ids. Raises PodError, or RenderError if they cannot be truncated here."""
        body, api, budget_s = request.body, request.api, budget_s or BUDGET_S
        deadline = asyncio.get_running_loop().time() + budget_s
        plain = await _tokenize_request(body, api, NO_QUIRKS)
        kind = _Kind(plain is None, ((len(body.raw) // SMALL_BYTES).bit_length() + 1) // 2)
        context = _Context(request, kind, budget_s, deadline)
        try:
            route = "/v1/chat/completions/render" if api == "chat" else f"/v1/{api}/render"
            data = body.raw[: body.raw.rfind(b"}")] + _NO_TENSORS
            return RemoteResult("render", await self._call(context, route, data, _read_rendered))
        except NoSuchRoute:
            quirks = NO_QUIRKS if plain is None else await self._quirks_for(context)
            if quirks != NO_QUIRKS:
                plain = await _tokenize_request(body, api, quirks)
            if plain is None or not is_equivalent(plain, body.fields, api, quirks):
                raise
        try:
            ids = await self._tokenize(context, plain)
        except BadRequest:
            if api == "completions" or (other := without_refused_fields(plain)) == plain:
                raise
            ids = await self._tokenize(context, other)
        if api == "chat" and is_harmony(ids):  # vLLM does not truncate these
            return RemoteResult("tokenize", [Prompt(ids)])
        frame = None if adds_special_tokens(plain, api) else NO_FRAME
        return RemoteResult(
            "tokenize", [Prompt(truncate(ids, plain, request.model.max_model_len, frame))]
        )

    async def _quirks_for(self, context: _Context) -> Quirks:
        request = context.request
        if not depends_on_quirks(request.body.fields, request.api):
            return NO_QUIRKS
        key = request.model.base, request.api
        named = {"model": request.body.fields.get("model")}

        async def count_tokens(body: Json) -> int:
            data = json.dumps(body | named).encode()
            return await self._call(context, "/v1/messages/count_tokens", data, _read_counted)

        quirks, until = self._quirks.get(key, (NO_QUIRKS, 0.0))
        if time.monotonic() >= until:
            quirks = await probe(
                request.api, lambda body: self._tokenize(context, body | named), count_tokens
            )
            if request.api == "responses":
                with contextlib.suppress(NoSuchRoute):
                    version = await self._call(context, "/version", b"", _read_version)
                    quirks = quirks._replace(release=release_of(version))
            self._quirks[key] = quirks, time.monotonic() + QUIRKS_TTL_S
        return quirks

    async def _tokenize(self, context: _Context, plain: Mapping[str, Any]) -> Ids:
        return await self._call(context, "/tokenize", json.dumps(plain).encode(), _read_tokenized)

    async def _call(
        self, context: _Context, route: str, data: bytes, read: Callable[[bytes], T]
    ) -> T:
        request, kind = context.request, context.kind
        # An adapter that has just been unloaded gets a 404 too.
        needed = route, request.model.lora_name
        pods = tuple(pod for pod in request.model.pods if pod not in request.model.cordoned)
        pod, state = self._choose(pods, needed, kind)
        max_overruns = MEDIA_OVERRUNS if kind.has_media else 1
        if state.overruns[kind] >= max_overruns:  # only this request finds out if it has recovered
            state.paused_until[kind] = time.monotonic() + BUDGET_S
        url = pod.url + route
        max_bytes = MAX_MEDIA_REPLY_BYTES if kind.has_media else MAX_REPLY_BYTES
        try:
            async with asyncio.timeout_at(context.deadline):
                post = self._post(pod, route, data, request.authorization(pod), max_bytes)
                page = await (post if state.has_answered else self._first(post, state, context))
            found = _read(url, page, read)
        except NoSuchRoute:
            state.lacking_until[needed] = time.monotonic() + LACKING_TTL_S
            state.paused_until.pop(kind, None)
            raise
        except TimeoutError:
            state.overruns[kind] += 1
            if state.overruns[kind] >= max_overruns:
                state.paused_until[kind] = time.monotonic() + PAUSE_S
            raise PodError(f"{url} took over {context.budget_s:g} s") from None
        del state.overruns[kind]
        state.paused_until.pop(kind, None)
        return found

    async def _first(self, post: Awaitable[bytes], state: _PodState, context: _Context) -> bytes:
        """Return a pod's first reply. It may be loading its renderer, so the call outlives ours."""

        def end(call: asyncio.Task[bytes]) -> None:
            self._first_calls.discard(call)
            if not call.cancelled() and not call.exception():
                state.has_answered = True  # and a late reply still ends the pause
                state.paused_until.pop(context.kind, None)

        call = asyncio.create_task(asyncio.wait_for(post, context.budget_s + PAUSE_S))
        self._first_calls.add(call)
        call.add_done_callback(end)
        await asyncio.wait([call])
        return call.result()

    def _choose(
        self, pods: tuple[PodAddress, ...], route: _Route, kind: _Kind
    ) -> tuple[PodAddress, _PodState]:
        now, first = time.monotonic(), random.randrange(len(pods) or 1)
        for pod in pods[first:] + pods[:first]:
            state = self._states.get(pod) or self._states.setdefault(pod, _PodState())
            if max(state.lacking_until.get(route, now), state.paused_until.get(kind, now)) <= now:
                return pod, state
        raise NoSuchRoute("no pod can be asked now; see vLLM's --enable-scale-out")

    async def _post(
        self, pod: PodAddress, route: str, data: bytes, authorization: str | None, max_bytes: int
    ) -> bytes:
        try:
            status, page = await self._pool.fetch(pod.url, route, authorization, max_bytes, data)
        except HttpError as error:
            raise PodError(f"{pod.url}{route}: {error}") from None
        if status != 200:
            failure = (
                NoSuchRoute if status in _LACKING else BadRequest if status == 400 else PodError
            )
            raise failure(f"{pod.url}{route} answered {status}")
        return page


async def _tokenize_request(body: Body, api: Api, quirks: Quirks) -> Mapping[str, Any] | None:
    if len(body.raw) <= SMALL_BYTES:
        return as_tokenize_request(body.fields, api, quirks)
    if len(body.raw) <= MAX_TEXT_BODY_BYTES:
        return await asyncio.to_thread(as_tokenize_request, body.fields, api, quirks)
    return None


def _read(url: str, page: bytes, read: Callable[[bytes], T]) -> T:
    try:
        found = read(page)
    except (msgspec.DecodeError, KeyError, ValueError):  # as from /render before vLLM 0.18
        raise NoSuchRoute(f"{url} gave an odd answer") from None
    if not found:
        raise PodError(f"{url} gave an empty prompt")
    return found


def _read_rendered(page: bytes) -> list[Prompt]:
    found = _RENDERED.decode(page)
    listed = found if isinstance(found, list) else [found]
    prompts = [Prompt(array("I", one.token_ids), mm=_media(one.features)) for one in listed]
    return prompts if all(prompt.tokens for prompt in prompts) else []


def _read_tokenized(page: bytes) -> Ids:
    return array("I", msgspec.json.decode(page, type=_Tokenized).tokens)


def _read_version(page: bytes) -> str:
    return msgspec.json.decode(page, type=_Version).version


def _read_counted(page: bytes) -> int:
    return msgspec.json.decode(page, type=_Counted).input_tokens


def media_in(features: object) -> list[tuple[str, int]] | None:
    """Return the hash and offset of each image or the like in `features`. None if malformed."""
    try:
        return _media(msgspec.convert(features, _Features))
    except (msgspec.ValidationError, KeyError, ValueError):
        return None


def _media(features: _Features | None) -> list[tuple[str, int]]:
    features = features or _Features({}, {})
    media = [
        (name, place.offset)
        for modality, places in features.mm_placeholders.items()
        for name, place in zip(features.mm_hashes[modality], places, strict=True)
    ]
    return sorted(media, key=lambda item: item[1])
