"""Asking a pod for a request's token ids: by its render route, or else by /tokenize."""

import asyncio
import json
import random
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from ...indexer import Prompt
from ..bodies import Body
from ..discovery import NoSuchRoute, PodError
from ..fleet import Candidates
from ..pod import Pod
from ..upstream import HttpError, Pool
from .plain import as_plain_text, is_faithful
from .prompt import MAX_PROMPTS, MAX_TOKEN_ID, NO_FRAME, Api, adds_special_tokens, truncate

BUDGET_S = 1.0  # for all calls about one request
PAUSE_S = 10.0  # in which a pod that overran that is not asked about such requests
MEDIA_OVERRUNS = 3  # in a row, before that pause: it may be one image's host that is slow
LACKING_S = 300.0  # in which a route that a pod lacks is not tried there; it takes a restart to add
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


_RENDERED = msgspec.json.Decoder(
    _Rendered | Annotated[list[_Rendered], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]
)

Authorization = Callable[[Pod], str | None]  # the header for a call to that pod


class Question(NamedTuple):
    body: Body
    api: Api
    candidates: Candidates
    authorization: Authorization
    context: int | None  # the pods' `max_model_len`, if it is known and needed


_Key = tuple[str, str | None] | tuple[bool, int]  # (route, adapter), or (has media, size class)


@dataclass
class _Record:
    """What a pod has shown of itself."""

    avoid_until: dict[_Key, float] = field(default_factory=dict)
    overruns: Counter[_Key] = field(default_factory=Counter)


class Asker:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._records: WeakKeyDictionary[Pod, _Record] = WeakKeyDictionary()

    def slow_pods(self) -> list[str]:
        now = time.monotonic()
        return sorted(
            pod.name
            for pod, record in self._records.items()
            if any(record.avoid_until.get(kind, now) > now for kind in record.overruns)
        )

    def lacking_routes(self) -> dict[str, list[str]]:
        """By pod, the routes that are not being tried there."""
        now, lacking = time.monotonic(), {}
        for pod, record in self._records.items():
            keys = (key for key, until in record.avoid_until.items() if until > now)
            if routes := {route for route, _ in keys if isinstance(route, str)}:
                lacking[pod.name] = sorted(routes)
        return lacking

    async def ask(self, question: Question) -> tuple[str, list[Prompt]]:
        """Which route answered, and prompts that lack only adapter and salt. Or PodError."""
        body, api = question.body, question.api
        deadline = asyncio.get_running_loop().time() + BUDGET_S
        plain = await _plain_text(body, api)
        kind = plain is None, ((len(body.raw) // SMALL_BYTES).bit_length() + 1) // 2
        try:
            route = "/v1/chat/completions/render" if api == "chat" else f"/v1/{api}/render"
            data = body.raw[: body.raw.rfind(b"}")] + _NO_TENSORS
            return "render", await self._call(question, route, data, kind, deadline)
        except NoSuchRoute:
            if plain is None or not is_faithful(plain, body.fields, api):
                raise
        data = json.dumps(plain).encode()
        (prompt,) = await self._call(question, "/tokenize", data, kind, deadline)
        frame = None if adds_special_tokens(plain, api) else NO_FRAME
        ids = truncate(array("I", prompt.tokens), plain, question.context, frame)
        return "tokenize", [Prompt(ids)]

    async def _call(
        self, question: Question, route: str, data: bytes, kind: tuple[bool, int], deadline: float
    ) -> list[Prompt]:
        # An adapter that has just been unloaded gets a 404 too.
        needed = route, question.candidates.lora_name
        pod, record = self._choose(question.candidates.pods, needed, kind)
        patience = MEDIA_OVERRUNS if kind[0] else 1
        if record.overruns[kind] >= patience:  # only this request finds out if it has recovered
            record.avoid_until[kind] = time.monotonic() + BUDGET_S
        url = f"{pod.config.url}{route}"
        most = MAX_MEDIA_REPLY_BYTES if kind[0] else MAX_REPLY_BYTES
        try:
            async with asyncio.timeout_at(deadline):
                page = await self._post(pod, route, data, question.authorization(pod), most)
            prompts = _read(url, page)
            if not all(prompt.tokens for prompt in prompts):
                raise PodError(f"{url} gave an empty prompt")
        except NoSuchRoute:
            record.avoid_until[needed] = time.monotonic() + LACKING_S
            record.avoid_until.pop(kind, None)
            raise
        except TimeoutError:
            record.overruns[kind] += 1
            if record.overruns[kind] >= patience:
                record.avoid_until[kind] = time.monotonic() + PAUSE_S
            raise PodError(f"{url} took over {BUDGET_S:g} s") from None
        del record.overruns[kind]
        record.avoid_until.pop(kind, None)
        return prompts

    def _choose(self, pods: list[Pod], *keys: _Key) -> tuple[Pod, _Record]:
        now, first = time.monotonic(), random.randrange(len(pods) or 1)
        for pod in pods[first:] + pods[:first]:
            if pod.healthy and pod.config.url:
                record = self._records.get(pod) or self._records.setdefault(pod, _Record())
                if all(record.avoid_until.get(key, now) <= now for key in keys):
                    return pod, record
        raise NoSuchRoute("no pod can be asked now; see vLLM's --enable-scale-out")

    async def _post(
        self, pod: Pod, route: str, data: bytes, authorization: str | None, most: int
    ) -> bytes:
        url = pod.config.url or ""
        try:
            status, page = await self._pool.fetch(url, route, authorization, most, data)
        except HttpError as error:
            raise PodError(f"{url}{route}: {error}") from None
        if status != 200:
            failure = NoSuchRoute if status in _LACKING else PodError
            raise failure(f"{url}{route} answered {status}")
        return page


async def _plain_text(body: Body, api: Api) -> Mapping[str, Any] | None:
    if len(body.raw) <= SMALL_BYTES:
        return as_plain_text(body.fields, api)
    if len(body.raw) <= MAX_PLAIN_BYTES:
        return await asyncio.to_thread(as_plain_text, body.fields, api)
    return None


def _read(url: str, answer: bytes) -> list[Prompt]:
    try:
        if url.endswith("/tokenize"):
            return [Prompt(msgspec.json.decode(answer, type=_Tokenized).tokens)]
        found = _RENDERED.decode(answer)
        return [_prompt(one) for one in (found if isinstance(found, list) else [found])]
    except (msgspec.DecodeError, KeyError, ValueError):  # as from /render before vLLM 0.18
        raise NoSuchRoute(f"{url} gave an odd answer") from None


def media_in(features: object) -> list[tuple[str, int]] | None:
    """The images and the like of a request that was rendered elsewhere. None if they are odd."""
    try:
        return _media(msgspec.convert(features, _Features))
    except (msgspec.ValidationError, KeyError, ValueError):
        return None


def _prompt(rendered: _Rendered) -> Prompt:
    return Prompt(array("I", rendered.token_ids), mm=_media(rendered.features or _Features({}, {})))


def _media(features: _Features) -> list[tuple[str, int]]:
    media = [
        (name, place.offset)
        for modality, places in features.mm_placeholders.items()
        for name, place in zip(features.mm_hashes[modality], places, strict=True)
    ]
    return sorted(media, key=lambda item: item[1])
