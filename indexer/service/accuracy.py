"""One target's replies, held against what the index said of it. No I/O and no clock."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...router.engines.usage import Usage
from .. import Prompt
from ..core.recent_prompts import Sent
from ..events.sequencer import History, Sequencer

log = logging.getLogger(__name__)

LONG_PROMPT = 64  # uncached tokens, and two blocks at least: such a prompt must cause a store
SILENT_AFTER = 10  # different long prompts in a row without an event


class Case(NamedTuple):
    """One request, as things stood when it was sent."""

    body: bytes
    prompt_tokens: int
    predicted: int | None  # None if the reply's figure would not be comparable
    sent: list[Sent]
    arrivals: int
    api: str | None


class AccuracyCheck:
    def __init__(
        self,
        name: str,
        stream: Sequencer | None = None,
        reconcile: Callable[[], None] = lambda: None,
    ) -> None:
        self._name = name
        self._stream = stream
        self._reconcile = reconcile
        self._counts: Counter[str] = Counter()
        self._unheard: set[int] = set()  # hashes of the long prompts that no message has followed
        self._unheard_since = 0  # the stream's `arrivals`, when those began
        # Of each `cached_tokens` so far: is it above zero? By API, as each has rules of its own.
        self._reported: dict[str | None, set[bool]] = defaultdict(set)
        self._reported_in = 0  # the stream's `restarts`, when those began

    def describe(self) -> dict[str, Any]:
        """Its part of the target's entry in GET /kv/v1/pods."""
        counts = {key: self._counts[key] for key in ("requests", "agreed", "over", "under")}
        checked = counts["agreed"] + counts["over"] + counts["under"]
        share = round(checked / counts["requests"], 4) if counts["requests"] else None
        history = {"history": History.SILENT} if self.is_silent() else {}
        return {**history, "checks": counts | {"checked": checked, "checked_share": share}}

    def open(
        self,
        body: bytes,
        prompts: Sequence[Prompt],
        prompt_tokens: int,
        predicted: int | None,
        api: str | None = None,
    ) -> Case:
        sent = [self._stream.cache.expect(prompt) for prompt in prompts] if self._stream else []
        return Case(body, prompt_tokens, predicted, sent, self._arrivals(), api)

    def close(self, case: Case, usage: Usage | None, now: float) -> int | None:
        """Every case is closed once. With no `usage`, the pod did not serve it.

        Gives the engine's `cached_tokens`, if the reply shows them.
        """
        if self._stream:
            for sent in case.sent:
                self._stream.cache.sent.end(sent, now, was_served=usage is not None)
        if usage is None:
            return None
        self._counts["requests"] += 1
        cached = self._cached_tokens(usage, case.api)
        if case.predicted is not None and cached is not None:
            self._compare(case, case.predicted, cached, usage)
        length = usage.prompt_tokens or case.prompt_tokens
        self._listen(case, length - ((case.predicted or 0) if cached is None else cached))
        return cached

    def _arrivals(self) -> int:
        return self._stream.arrivals if self._stream else 0

    def _cached_tokens(self, usage: Usage, api: str | None) -> int | None:
        """SGLang, and vLLM up to 0.23, leave out a zero: if they report at all, that is one."""
        life = self._stream.restarts if self._stream else 0
        if life != self._reported_in:  # it may have come back with other flags
            self._reported, self._reported_in = defaultdict(set), life
        if usage.cached_tokens is not None:
            self._reported[api].add(usage.cached_tokens > 0)
        elif usage.prompt_tokens and self._reported[api] == {True}:
            return 0
        return usage.cached_tokens

    def _compare(self, case: Case, predicted: int, cached: int, usage: Usage) -> None:
        verdict = "agreed" if predicted == cached else "over" if predicted > cached else "under"
        self._counts[verdict] += 1
        # If the engine's prompt was not ours, it has said nothing about the entries that we hit.
        is_our_prompt = usage.prompt_tokens in (None, 0, case.prompt_tokens)
        if predicted != cached and is_our_prompt and self._stream:
            self._stream.cache.contradict(case.sent[0], cached, predicted)
            self._reconcile()

    def _listen(self, case: Case, computed: int) -> None:
        if self._unheard_since != self._arrivals():
            self._unheard, self._unheard_since = set(), self._arrivals()
        long = max(LONG_PROMPT, 2 * self._stream.cache.block_size if self._stream else 0)
        if case.arrivals != self._arrivals() or computed < long or self.is_silent():
            return
        self._unheard.add(hash(case.body))
        if self.is_silent() and self._stream:
            message = "pod %s: no event has come after %d long prompts; is its endpoint right?"
            log.warning(message, self._name, SILENT_AFTER)

    def is_silent(self) -> bool:
        return len(self._unheard) >= SILENT_AFTER and self._unheard_since == self._arrivals()
