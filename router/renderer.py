"""A request's prompts, from the model's tokenizer if we have it, and else from one of its pods."""

import asyncio
import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import aiohttp

from ..config import Settings
from ..indexer import Prompt
from . import discovery
from .bodies import Body
from .errors import RenderError
from .fleet import Candidates
from .pod import Pod
from .prompt import Api, render, truncate
from .tokenizer import Tokenizer, TokenizerError

log = logging.getLogger(__name__)

INLINE_BYTES = 2048  # a larger body is rendered off the event loop
RELOAD_AFTER_S = 60.0
POD_BUDGET_S = 1.0  # for a pod to tokenize
POD_PAUSE_S = 10.0  # in which a pod that overran that is not asked again
_A_POD_MAY_KNOW = ("no_tokenizer", "no_template")


class Rendering(NamedTuple):
    """What is known of a request's prompts."""

    prompts: Sequence[Prompt] = ()
    error: RenderError | None = None  # why there are none
    conversation: bytes | None = None  # then, a hash of its leading text


class _Loader:
    """One tokenizer, loaded in the background, and again from time to time if that fails."""

    def __init__(self, source: str, chat_template: Path | None) -> None:
        self.source = source
        self.error: str | None = None
        self._chat_template = chat_template
        self._tokenizer: Tokenizer | None = None
        self._next_try = 0.0
        self.get()

    def get(self) -> Tokenizer | None:
        if time.monotonic() >= self._next_try:
            self._next_try = float("inf")
            # A daemon, so that a stalled download cannot hold up the exit.
            threading.Thread(target=self._load, name="kvfold-tokenizer", daemon=True).start()
        return self._tokenizer

    def _load(self) -> None:
        try:
            self._tokenizer = Tokenizer.load(self.source, self._chat_template)
            log.info("loaded the tokenizer %r", self.source)
        except TokenizerError as error:
            if self.error is None:
                log.warning("%s; until then, pods are asked to tokenize", error)
            self.error = str(error)
            self._next_try = time.monotonic() + RELOAD_AFTER_S


class Renderer:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._session = session
        self._loaders: dict[tuple[str, Path | None], _Loader] = {}
        self._by_pod: WeakKeyDictionary[Pod, _Loader] = WeakKeyDictionary()
        self._paused_until: WeakKeyDictionary[Pod, float] = WeakKeyDictionary()
        self._unrendered: Counter[str] = Counter()
        self._lengths: Counter[str] = Counter()
        self._named = [
            self._loader(config.tokenizer, config.chat_template)
            for config in settings.model_configs()
            if config.tokenizer
        ]

    def not_ready(self) -> str | None:
        """What keeps a tokenizer that the settings name from being there, if anything."""
        for loader in self._named:
            if loader.get() is None:
                return loader.error or f"the tokenizer {loader.source!r} is loading"
        return None

    def prepare_for(self, pod: Pod) -> None:
        """Start loading the tokenizer of what the pod now serves."""
        self._by_pod.pop(pod, None)
        if pod.model is None:
            return
        config = self._settings.for_model(pod.model)
        source = config.tokenizer or pod.cards[pod.model].root or pod.model
        # A bare name is a folder or an alias on the pod; on the Hub it would be a stranger's.
        if config.tokenizer or "/" in source:
            self._by_pod[pod] = self._loader(source, config.chat_template)

    def describe(self) -> dict[str, Any]:
        """Its part of GET /kv/v1/status."""
        return {"unrendered": dict(self._unrendered), "lengths": dict(self._lengths)}

    def confirm(self, rendering: Rendering, prompt_tokens: int) -> None:
        """Take note of the whole prompt length that a successful reply states."""
        if rendering.prompts:
            ours = sum(len(prompt.tokens) for prompt in rendering.prompts)
            self._lengths["agreed" if ours == prompt_tokens else "disagreed"] += 1

    async def render(
        self, body: Body, api: Api, candidates: Candidates, authorization: str | None = None
    ) -> Rendering:
        """Never raises. `authorization` is the header for any call to a pod."""
        try:
            return Rendering(await self._prompts(body, api, candidates, authorization))
        except RenderError as error:
            self._unrendered[error.reason] += 1
            if (count := self._unrendered[error.reason]).bit_count() == 1:  # the 1st, 2nd, 4th...
                log.warning("a request's tokens are unknown: %s (%d so far)", error, count)
            return Rendering(error=error)

    async def _prompts(
        self, body: Body, api: Api, candidates: Candidates, authorization: str | None
    ) -> list[Prompt]:
        """Raises `RenderError` if the ids cannot be had, and nothing else."""
        salt = body.fields.get("cache_salt")
        if not isinstance(salt, str | None):
            raise RenderError("invalid", "`cache_salt` must be a string")
        try:
            rendered = await self._render(body, api, candidates.pods)
        except RenderError as error:
            if error.reason not in _A_POD_MAY_KNOW or not _is_one_text(body.fields, api):
                raise
            tokens = await self._ask_a_pod(body, candidates.pods, authorization, error)
            rendered = [truncate(tokens, body.fields, None)]
        return [Prompt(tokens, candidates.lora_name, salt) for tokens in rendered]

    def _loader(self, source: str, chat_template: Path | None) -> _Loader:
        if (source, chat_template) not in self._loaders:
            self._loaders[source, chat_template] = _Loader(source, chat_template)
        return self._loaders[source, chat_template]

    async def _render(self, body: Body, api: Api, pods: list[Pod]) -> list[list[int]]:
        loaders = (self._by_pod.get(pod) for pod in pods if pod.healthy)
        tokenizer = next(filter(None, (loader.get() for loader in loaders if loader)), None)
        try:
            if len(body.raw) <= INLINE_BYTES:
                return render(body.fields, api, tokenizer)
            return await asyncio.to_thread(render, body.fields, api, tokenizer)
        except RenderError:
            raise
        except Exception as error:  # our fault, and not worth the request; its text may quote it
            raise RenderError("internal", f"rendering raised {type(error).__name__}") from None

    async def _ask_a_pod(
        self, body: Body, pods: list[Pod], authorization: str | None, local_failure: RenderError
    ) -> list[int]:
        now = time.monotonic()
        willing = [
            (pod, pod.config.url)
            for pod in pods
            if pod.healthy and pod.config.url and now >= self._paused_until.get(pod, now)
        ]
        if not willing:
            raise local_failure
        pod, url = random.choice(willing)
        try:
            async with asyncio.timeout(POD_BUDGET_S):
                return await discovery.fetch_tokens(self._session, url, body.raw, authorization)
        except TimeoutError:
            self._paused_until[pod] = time.monotonic() + POD_PAUSE_S
            cause = f"{url}/tokenize took over {POD_BUDGET_S:g} s"
        except discovery.PodError as error:
            cause = str(error)
        raise RenderError(local_failure.reason, f"{local_failure}; {cause}")


def _is_one_text(body: Mapping[str, Any], api: Api) -> bool:
    """/tokenize takes one prompt, and says nothing of images, which are part of a block's name."""
    if api == "completions":
        return isinstance(body.get("prompt"), str)
    try:
        contents = [message.get("content") for message in body["messages"]]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        return all(isinstance(part, str) or part["type"] == "text" for part in parts)
    except (AttributeError, KeyError, TypeError):
        return False
