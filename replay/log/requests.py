"""A log's served requests in order of arrival, each with what earlier traffic had of its prompt.

`kvfold report` and `kvfold simulate` both read recordings through this.
"""

import secrets
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...cext.index.reuse import BlockHistory, PromptHasher, Run
from ...decoder.records import Record, ResultRecord
from ...indexer import Prompt
from ...router.telemetry.decisions import Decision
from ...router.telemetry.token_classes import BLOCK_SIZE, usable_tokens
from .player import LoggedQuery, Player
from .publishers import Rank
from .stores import StoreHistory

REMEMBERED_BLOCKS = 6 << 20  # of prompts, at least; they take at most 600 MB
MAX_WAITING = 20_000  # requests whose turn has not come, as an earlier one awaits its result
MAX_WAITING_TOKENS = 32 << 20
_LAST_NUMBER = 2**32 - 1


class RecordedRequest(NamedTuple):
    decision: Decision  # its time, model, pod, hits and `token_classes`
    prompt: Prompt
    result: ResultRecord | None
    block_size: int
    ids: "array[int]"  # one for each block, a partial one too; equal ids mean equal prefixes
    hashes: "array[int]"  # the same blocks, as `history` knows them
    runs: list[Run]  # the leading blocks that earlier prompts had
    reply_blocks: int  # after those: cached, but in no earlier prompt, as a repeated reply is
    stored_tokens: int  # its longest prefix that any pod had stored when it came

    def was_running(self, run: Run) -> bool:
        """Tell whether the last request that had those blocks had no result yet when this came."""
        return self.decision.number <= run.source


class Requests:
    """Plays a log. With `takes_scores`, a prompt that was only scored counts as a request."""

    def __init__(self, player: Player, *, takes_scores: bool = False, model: str | None = None):
        self.player, self.stores = player, StoreHistory(player, model)
        self.history = BlockHistory(REMEMBERED_BLOCKS)
        self.left_out: Counter[str] = Counter()  # "scores", "not_served", "other_models"
        self.takes_scores, self._model = takes_scores, model
        self._hasher = PromptHasher(secrets.randbits(64))
        self._waiting: deque[tuple[LoggedQuery, Prompt, int]] = deque()  # with its stored tokens
        self._waiting_tokens = 0
        self._partial_blocks = 0
        player.on_query, player.on_batch = self._note, self.stores.note

    def read(self, placed: Iterable[tuple[str, Record]]) -> Iterator[RecordedRequest]:
        for _ in self.player.play(placed):
            while self._waiting and self._is_first_due():
                yield from self._take_first()
        while self._waiting:
            yield from self._take_first()

    def ranks(self) -> list[Rank]:
        """Return the publishers that the log has had so far, of the model if one was named."""
        every = self.player.publishers.seen_ranks()
        return [rank for rank in every if self._model in (None, rank.target.model)]

    def remembered_tokens(self) -> int:
        """Return the longest reuse distance that was sure to be seen, once some was forgotten."""
        histories = self.history, self.stores.history
        return min(each.remembered_tokens for each in histories if each.has_forgotten)

    def _note(self, query: LoggedQuery, prompt: Prompt) -> None:
        model = query.decision.model or ""
        if self._model not in (None, model):
            self.left_out["other_models"] += 1
        elif query.is_score and not self.takes_scores:
            self.left_out["scores"] += 1
        elif prompt.tokens and not query.only_decodes:
            self._waiting.append((query, prompt, self.stores.stored_tokens(model, prompt)))
            self._waiting_tokens += len(prompt.tokens)

    def _is_first_due(self) -> bool:
        first = self._waiting[0][0]
        is_known = not first.is_open and first.decision.model in self.stores.block_sizes
        is_full = len(self._waiting) > MAX_WAITING or self._waiting_tokens > MAX_WAITING_TOKENS
        return is_known or is_full

    def _take_first(self) -> Iterator[RecordedRequest]:
        query, prompt, stored = self._waiting.popleft()
        decision, result = query.decision, query.result
        length, model = len(prompt.tokens), decision.model or ""
        self._waiting_tokens -= length
        if result and not result.served:
            self.left_out["not_served"] += 1
            return
        size = self.stores.block_sizes.get(model, BLOCK_SIZE)
        hashes = self._hasher.hashes(prompt, size)
        if length % size:  # it takes a block's room, and is never hit
            self._partial_blocks += 1
            hashes.append(2**64 - self._partial_blocks)  # prefix hashes are below 2**61
        ids = array("Q", hashes)
        open_until = min(query.open_until or _LAST_NUMBER, _LAST_NUMBER)
        runs = self.history.use(hashes, model, size, decision.t, open_until, ids)
        repeated = runs[-1].stop if runs else 0
        cached = max(stored, decision.available_tokens, decision.delivered_tokens or 0)
        seen = max(repeated, min(cached, length) // size)
        decision.seen_tokens = usable_tokens(seen * size, length, size)
        decision.prompt_tokens = (result.prompt_tokens if result else None) or length
        blocks = size, ids, hashes, runs, seen - repeated
        yield RecordedRequest(decision, prompt, result, *blocks, stored)
