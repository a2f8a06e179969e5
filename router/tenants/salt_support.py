"""Which routes of which pods honour `cache_salt`. An engine ignores a field that it lacks."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from ..engines.models import PodAddress
from ..net.upstream import ConnectionPool, HttpError

NEVER_SALTED = ("/cohere/v2/chat", "/v1/audio/transcriptions", "/v1/audio/translations")
WITHOUT_CACHE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")

# The first releases that honour it, by their source. docs/tenants.md has the same table.
_VLLM = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), (0, 11)),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), (0, 27)),
    "/classify": (0, 16),
    "/pooling": (0, 20),
    "/v1/chat/completions/batch": (0, 25),
    "/v1/messages": (0, 27),
    "/inference/v1/generate": (0, 29),
    "/v1/embeddings": (0, 32),
    "/v2/embed": (0, 36),
}
_VLLM_BEAM_SEARCH, _VLLM_BUILT_IN_TOOLS = (0, 17), (0, 30)
_SGLANG = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), (0, 5, 20)),
    "/generate": (0, 5, 20),
    "/v1/messages": (1, 0, 1),
}
_PAGES = {"/version": False, "/server_info": True, "/get_server_info": True}  # and if SGLang's

TTL_S = 60.0
RETRY_S = 1.0
TIMEOUT_S = 2.0
MAX_BYTES = 1 << 20


class Release(NamedTuple):
    is_sglang: bool = False
    number: tuple[int, ...] = ()  # empty if the pod does not say, and it is then trusted

    def honours_salt(self, path: str, fields: Mapping[str, Any]) -> bool:
        if not self.number:
            return True
        if self.is_sglang:
            return path in _SGLANG and self.number >= _SGLANG[path]
        if fields.get("use_beam_search") and self.number < _VLLM_BEAM_SEARCH:
            return False
        if path == "/v1/responses" and self.number < _VLLM_BUILT_IN_TOOLS:
            tools = fields.get("tools")
            listed = tools if isinstance(tools, list) else []
            if any(isinstance(each, dict) and each.get("type") != "function" for each in listed):
                return False
        return self.number >= _VLLM.get(path, ())


class _Version(msgspec.Struct):
    version: str


@dataclass
class _Known:
    release: Release | None = None  # until it has answered
    asking: asyncio.Task[None] | None = None
    has_been_asked: bool = False
    until: float = 0.0


class SaltSupport:
    """Asks a pod for its release when a tenant's request needs that."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._known: WeakKeyDictionary[PodAddress, _Known] = WeakKeyDictionary()

    async def releases(self, pods: Sequence[PodAddress]) -> list[Release | None]:
        """Return each pod's, or None if it has never answered. Only a first call is waited for."""
        now, states = time.monotonic(), []
        for pod in pods:
            known = self._known.get(pod) or self._known.setdefault(pod, _Known())
            if now >= known.until and not known.asking:
                known.asking = asyncio.create_task(self._learn(pod, known))
            states.append(known)
        if first := [each.asking for each in states if each.asking and not each.has_been_asked]:
            await asyncio.wait(first)
        return [each.release for each in states]

    async def _learn(self, pod: PodAddress, known: _Known) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                known.release = await self._ask(pod)
            known.until = time.monotonic() + TTL_S
        except (HttpError, TimeoutError):
            known.until = time.monotonic() + RETRY_S
        finally:
            known.asking, known.has_been_asked = None, True

    async def _ask(self, pod: PodAddress) -> Release:
        for path, is_sglang in _PAGES.items():
            status, page = await self._pool.fetch(pod.url, path, pod.authorization, MAX_BYTES)
            if status == 429 or status >= 500:  # which does not say that it lacks the page
                raise HttpError(f"it answered {status}")
            try:
                version = msgspec.json.decode(page, type=_Version).version
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue
            # A build from source with no tags calls itself 0.1.dev or 0.0.0.
            found = re.match(r"(?!0\.[01]\.)(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version)
            return Release(is_sglang, tuple(map(int, found.groups())) if found else ())
        return Release()
