"""The blocks that a log's pods have stored, evicted ones too. Only they show a reply's tokens."""

from collections import Counter
from collections.abc import Callable

from ...cext.index.reuse import BlockHistory, PromptHasher
from ...indexer import Prompt
from .player import Player
from .publishers import Rank

REMEMBERED_BLOCKS = 4 << 20  # at least; they take at most 400 MB


class StoreHistory:
    """With a `model`, it looks at that one's pods alone."""

    def __init__(self, player: Player, model: str | None) -> None:
        self.block_sizes: dict[str, int] = {}  # by model; its hits are multiples of that
        self.has_other_block_sizes = False  # than those
        self.cache_tokens = 0  # the most that the pods of one moment have each shown room for
        self.tokens: Counter[str] = Counter()  # "first_time", "same_pod" and "other_pod"
        self.has_begun_again = False  # and forgotten what earlier recordings stored
        self.on_repeat: Callable[[float, int], None] = lambda seconds, tokens: None
        self._player, self._model = player, model
        player.publishers.keeps_stores = True
        self._lookaheads: dict[str, int] = {}
        self._numbers: dict[Rank, int] = {}
        self._peaks: dict[Rank, int] = {}
        self._begin()

    def note(self, rank: Rank) -> None:
        """Count what the rank's last batch or snapshot has stored."""
        (hashes, size, _), cache, now = rank.stores, rank.sequencer.cache, self._player.now
        if not size or self._model not in (None, cache.model):
            return
        if self._seed != self._player.publishers.indexer.seed:
            self._begin()
        if cache.hit_step:
            first = self.block_sizes.setdefault(cache.model, cache.hit_step)
            self.has_other_block_sizes |= cache.hit_step != first
            self._lookaheads[cache.model] = cache.lookahead
        if self._peaks.get(rank) != rank.peak_tokens:
            present = set(self._player.publishers.ranks())
            self._peaks = {each: peak for each, peak in self._peaks.items() if each in present}
            self._peaks[rank] = rank.peak_tokens
            self.cache_tokens = max(self.cache_tokens, sum(self._peaks.values()))
        if not hashes:
            return
        number = self._numbers.setdefault(rank, len(self._numbers))
        self.tokens["first_time"] += len(hashes) * size
        for run in self.history.use(hashes, cache.model, size, now, number):
            tokens = (run.stop - run.start) * size
            self.tokens["first_time"] -= tokens
            self.tokens["same_pod" if run.source == number else "other_pod"] += tokens
            self.on_repeat(now - run.time, tokens)

    def stored_tokens(self, model: str, prompt: Prompt) -> int:
        """Return the length of the prompt's longest prefix that any pod has stored so far."""
        size = self.block_sizes.get(model)
        if not size or self._seed != self._player.publishers.indexer.seed:
            return 0
        hashes = self._hasher.hashes(prompt, size, self._lookaheads[model])
        return self.history.longest(hashes, model) * size

    def _begin(self) -> None:
        """Start afresh, since a recording with another seed has other prefix hashes."""
        self._seed = self._player.publishers.indexer.seed
        self.has_begun_again = bool(self.tokens)
        self._hasher, self.history = PromptHasher(self._seed), BlockHistory(REMEMBERED_BLOCKS)
