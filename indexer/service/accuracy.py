"""Checks predictions against one pod's `cached_tokens`, and notices missing events. No I/O."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec

from ..core.recent_prompts import Prompt, SentPrompt
from ..events.sequencer import Sequencer

log = logging.getLogger(__name__)

LONG_PROMPT = 64  # uncached tokens, and two blocks at least: such a prompt must cause a store
SILENT_AFTER = 10  # different long prompts in a row without an event
_NEVER_ZERO = {True}

TokenCounts = tuple[int | None, int | None]  # a reply's `prompt_tokens` and `cached_tokens`


class Query(msgspec.Struct):
    """A request, as it is sent to a pod."""

    prompts: Sequence[Prompt]
    prompt_tokens: int
    hit_tokens: int | None  # as predicted; None if the reply's figure would not be comparable
    reports_hit: bool = True  # the reply's `cached_tokens` is the hit of its one prompt
    path: str = ""
    conversation: bytes | None = None
    only_decodes: bool = False  # another pod has done its prefill


class Prediction(msgspec.Struct):
    """A query whose reply is awaited."""

    query: Query
    sent: list[SentPrompt]
    arrivals: int  # the sequencer's, when it was sent
    record_ids: Sequence[str]


class Checks(msgspec.Struct):
    requests: int = 0
    agreed: int = 0
    over: int = 0
    under: int = 0
    checked: int = 0
    checked_share: float | None = None


class AccuracyCheck:
    def __init__(
        self, name: str, sequencer: Sequencer | None, reconcile: Callable[[], None]
    ) -> None:
        self._name = name
        self._sequencer = sequencer
        self._reconcile = reconcile
        self._requests = self._agreed = self._over = self._under = 0
        self._without_events: set[int] = set()  # hashes of long prompts that no event followed
        self._arrivals_before = 0  # the sequencer's `arrivals`, when those began
        # For each route, since each has its own rules: was a `cached_tokens` above zero, or zero?
        self._reported: dict[str, set[bool]] = defaultdict(set)
        self._reported_in = 0  # the sequencer's `restarts`, when those began

    def checks(self) -> Checks:
        requests, checked = self._requests, self._agreed + self._over + self._under
        share = round(checked / requests, 4) if requests else None
        return Checks(requests, self._agreed, self._over, self._under, checked, share)

    def is_silent(self) -> bool:
        """Whether the pod serves long prompts, and yet no event arrives."""
        return (
            len(self._without_events) >= SILENT_AFTER and self._arrivals_before == self._arrivals()
        )

    def open(self, query: Query, record_ids: Sequence[str]) -> Prediction:
        if not (sequencer := self._sequencer):
            return Prediction(query, [], 0, record_ids)
        sent = []
        for prompt in query.prompts:
            sent.append(sequencer.cache.expect(prompt))
        return Prediction(query, sent, sequencer.arrivals, record_ids)

    def close(self, prediction: Prediction, usage: TokenCounts | None, now: float) -> int | None:
        """Return the engine's hit, if the reply shows it. No `usage` means it was not served."""
        query, sequencer, arrivals, restarts = prediction.query, self._sequencer, 0, 0
        if sequencer:
            arrivals, restarts = sequencer.arrivals, sequencer.restarts
            for sent in prediction.sent:
                sequencer.cache.sent.end(sent, now, usage is not None)
        if usage is None:
            return None
        self._requests += 1
        (length, cached), predicted = usage, query.hit_tokens
        if restarts != self._reported_in:  # it may have come back with other flags
            self._reported, self._reported_in = defaultdict(set), restarts
        if cached is not None:
            self._reported[query.path].add(cached > 0)
        elif length and self.omits_zero_hit(query.path):
            cached = 0
        if predicted is not None and cached is not None:
            if predicted == cached:
                self._agreed += 1
            else:
                self._contradict(prediction, predicted, cached, length)
        if arrivals != self._arrivals_before:
            self._without_events, self._arrivals_before = set(), arrivals
        if arrivals == prediction.arrivals and len(self._without_events) < SILENT_AFTER:
            hit = (predicted or 0) if cached is None else cached
            self._note_silence(query, (length or query.prompt_tokens) - hit)
        return cached if query.reports_hit else None

    def omits_zero_hit(self, path: str) -> bool:
        """SGLang, and vLLM up to 0.23, leave out a zero. If they report at all, none means zero."""
        restarts = self._sequencer.restarts if self._sequencer else 0
        return restarts == self._reported_in and self._reported.get(path) == _NEVER_ZERO

    def _arrivals(self) -> int:
        return self._sequencer.arrivals if self._sequencer else 0

    def _contradict(
        self, prediction: Prediction, hit: int, cached: int, length: int | None
    ) -> None:
        self._over += hit > cached
        self._under += hit < cached
        # If the engine's prompt was not ours, it has said nothing about the blocks that we hit.
        if length in (None, 0, prediction.query.prompt_tokens) and self._sequencer:
            self._sequencer.cache.contradict(prediction.sent[0], cached, hit)
            self._reconcile()

    def _note_silence(self, query: Query, computed: int) -> None:
        """No event has come while the pod computed so many tokens."""
        sequencer = self._sequencer
        if computed < max(LONG_PROMPT, 2 * sequencer.cache.block_size if sequencer else 0):
            return
        prompts = ((array("I", each.tokens).tobytes(), *each[1:3]) for each in query.prompts)
        self._without_events.add(hash((query.conversation, query.prompt_tokens, *prompts)))
        if self.is_silent() and sequencer:
            message = "pod %s: no event has come after %d long prompts; is its endpoint right?"
            log.warning(message, self._name, SILENT_AFTER)
