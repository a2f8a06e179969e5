"""Asking a pod for a request's token ids: by its render route, or else by /tokenize."""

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
from ..engines.models import ModelInfo, PodAddress
from ..net.bodies import Body
from ..net.upstream import HttpError, Pool
from .fields import Json
from .plain import as_plain_text, is_faithful, second_try
from .prompt import MAX_PROMPTS, MAX_TOKEN_ID, NO_FRAME, Api, adds_special_tokens, truncate
from .quirks import USUAL, Quirks, Refused, depends_on_habits, is_harmony, probe, release_of
from .token_cache import Ids

T = TypeVar("T")

BUDGET_S = 1.0  # for all calls about one request
PAUSE_S = 10.0  # in which a pod that overran that is not asked about such requests
MEDIA_OVERRUNS = 3  # in a row, before that pause: it may be one image's host that is slow
LACKING_S = 300.0  # in which a route that a pod lacks is not tried there; it takes a restart to add
HABITS_LAST_S = 300.0  # they change only when pods are restarted with another template
MAX_REPLY_BYTES = 8 << 20  # a million ids
MAX_MEDIA_REPLY_BYTES = 64 << 20  # before vLLM 0.32, the tensors come too
MAX_PLAIN_BYTES = 2 << 20  # more is mostly media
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

Authorization = Callable[[PodAddress], str | None]  # the header for a call to that pod


class Question(NamedTuple):
    body: Body
    api: Api
    model: ModelInfo
    authorization: Authorization


class Answer(NamedTuple):
    source: Literal["render", "tokenize"]
    prompts: list[Prompt]  # they lack only adapter and salt


class _Kind(NamedTuple):
    """Requests that take a pod about as long to render."""

    has_media: bool
    size_class: int


class _Errand(NamedTuple):
    """What all the calls about one request share."""

    question: Question
    kind: _Kind
    budget_s: float
    deadline: float


_Route = tuple[str, str | None]  # a path, and an adapter


@dataclass
class _Record:
    """What a pod has shown of itself."""

    lacking_until: dict[_Route, float] = field(default_factory=dict)
    paused_until: dict[_Kind, float] = field(default_factory=dict)
    overruns: Counter[_Kind] = field(default_factory=Counter)
    has_answered: bool = False


class RemoteRenderer:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._records: WeakKeyDictionary[PodAddress, _Record] = WeakKeyDictionary()
        self._habits: dict[tuple[str | None, Api], tuple[Quirks, float]] = {}  # and until when
        self._first_calls: set[asyncio.Task[bytes]] = set()

    def close(self) -> None:
        for call in self._first_calls:
            call.cancel()

    def slow_pods(self) -> list[str]:
        now = time.monotonic()
        return sorted(
            pod.name
            for pod, record in self._records.items()
            if any(record.paused_until.get(kind, now) > now for kind in record.overruns)
        )

    def lacking_routes(self) -> dict[str, list[str]]:
        """By pod, the routes that are not being tried there."""
        now, lacking = time.monotonic(), {}
        for pod, record in self._records.items():
            if routes := {path for (path, _), until in record.lacking_until.items() if until > now}:
                lacking[pod.name] = sorted(routes)
        return lacking

    async def ask(self, question: Question, budget_s: float | None = None) -> Answer:
        """Raises PodError, or RenderError if the pod's ids cannot be truncated here."""
        body, api, budget_s = question.body, question.api, budget_s or BUDGET_S
        deadline = asyncio.get_running_loop().time() + budget_s
        plain = await _plain_text(body, api, USUAL)
        kind = _Kind(plain is None, ((len(body.raw) // SMALL_BYTES).bit_length() + 1) // 2)
        errand = _Errand(question, kind, budget_s, deadline)
        try:
            route = "/v1/chat/completions/render" if api == "chat" else f"/v1/{api}/render"
            data = body.raw[: body.raw.rfind(b"}")] + _NO_TENSORS
            return Answer("render", await self._call(errand, route, data, _read_rendered))
        except NoSuchRoute:
            habits = USUAL if plain is None else await self._habits_for(errand)
            if habits != USUAL:
                plain = await _plain_text(body, api, habits)
            if plain is None or not is_faithful(plain, body.fields, api, habits):
                raise
        try:
            ids = await self._tokenize(errand, plain)
        except Refused:
            if api == "completions" or (other := second_try(plain)) == plain:
                raise
            ids = await self._tokenize(errand, other)
        if api == "chat" and is_harmony(ids):  # vLLM does not truncate these
            return Answer("tokenize", [Prompt(ids)])
        frame = None if adds_special_tokens(plain, api) else NO_FRAME
        return Answer(
            "tokenize", [Prompt(truncate(ids, plain, question.model.max_model_len, frame))]
        )

    async def _habits_for(self, errand: _Errand) -> Quirks:
        question = errand.question
        if not depends_on_habits(question.body.fields, question.api):
            return USUAL
        key = question.model.base, question.api
        named = {"model": question.body.fields.get("model")}

        async def count_tokens(body: Json) -> int:
            data = json.dumps(body | named).encode()
            return await self._call(errand, "/v1/messages/count_tokens", data, _read_counted)

        habits, until = self._habits.get(key, (USUAL, 0.0))
        if time.monotonic() >= until:
            habits = await probe(
                question.api, lambda body: self._tokenize(errand, body | named), count_tokens
            )
            if question.api == "responses":
                with contextlib.suppress(NoSuchRoute):
                    version = await self._call(errand, "/version", b"", _read_version)
                    habits = habits._replace(release=release_of(version))
            self._habits[key] = habits, time.monotonic() + HABITS_LAST_S
        return habits

    async def _tokenize(self, errand: _Errand, plain: Mapping[str, Any]) -> Ids:
        return await self._call(errand, "/tokenize", json.dumps(plain).encode(), _read_tokenized)

    async def _call(
        self, errand: _Errand, route: str, data: bytes, read: Callable[[bytes], T]
    ) -> T:
        question, kind = errand.question, errand.kind
        # An adapter that has just been unloaded gets a 404 too.
        needed = route, question.model.lora_name
        pod, record = self._choose(question.model.pods, needed, kind)
        patience = MEDIA_OVERRUNS if kind.has_media else 1
        if record.overruns[kind] >= patience:  # only this request finds out if it has recovered
            record.paused_until[kind] = time.monotonic() + BUDGET_S
        url = pod.url + route
        most = MAX_MEDIA_REPLY_BYTES if kind.has_media else MAX_REPLY_BYTES
        try:
            async with asyncio.timeout_at(errand.deadline):
                post = self._post(pod, route, data, question.authorization(pod), most)
                page = await (post if record.has_answered else self._first(post, record, errand))
            found = _read(url, page, read)
        except NoSuchRoute:
            record.lacking_until[needed] = time.monotonic() + LACKING_S
            record.paused_until.pop(kind, None)
            raise
        except TimeoutError:
            record.overruns[kind] += 1
            if record.overruns[kind] >= patience:
                record.paused_until[kind] = time.monotonic() + PAUSE_S
            raise PodError(f"{url} took over {errand.budget_s:g} s") from None
        del record.overruns[kind]
        record.paused_until.pop(kind, None)
        return found

    async def _first(self, post: Awaitable[bytes], record: _Record, errand: _Errand) -> bytes:
        """A pod may load its renderer for this call, so it goes on, and an answer ends a pause."""

        def end(call: asyncio.Task[bytes]) -> None:
            self._first_calls.discard(call)
            if not call.cancelled() and not call.exception():
                record.has_answered = True
                record.paused_until.pop(errand.kind, None)

        call = asyncio.create_task(asyncio.wait_for(post, errand.budget_s + PAUSE_S))
        self._first_calls.add(call)
        call.add_done_callback(end)
        await asyncio.wait([call])
        return call.result()

    def _choose(
        self, pods: tuple[PodAddress, ...], route: _Route, kind: _Kind
    ) -> tuple[PodAddress, _Record]:
        now, first = time.monotonic(), random.randrange(len(pods) or 1)
        for pod in pods[first:] + pods[:first]:
            record = self._records.get(pod) or self._records.setdefault(pod, _Record())
            if max(record.lacking_until.get(route, now), record.paused_until.get(kind, now)) <= now:
                return pod, record
        raise NoSuchRoute("no pod can be asked now; see vLLM's --enable-scale-out")

    async def _post(
        self, pod: PodAddress, route: str, data: bytes, authorization: str | None, most: int
    ) -> bytes:
        try:
            status, page = await self._pool.fetch(pod.url, route, authorization, most, data)
        except HttpError as error:
            raise PodError(f"{pod.url}{route}: {error}") from None
        if status != 200:
            failure = NoSuchRoute if status in _LACKING else Refused if status == 400 else PodError
            raise failure(f"{pod.url}{route} answered {status}")
        return page


async def _plain_text(body: Body, api: Api, habits: Quirks) -> Mapping[str, Any] | None:
    if len(body.raw) <= SMALL_BYTES:
        return as_plain_text(body.fields, api, habits)
    if len(body.raw) <= MAX_PLAIN_BYTES:
        return await asyncio.to_thread(as_plain_text, body.fields, api, habits)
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
    """The images and the like of a request that was rendered elsewhere. None if they are odd."""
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
