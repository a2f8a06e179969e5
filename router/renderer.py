"""A request's prompts, from the model's tokenizer if we have it, and else from one of its pods."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp

from ..config import Settings
from ..indexer import Prompt
from . import discovery
from .fleet import Candidates
from .pod import Pod
from .prompt import Api, RenderError, render
from .tokenizer import Tokenizer, TokenizerError

log = logging.getLogger(__name__)

INLINE_BYTES = 2048  # a larger body is rendered off the event loop
RELOAD_AFTER_S = 60.0
POD_BUDGET_S = 1.0  # for a pod to tokenize
POD_PAUSE_S = 10.0  # in which pods are not asked again, after one overran that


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
        self._by_model: dict[str, _Loader] = {}
        self._paused_until: dict[str, float] = {}
        self._named = [
            self._loader(config.tokenizer, config.chat_template)
            for config in map(settings.for_model, [*settings.models, ""])
            if config.tokenizer
        ]

    def not_ready(self) -> str | None:
        """What keeps a tokenizer that the settings name from being there, if anything."""
        for loader in self._named:
            if loader.get() is None:
                return loader.error or f"the tokenizer {loader.source!r} is loading"
        return None

    def prepare_for(self, pod: Pod) -> None:
        """Start loading the tokenizer of the pod's model."""
        if pod.model is None or ((known := self._by_model.get(pod.model)) and known.get()):
            return
        config = self._settings.for_model(pod.model)
        source = config.tokenizer or pod.cards[pod.model].root or pod.model
        # A bare name is a folder or an alias on the pod; on the Hub it would be a stranger's.
        if config.tokenizer or "/" in source:
            self._by_model[pod.model] = self._loader(source, config.chat_template)

    async def prompts(
        self,
        body: Mapping[str, Any],
        size: int,
        api: Api,
        candidates: Candidates,
        authorization: str | None = None,
    ) -> list[Prompt]:
        """`size` is the body's in bytes. Raises `RenderError` if the ids cannot be had."""
        salt = body.get("cache_salt")
        if not isinstance(salt, str | None):
            raise RenderError("invalid", "`cache_salt` must be a string")
        loader = self._by_model.get(candidates.model)
        tokenizer = loader.get() if loader else None
        try:
            if size <= INLINE_BYTES:
                rendered = render(body, api, tokenizer)
            else:
                rendered = await asyncio.to_thread(render, body, api, tokenizer)
        except RenderError as error:
            if error.reason not in ("no_tokenizer", "no_template") or not _is_one_text(body, api):
                raise
            tokens = await self._ask_a_pod(body, candidates, authorization, error)
            cut = {key: body.get(key) for key in body if key.startswith("trunc")}
            rendered = render({"prompt": tokens, **cut}, "completions", None)
        return [Prompt(tokens, candidates.lora_name, salt) for tokens in rendered]

    def _loader(self, source: str, chat_template: Path | None) -> _Loader:
        if (source, chat_template) not in self._loaders:
            self._loaders[source, chat_template] = _Loader(source, chat_template)
        return self._loaders[source, chat_template]

    async def _ask_a_pod(
        self,
        body: Mapping[str, Any],
        candidates: Candidates,
        authorization: str | None,
        local_failure: RenderError,
    ) -> list[int]:
        urls = [pod.config.url for pod in candidates.pods if pod.healthy and pod.config.url]
        if not urls or time.monotonic() < self._paused_until.get(candidates.model, 0):
            raise local_failure
        headers = {"Authorization": authorization} if authorization else {}
        try:
            async with asyncio.timeout(POD_BUDGET_S):
                return await discovery.fetch_tokens(
                    self._session, random.choice(urls), body, headers
                )
        except TimeoutError:
            self._paused_until[candidates.model] = time.monotonic() + POD_PAUSE_S
            raise RenderError("no_tokenizer", f"{local_failure}; the pods are slow") from None
        except discovery.PodError as error:
            raise RenderError("no_tokenizer", f"{local_failure}; {error}") from None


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
