"""Gets a request's prompts: rendered here, or else by a pod, or else as a conversation's hash."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ...cext.text.token_cache import TokenCache
from ...config import ModelConfig, Settings
from ...indexer import Prompt
from ..engines.client import PodError
from ..engines.models import Authorization, ModelInfo
from ..net.bodies import Body
from ..net.upstream import ConnectionPool
from .agreement import OPTIONS, Agreement, RequestShape
from .comparing import Comparer, LocalResult
from .conversation import conversation_of
from .errors import RenderError
from .fields import Ids, Json
from .loader import Loader
from .plain_chats import PlainChats
from .prompt import Api, has_text, render
from .remote import RemoteRenderer, RenderRequest
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NO_POD_KNOWS = ("invalid", "too_large", "previous_response")
_FIX = "prompts rendered here differ from the pods'; check `tokenizer`, `chat_template`"


class Rendering(msgspec.Struct, frozen=True):
    """The result of rendering a request: its prompts, or why they are not known."""

    prompts: Sequence[Prompt] = ()
    error: RenderError | None = None  # why there are none
    conversation: bytes | None = None  # a hash of its leading text, which later turns share
    source: Literal["none", "local", "render", "tokenize", "conversation"] = "none"
    local_length: tuple[RequestShape, int] | None = None  # even if its ids were not used
    tokenize_length: tuple[RequestShape, int] | None = None  # by a pod's /tokenize


class RenderingStatus(msgspec.Struct):
    """The counts of how requests were rendered. docs/prompts.md explains the fields."""

    sources: dict[str, int]
    fallbacks: dict[str, int]
    unrendered: dict[str, int]
    lengths: dict[str, int]
    ids: dict[str, int]
    turn_cache: dict[str, int]
    degraded: dict[str, Any]


class Renderer:
    def __init__(self, settings: Settings, pool: ConnectionPool) -> None:
        self._settings = settings
        self._remote = RemoteRenderer(pool)
        self._cache = TokenCache()
        self._plain = PlainChats(self._cache)
        self._agreement = Agreement()
        # /tokenize is not given the request itself, so it can be wrong too.
        self._tokenize_agreement = Agreement()
        self._comparer = Comparer(self._remote, self._agreement)
        self._loaders: dict[tuple[str, Path | None], Loader] = {}
        self._by_root: dict[tuple[str | None, str], Loader] = {}  # and by base model
        self._sources: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()
        self._unrendered: Counter[str] = Counter()
        self._named = [
            self._loader(config.tokenizer, config.chat_template)
            for config in settings.model_configs()
            if config.tokenizer
        ]

    def close(self) -> None:
        self._comparer.close()
        self._remote.close()

    def not_ready(self) -> str | None:
        """Return why a tokenizer that the settings name is not loaded, or None if all are."""
        for loader in self._named:
            if loader.get() is None:
                return loader.error or f"the tokenizer {loader.source!r} is loading"
        return None

    def prepare(self, model: str, root: str) -> None:
        """Start loading the tokenizer of a base model that a pod has loaded from `root`."""
        config = self._settings.for_model(model)
        if source := tokenizer_source(config, root):
            self._by_root[model, root] = self._loader(source, config.chat_template)

    def status(self) -> RenderingStatus:
        agreement = self._agreement
        degraded = {
            "slow_tokenizers": [one.source for one in self._loaders.values() if one.is_slow()],
            "slow_pods": self._remote.slow_pods(),
            "lacking_routes": self._remote.lacking_routes(),
            "disagreeing": [shape.describe() for shape in agreement.distrusted(time.monotonic())],
        }
        counts = self._sources, self._fallbacks, self._unrendered, agreement.lengths, agreement.ids
        return RenderingStatus(*counts, self._cache.describe(), degraded)

    def confirm(self, rendering: Rendering, prompt_tokens: int) -> None:
        """Compare the rendered length with the prompt length that a successful reply states."""
        if rendering.local_length:
            shape, length = rendering.local_length
            self._agreement.note_length(shape, length == prompt_tokens, time.monotonic())
        if rendering.tokenize_length:
            shape, length = rendering.tokenize_length
            self._tokenize_agreement.note_length(shape, length == prompt_tokens, time.monotonic())

    async def render(
        self, body: Body, api: Api, model: ModelInfo, authorization: Authorization
    ) -> Rendering:
        """Return what can be known of the request's prompts. It never raises."""
        fields = body.fields
        try:
            if api == "responses" and fields.get("previous_response_id") is not None:
                raise RenderError("previous_response", "a pod holds the history")
            needs_tokenizer = api != "completions" or has_text(fields, api)
            loader = self._loader_of(model) if needs_tokenizer else None
            if loader is None:  # there is less to do than it took to parse the body
                ids = self._ids(fields, api, model, None, False)
            else:
                work, size = partial(self._ids, fields, api, model, loader.tokenizer), len(body.raw)
                ids = loader.run_on_loop(work, size) or await loader.run(work, size)
        except RenderError as error:
            request = RenderRequest(body, api, model, authorization)
            return self._counted(await self._render_remotely(request, error))
        local_length = None
        if loader:
            shape, now = _shape_of(fields, api, model), time.monotonic()
            local_length = shape, sum(map(len, ids))
            is_distrusted = self._agreement.distrusts(shape, now)
            if is_distrusted or self._agreement.is_due(shape, now):
                local = LocalResult(RenderRequest(body, api, model, authorization), shape, ids)
                if is_distrusted:
                    why = RenderError("disagrees", _FIX)
                    rendering = await self._render_remotely(local.request, why, local)
                    return self._counted(replace(rendering, local_length=local_length))
                if self._comparer.start(local):
                    self._agreement.note_sample(shape, now)
        self._sources["local"] += 1
        adapter, salt = model.lora_name, fields.get("cache_salt") or None
        prompts = []
        for one in ids:
            prompts.append(Prompt(one, adapter, salt))
        name = conversation_of(fields, model.base, adapter, salt, ids=ids[0])
        return Rendering(prompts, None, name, "local", local_length)

    def _ids(
        self, body: Json, api: Api, model: ModelInfo, tokenizer: Tokenizer | None, on_loop: bool
    ) -> list[Ids]:
        try:
            if api == "chat" and tokenizer and (ids := self._plain.ids(body, tokenizer, on_loop)):
                return [ids]
            return render(body, api, tokenizer, self._cache, model.max_model_len, on_loop)
        except RenderError:
            raise
        except Exception as error:  # our fault, and not worth the request; its text may quote it
            raise RenderError("internal", f"rendering raised {type(error).__name__}") from None

    async def _render_remotely(
        self, request: RenderRequest, error: RenderError, local: LocalResult | None = None
    ) -> Rendering:
        self._fallbacks[error.reason] += 1
        fields, model = request.body.fields, request.model
        adapter, salt = model.lora_name, fields.get("cache_salt")
        salt = salt if salt and isinstance(salt, str) else None
        # With a previous response, the first message is not the conversation's.
        has_start = error.reason != "previous_response"
        name = conversation_of(fields, model.base, adapter, salt) if has_start else None
        tokenize_length = None
        if error.reason not in _NO_POD_KNOWS:
            try:
                result = await self._remote.render(request)
                if result.source == "tokenize":
                    shape = _shape_of(fields, request.api, model)
                    tokenize_length = shape, len(result.prompts[0].tokens)
                    if self._tokenize_agreement.distrusts(shape, time.monotonic()):
                        raise PodError("/tokenize gives other lengths than the replies state")
                if local:
                    self._comparer.start(local, result)
                prompts = [Prompt(one.tokens, adapter, salt, one.mm) for one in result.prompts]
                return Rendering(
                    prompts, None, name, result.source, tokenize_length=tokenize_length
                )
            except Exception as failure:
                ours = isinstance(failure, PodError | RenderError)
                cause = str(failure) if ours else f"asking a pod raised {type(failure).__name__}"
                error = RenderError(error.reason, f"{error}; {cause}")
        return Rendering(
            (), error, name, "conversation" if name else "none", tokenize_length=tokenize_length
        )

    def _counted(self, rendering: Rendering) -> Rendering:
        if rendering.error:
            self._count_unrendered(rendering.error)
        self._sources[rendering.source] += 1
        return rendering

    def _count_unrendered(self, error: RenderError) -> None:
        self._unrendered[error.reason] += 1
        count = self._unrendered[error.reason]
        if count.bit_count() == 1 and error.reason != "previous_response":  # the 1st, 2nd, 4th...
            log.warning("a request's tokens are unknown: %s (%d so far)", error, count)

    def _loader(self, source: str, chat_template: Path | None) -> Loader:
        if (source, chat_template) not in self._loaders:
            self._loaders[source, chat_template] = Loader(source, chat_template)
        return self._loaders[source, chat_template]

    def _loader_of(self, model: ModelInfo) -> Loader | None:
        for root in model.roots:
            loader = self._by_root.get((model.base, root))
            if loader and (loader.tokenizer or loader.get()):
                return loader
        return None


def tokenizer_source(config: ModelConfig, root: str) -> str | None:
    """Return where to load from. A bare name is local to the pod; the Hub's is someone else's."""
    return config.tokenizer or (root if "/" in root else None)


def _shape_of(fields: Json, api: Api, model: ModelInfo) -> RequestShape:
    return RequestShape(model.base, api, bool(fields.get("tools")), OPTIONS.intersection(fields))
