"""A request's prompts: rendered here, or else by a pod, or else only named by a hash."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from ...config import ModelConfig, Settings
from ...indexer import Prompt
from ..engines.client import PodError
from ..engines.models import ModelInfo
from ..net.bodies import Body
from ..net.upstream import Pool
from .agreement import OPTIONS, Agreement, Shape
from .comparing import Comparer, Local
from .conversation import conversation_of
from .errors import RenderError
from .fields import salt_of
from .loader import Loader
from .prompt import Api, has_text, render
from .remote import Authorization, Question, RemoteRenderer
from .token_cache import Ids, TokenCache
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NO_POD_KNOWS = ("invalid", "too_large", "previous_response")
_FIX = "prompts rendered here differ from the pods'; check `tokenizer`, `chat_template`"


class Rendering(NamedTuple):
    """What is known of a request's prompts."""

    prompts: Sequence[Prompt] = ()
    error: RenderError | None = None  # why there are none
    conversation: bytes | None = None  # a hash of its leading text, which later turns share
    source: Literal["none", "local", "render", "tokenize", "conversation"] = "none"
    claim: tuple[Shape, int] | None = None  # the length that local rendering gave, used or not
    told: tuple[Shape, int] | None = None  # the same, of /tokenize


class RenderingStatus(msgspec.Struct):
    """docs/prompts.md explains the fields."""

    sources: dict[str, int]
    fallbacks: dict[str, int]
    unrendered: dict[str, int]
    lengths: dict[str, int]
    ids: dict[str, int]
    turn_cache: dict[str, int]
    degraded: dict[str, Any]


class Renderer:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings = settings
        self._asker = RemoteRenderer(pool)
        self._cache = TokenCache()
        self._agreement = Agreement()
        # /tokenize is not given the request itself, so it can be wrong too.
        self._of_tokenize = Agreement()
        self._comparer = Comparer(self._asker, self._agreement)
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
        self._asker.close()

    def not_ready(self) -> str | None:
        """What keeps a tokenizer that the settings name from being there, if anything."""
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
            "slow_pods": self._asker.slow_pods(),
            "lacking_routes": self._asker.lacking_routes(),
            "disagreeing": [shape.describe() for shape in agreement.doubted(time.monotonic())],
        }
        counts = self._sources, self._fallbacks, self._unrendered, agreement.lengths, agreement.ids
        return RenderingStatus(*counts, self._cache.describe(), degraded)

    def confirm(self, rendering: Rendering, prompt_tokens: int) -> None:
        """Take note of the whole prompt length that a successful reply states."""
        if rendering.claim:
            shape, length = rendering.claim
            self._agreement.note_length(shape, length == prompt_tokens, time.monotonic())
        if rendering.told:
            shape, length = rendering.told
            self._of_tokenize.note_length(shape, length == prompt_tokens, time.monotonic())

    async def render(
        self, body: Body, api: Api, model: ModelInfo, authorization: Authorization
    ) -> Rendering:
        """Never raises."""
        question = Question(body, api, model, authorization)
        try:
            rendering = await self._locally_if_trusted(question)
        except RenderError as error:
            rendering = await self._by_a_pod(question, error)
        if rendering.error:
            self._count_unrendered(rendering.error)
        self._sources[rendering.source] += 1
        return rendering

    async def _locally_if_trusted(self, question: Question) -> Rendering:
        body, api, model = question.body, question.api, question.model
        if api == "responses" and body.fields.get("previous_response_id") is not None:
            raise RenderError("previous_response", "a pod holds the history")
        loader = self._loader_of(model) if has_text(body.fields, api) else None
        tokenizer, claim = loader.get() if loader else None, None
        work = partial(self._ids, question, tokenizer)
        # With no tokenizer there is less to do than it took to parse the body.
        rendered = await loader.run(work, len(body.raw)) if loader else work(False)
        if tokenizer:
            shape, now = _shape_of(question), time.monotonic()
            claim = shape, sum(map(len, rendered))
            if self._agreement.doubts(shape, now):
                local = Local(question, shape, rendered)
                rendering = await self._by_a_pod(question, RenderError("disagrees", _FIX), local)
                return rendering._replace(claim=claim)
            is_due = self._agreement.is_due(shape, now)
            if is_due and self._comparer.start(Local(question, shape, rendered)):
                self._agreement.note_sample(shape, now)
        prompts = [Prompt(ids, model.lora_name, salt_of(body.fields)) for ids in rendered]
        return Rendering(prompts, None, _conversation(question, rendered[0]), "local", claim)

    def _ids(self, question: Question, tokenizer: Tokenizer | None, hurried: bool) -> list[Ids]:
        body, api = question.body.fields, question.api
        try:
            return render(body, api, tokenizer, self._cache, question.model.max_model_len, hurried)
        except RenderError:
            raise
        except Exception as error:  # our fault, and not worth the request; its text may quote it
            raise RenderError("internal", f"rendering raised {type(error).__name__}") from None

    async def _by_a_pod(
        self, question: Question, error: RenderError, local: Local | None = None
    ) -> Rendering:
        self._fallbacks[error.reason] += 1
        adapter, salt = question.model.lora_name, _salt(question)
        # With a previous response, the first message is not the conversation's.
        name = None if error.reason == "previous_response" else _conversation(question)
        told = None
        if error.reason not in _NO_POD_KNOWS:
            try:
                answer = await self._asker.ask(question)
                if answer.source == "tokenize":
                    told = _shape_of(question), len(answer.prompts[0].tokens)
                    if self._of_tokenize.doubts(told[0], time.monotonic()):
                        raise PodError("/tokenize gives other lengths than the replies state")
                if local:
                    self._comparer.start(local, answer)
                prompts = [Prompt(one.tokens, adapter, salt, one.mm) for one in answer.prompts]
                return Rendering(prompts, None, name, answer.source, told=told)
            except Exception as failure:
                ours = isinstance(failure, PodError | RenderError)
                cause = str(failure) if ours else f"asking a pod raised {type(failure).__name__}"
                error = RenderError(error.reason, f"{error}; {cause}")
        return Rendering((), error, name, "conversation" if name else "none", told=told)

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
        loaders = (self._by_root.get((model.base, root)) for root in model.roots)
        return next((loader for loader in loaders if loader and loader.get()), None)


def tokenizer_source(config: ModelConfig, root: str) -> str | None:
    """A bare name is a folder or an alias on the pod; on the Hub it would be a stranger's."""
    return config.tokenizer or (root if "/" in root else None)


def _salt(question: Question) -> str | None:
    salt = question.body.fields.get("cache_salt")
    return salt if salt and isinstance(salt, str) else None


def _conversation(question: Question, ids: Sequence[int] = ()) -> bytes | None:
    scope = question.model.base, question.model.lora_name, _salt(question)
    return conversation_of(question.body.fields, *scope, ids=ids)


def _shape_of(question: Question) -> Shape:
    fields = question.body.fields
    tools, options = bool(fields.get("tools")), OPTIONS.intersection(fields)
    return Shape(question.model.base, question.api, tools, options)
