"""`PodCache`: what one publisher has cached, built from its events and corrected by its replies."""

import logging
import math
import threading
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ...cext.index.native import IndexWriter, LayoutGroup, PrefixTable, cached_runs, lookup
from ...cext.wire.batch import MAX_EVENTS, MAX_PAYLOAD_BYTES
from ...config import GroupConfig
from ...decoder import DecodeError, Medium, decode_batch
from .layout import GPU, Group, Layout, Pool
from .recent_prompts import Prompt, RecentPrompts, SentPrompt
from .rules import MatchPlan, MediumRules, match_plan, used_by_a_request, without_an_unused_disk
from .snapshot import SavedBlocks

log = logging.getLogger(__name__)

MAX_CONTRADICTIONS = 256  # that wait to be acted on
_MEDIA = [medium.value for medium in Medium]


class _Contradiction(NamedTuple):
    sent: SentPrompt
    cached: int
    predicted: int


class CachedRanges(NamedTuple):
    """The parts of a prompt that one group has cached on one medium."""

    group_idx: int
    kind: str | None
    medium: str
    block_size: int
    runs: list[tuple[int, int]]  # of tokens


class Stores(NamedTuple):
    """What one GPU group has stored: the first that keeps every block, or else the first."""

    hashes: "array[int]"  # prefix hashes, of the blocks whose prefix is known
    block_size: int
    cached_blocks: int  # that the group has now


class PodCache:
    """What one publisher (a pod, or one of its data-parallel ranks) has cached."""

    def __init__(
        self,
        name: str,
        dp_rank: int,
        model: str,
        groups: Sequence[GroupConfig],
        *,
        table: PrefixTable,
        slot: int,
        cap: int,
        on_new_plan: Callable[[], None],
        tier_plan: MatchPlan | None = None,
    ) -> None:
        """Only a shared tier's namespace has a `tier_plan`. A pod's plan comes from its events."""
        self.name = name
        self.dp_rank = dp_rank
        self.model = model
        self.problem: str | None = None  # a mismatch between its declared groups and its events
        self.sent = RecentPrompts()
        self.declared = groups
        self._table = table
        self._slot = slot
        self._on_new_plan = on_new_plan
        self._writer = IndexWriter(table, slot, cap, sends_all_keys=tier_plan is not None)
        self._tier_plan = tier_plan
        self._layout_version = self._writer.layout_version
        self._layout = Layout((), groups)
        self._plan = MatchPlan()
        # Both are 0 until events have shown them.
        self.block_size = _largest_block(self._layout)
        self.hit_step = 0  # its hits are multiples of so many tokens
        self._contradictions: deque[_Contradiction] = deque(maxlen=MAX_CONTRADICTIONS)
        self._writing = threading.Lock()
        self._has_missed_stores = False
        self._removed = False

    def __repr__(self) -> str:
        return f"<PodCache {self.name!r} rank {self.dp_rank}>"

    @property
    def blocks(self) -> dict[str, int]:
        """The number of cached blocks on each medium, summed over groups."""
        return {medium: sum(groups.values()) for medium, groups in self.blocks_by_group.items()}

    @property
    def blocks_by_group(self) -> dict[str, dict[int, int]]:
        """The number of cached blocks by medium, and then by `group_idx`."""
        found: dict[str, Counter[int]] = {}
        for medium, group_idx, copies in sorted(self._writer.copies()):
            if copies:
                found.setdefault(_MEDIA[medium], Counter())[group_idx] += copies
        return {medium: dict(groups) for medium, groups in found.items()}

    @property
    def groups(self) -> Sequence[Group]:
        """The KV-cache groups that the events have shown or that were declared."""
        return self._layout.groups

    @property
    def event_counts(self) -> tuple[int, int, int]:
        """The numbers of events, stored blocks and removed blocks so far."""
        return self._writer.events, self._writer.stored, self._writer.removed

    @property
    def lookahead(self) -> int:
        """The tokens past a block that its hash covers."""
        return self._plan.lookahead

    @property
    def orphans(self) -> int:
        """How many stores so far were of a block whose prefix the events had not shown."""
        return self._writer.orphans

    @property
    def ignored_events(self) -> int:
        """How many events were of an unknown type or owner, inconsistent or past a limit."""
        return self._writer.ignored

    @property
    def dropped_blocks(self) -> int:
        """How many blocks so far were forgotten to keep to the cap."""
        return self._writer.dropped

    def keep_stores(self) -> None:
        """From now on, keep what batches store until `take_stores` is called."""
        self._writer.keeps_stores = True

    def take_stores(self) -> Stores:
        return Stores(*self._writer.take_stores())

    def apply(self, payload: bytes) -> None:
        """Apply one batch. A malformed one raises `DecodeError` and changes nothing."""
        if not self.apply_some([bytes(payload)])[1]:
            raise self.decode_error(payload)

    def try_apply(self, payload: bytes) -> bool:
        """Like `apply`, but return False for a malformed batch."""
        return self.apply_some([bytes(payload)])[1]

    def apply_some(self, payloads: list[bytes]) -> tuple[int, bool]:
        """Apply one or more batches. Return how many, and whether the last was well formed."""
        writer = self._writer
        with self._writing:
            if self._removed:
                return len(payloads), True
            dropped = writer.dropped
            taken, missed = writer.apply(payloads, self.sent.locate if self.sent else None)
            if writer.layout_version != self._layout_version:
                self._update_layout()
            if missed is None:
                self._has_missed_stores = True
            for known_key, prompt, length in missed or ():
                self._assume_cached(known_key, prompt, length)
        if not dropped and writer.dropped:
            log.warning("pod %s: past `max_blocks_per_pod`, old blocks are dropped", self.name)
        return taken, missed is not None

    @staticmethod
    def decode_error(payload: bytes) -> DecodeError:
        """Return what is wrong with a refused payload. The native reader gives no reason."""
        if (size := len(payload)) > MAX_PAYLOAD_BYTES:
            return DecodeError(f"batch: {size} bytes, and the limit is {MAX_PAYLOAD_BYTES}")
        try:
            decode_batch(payload)
        except DecodeError as error:
            return error
        return DecodeError(f"batch: over the limit of {MAX_EVENTS} events")

    def clear(self, *, keep_layout: bool = False) -> None:
        """Forget all blocks. The layout is kept after a gap, and forgotten after a restart."""
        with self._writing:
            self._writer.clear(keep_layout)
            self._has_missed_stores = keep_layout
            self._update_layout()

    def expect(self, prompt: Prompt) -> SentPrompt:
        """Note a prompt that the pod is being sent. Pass the result to `sent.end` afterwards."""
        sent = SentPrompt(prompt, self._writer.clock)
        self.sent.add(sent)
        return sent

    def contradict(self, sent: SentPrompt, cached: int, predicted: int) -> None:
        """Note that the engine had more or less of a prompt than predicted, for `reconcile`."""
        self._contradictions.append(_Contradiction(sent, cached, predicted))

    def reconcile(self) -> None:
        """Correct the blocks by the contradictions, in one scan for all of them."""
        with self._writing:
            noted = [self._contradictions.popleft() for _ in range(len(self._contradictions))]
            self._invalidate([each for each in noted if each.cached < each.predicted])
            if self._has_missed_stores:
                self._assume_hits([each for each in noted if each.cached > each.predicted])

    def save(self) -> SavedBlocks:
        with self._writing:
            saved = self._writer.save()
            saved["pools"] = [Pool(**pool) for pool in saved["pools"]]
            return SavedBlocks(has_missed_stores=self._has_missed_stores, **saved)

    def load(self, saved: SavedBlocks) -> None:
        """Replace all blocks by those saved under this seed. After a `ValueError`, none is left."""
        pools = [msgspec.structs.asdict(pool) for pool in saved.pools]
        with self._writing:
            try:
                self._writer.load(msgspec.structs.asdict(saved) | {"pools": pools})
                self._has_missed_stores = saved.has_missed_stores
            except OverflowError as error:
                raise ValueError(error) from None
            finally:
                self._update_layout()

    def group_that_ends_hit(self, prompt: Prompt) -> int | None:
        """Return a group that cannot extend the GPU hit, or None if the prompt ends first."""
        rules = self._gpu_rules()
        if rules is None:
            return None
        wanted = self._hit_under(rules, prompt) + rules.step
        for rule in rules.by_group:
            length = wanted + rule.spare * rule.size + rules.unmatched
            if length > len(prompt.tokens):
                continue
            head = prompt if rule.parts > 1 else prompt._replace(tokens=prompt.tokens[:length])
            if self._hit_under(rules._replace(by_group=(rule,)), head) < wanted:
                return rule.group_idx
        return None

    def cached_ranges(self, prompt: Prompt) -> Iterator[CachedRanges]:
        """Yield what each group and medium has of the prompt, whether or not it makes a hit."""
        kinds = {group.idx: group.kind or None for group in self.groups}
        lookahead, media = self._plan
        for rules in media:
            for rule in sorted(rules.by_group):
                runs = cached_runs(self._table, self._slot, prompt, rule, rules.medium, lookahead)
                idx, size = rule.group_idx, rule.size * rule.parts
                yield CachedRanges(idx, kinds.get(idx), _MEDIA[rules.medium], size, runs)

    def _gpu_rules(self) -> MediumRules | None:
        return next((rules for rules in self._plan.media if rules.medium == GPU), None)

    def _gpu_hit(self, prompt: Prompt) -> int:
        return self._hit_under(rules, prompt) if (rules := self._gpu_rules()) else 0

    def _hit_under(self, rules: MediumRules, prompt: Prompt) -> int:
        alone = LayoutGroup({self._slot: self}, [rules], min(self._plan.lookahead, rules.unmatched))
        hits = lookup(self._table, [alone], *prompt, [1.0] * len(Medium))
        return hits[0].hit_tokens if hits else 0

    def _invalidate(self, too_high: list[_Contradiction]) -> None:
        lookahead, media = self._plan
        unit = math.gcd(*(rule.size for rules in media for rule in rules.by_group))
        if too_high and unit:  # a medium that matches the whole prompt serves one token less
            self._writer.invalidate(
                (sent.prompt, unit, lookahead, cached, predicted + (unit > 1), sent.clock)
                for sent, cached, predicted in too_high
            )

    def _assume_hits(self, too_low: list[_Contradiction]) -> None:
        """Assume that the engine's hits are cached, unless the events have shown them by now."""
        hits = ((each.sent.prompt, each.cached) for each in too_low)
        missed = [(prompt, length) for prompt, length in hits if self._gpu_hit(prompt) < length]
        if missed:
            keys = self._writer.known_blocks(missed, self._plan.lookahead)
            for known_key, (prompt, length) in zip(keys, missed, strict=True):
                self._assume_cached(known_key, prompt, length)

    def _assume_cached(self, known_key: int | None, prompt: Prompt, length: int) -> None:
        """Add the blocks that a hit of this length needs.

        Without a full group, unknown parents are usual, so none counts as a known block.
        """
        if not any(group.is_full for group in self._layout.groups):
            if not self._has_missed_stores:
                return
            known_key = None
        for group, start in used_by_a_request(self._layout, length):
            self._writer.assume_cached(known_key, prompt, group.idx, start, length)

    def _update_layout(self) -> None:
        self._layout_version = self._writer.layout_version
        pools, tier = [Pool(**pool) for pool in self._writer.layout()], self._tier_plan
        self._layout = Layout(pools, self.declared)
        self.block_size = _largest_block(self._layout)
        plan = without_an_unused_disk(tier, pools) if tier else match_plan(self._layout)
        if plan == self._plan:
            return
        self._plan, self.hit_step = plan, plan.media[0].step if plan.media else 0
        self._on_new_plan()
        self.problem = self._layout.wrong_declaration()
        if self.problem:
            log.error("pod %s: %s", self.name, self.problem)


def _largest_block(layout: Layout) -> int:
    return max((group.size for group in layout.groups), default=0)
