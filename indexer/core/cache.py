"""`PodCache`: what one publisher has cached, kept from its payloads and mended from its replies."""

import logging
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ...cext.index.native import Cohort, IndexWriter, PrefixTable, held_runs, lookup
from ...cext.wire.batch import MAX_EVENTS, MAX_PAYLOAD_BYTES
from ...config import GroupConfig
from ...decoder import DecodeError, Medium, decode_batch
from . import rules
from .layout import GPU, Group, Lane, Layout
from .recent_prompts import Prompt, Sent, SentPrompts
from .snapshot import SavedBlocks

log = logging.getLogger(__name__)

MAX_CONTRADICTIONS = 256  # that wait to be acted on
_MEDIA = [medium.value for medium in Medium]


class _Contradiction(NamedTuple):
    sent: Sent
    cached: int
    predicted: int


class Held(NamedTuple):
    """What one group has of a prompt, on one medium."""

    group_idx: int
    kind: str | None
    medium: str
    block_size: int
    runs: list[tuple[int, int]]  # of tokens


class PodCache:
    """What one publisher (a pod, or one of its data-parallel ranks) has cached."""

    def __init__(
        self,
        name: str,
        dp_rank: int,
        model: str,
        groups: Sequence[GroupConfig],
        *,
        holders: PrefixTable,
        seat: int,
        cap: int,
        on_new_plan: Callable[[], None],
        told_plan: rules.Plan | None = None,
    ) -> None:
        """Only a namespace of a shared tier has a `told_plan`; a pod's is learned."""
        self.name = name
        self.dp_rank = dp_rank
        self.model = model
        self.problem: str | None = None  # with what was declared of it
        self.sent = SentPrompts()
        self.declared = groups
        self._holders = holders
        self._seat = seat
        self._on_new_plan = on_new_plan
        self._ledger = IndexWriter(holders, seat, cap, tells_keys=told_plan is not None)
        self._told_plan = told_plan
        self._layout_version = self._ledger.layout_version
        self._layout = Layout((), groups)
        self._plan = rules.Plan()
        self._contradictions: deque[_Contradiction] = deque(maxlen=MAX_CONTRADICTIONS)
        self._writing = threading.Lock()
        self._has_missed_stores = False
        self._removed = False

    def __repr__(self) -> str:
        return f"<PodCache {self.name!r} rank {self.dp_rank}>"

    @property
    def blocks(self) -> dict[str, int]:
        """Copies held on each medium, summed over groups."""
        return {medium: sum(groups.values()) for medium, groups in self.blocks_by_group.items()}

    @property
    def blocks_by_group(self) -> dict[str, dict[int, int]]:
        """By medium, and then by `group_idx`."""
        found: dict[str, Counter[int]] = {}
        for medium, group_idx, copies in sorted(self._ledger.copies()):
            if copies:
                found.setdefault(_MEDIA[medium], Counter())[group_idx] += copies
        return {medium: dict(groups) for medium, groups in found.items()}

    @property
    def groups(self) -> Sequence[Group]:
        """As far as the events have shown them, or they were declared."""
        return self._layout.groups

    @property
    def turnover(self) -> tuple[int, int, int]:
        """Events so far, and the blocks that they have stored and removed."""
        return self._ledger.events, self._ledger.stored, self._ledger.removed

    @property
    def block_size(self) -> int:
        """The largest of its groups'; 0 until an event has shown one."""
        return max((group.size for group in self._layout.groups), default=0)

    @property
    def orphans(self) -> int:
        """How many stores so far were of a block whose prefix the events had not shown."""
        return self._ledger.orphans

    @property
    def ignored_events(self) -> int:
        """How many events so far were of an unknown type or owner, absurd, or past a limit."""
        return self._ledger.ignored

    @property
    def dropped_blocks(self) -> int:
        """How many blocks so far were forgotten to keep to the cap."""
        return self._ledger.dropped

    def apply(self, payload: bytes) -> None:
        """Apply one batch. A malformed one raises `DecodeError` and changes nothing."""
        if not self.apply_some([bytes(payload)])[1]:
            raise self.fault_in(payload)

    def try_apply(self, payload: bytes) -> bool:
        """Like `apply`, but a malformed batch only gives False."""
        return self.apply_some([bytes(payload)])[1]

    def apply_some(self, payloads: list[bytes]) -> tuple[int, bool]:
        """Take the first batch or more. Say how many, and whether the last was well formed."""
        ledger = self._ledger
        with self._writing:
            if self._removed:
                return len(payloads), True
            dropped = ledger.dropped
            taken, anchors = ledger.apply(payloads, self.sent.locate if self.sent else None)
            if ledger.layout_version != self._layout_version:
                self._update_layout()
            if anchors is None:
                self._has_missed_stores = True
            for anchor, prompt, length in anchors or ():
                self._infer(anchor, prompt, length)
        if not dropped and ledger.dropped:
            log.warning("pod %s: past `max_blocks_per_pod`, its oldest leaves go", self.name)
        return taken, anchors is not None

    @staticmethod
    def fault_in(payload: bytes) -> DecodeError:
        """What is wrong with a payload that the native reader, which gives no reasons, refused."""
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
            self._ledger.clear(keep_layout)
            self._has_missed_stores = keep_layout
            self._update_layout()

    def expect(self, prompt: Prompt) -> Sent:
        """Note a prompt that the pod is being sent. Pass the result to `sent.end` afterwards."""
        sent = Sent(prompt, self._ledger.clock)
        self.sent.add(sent)
        return sent

    def contradict(self, sent: Sent, cached: int, predicted: int) -> None:
        """Note that the engine had more or less of a prompt than predicted, for `reconcile`."""
        self._contradictions.append(_Contradiction(sent, cached, predicted))

    def reconcile(self) -> None:
        """Act on the contradictions. It may read every entry, but only once for all of them."""
        with self._writing:
            noted = [self._contradictions.popleft() for _ in range(len(self._contradictions))]
            self._distrust([each for each in noted if each.cached < each.predicted])
            if self._has_missed_stores:
                self._believe([each for each in noted if each.cached > each.predicted])

    def save(self) -> SavedBlocks:
        with self._writing:
            saved = self._ledger.save()
            saved["lanes"] = [Lane(**lane) for lane in saved["lanes"]]
            return SavedBlocks(has_missed_stores=self._has_missed_stores, **saved)

    def load(self, saved: SavedBlocks) -> None:
        """Replace all blocks by those saved under this index's seed. `ValueError` leaves none."""
        lanes = [msgspec.structs.asdict(lane) for lane in saved.lanes]
        with self._writing:
            try:
                self._ledger.load(msgspec.structs.asdict(saved) | {"lanes": lanes})
                self._has_missed_stores = saved.has_missed_stores
            except OverflowError as error:
                raise ValueError(error) from None
            finally:
                self._update_layout()

    def group_that_ends_hit(self, prompt: Prompt) -> int | None:
        """A group that cannot serve one step past the GPU hit; None if the prompt ends first."""
        tier = self._gpu_tier()
        if tier is None:
            return None
        wanted = self._hit_under(tier, prompt) + tier.step
        for rule in tier.rules:
            length = wanted + rule.spare * rule.size + tier.unmatched
            if length > len(prompt.tokens):
                continue
            head = prompt if rule.parts > 1 else prompt._replace(tokens=prompt.tokens[:length])
            if self._hit_under(tier._replace(rules=(rule,)), head) < wanted:
                return rule.group_idx
        return None

    def held(self, prompt: Prompt) -> Iterator[Held]:
        """Its blocks of the prompt, whether or not they make a hit."""
        kinds = {group.idx: group.kind or None for group in self.groups}
        lookahead, tiers = self._plan
        for tier in tiers:
            for rule in sorted(tier.rules):
                runs = held_runs(self._holders, self._seat, prompt, rule, tier.medium, lookahead)
                idx, size = rule.group_idx, rule.size * rule.parts
                yield Held(idx, kinds.get(idx), _MEDIA[tier.medium], size, runs)

    def _gpu_tier(self) -> rules.Tier | None:
        return next((tier for tier in self._plan.tiers if tier.medium == GPU), None)

    def _gpu_hit(self, prompt: Prompt) -> int:
        return self._hit_under(tier, prompt) if (tier := self._gpu_tier()) else 0

    def _hit_under(self, tier: rules.Tier, prompt: Prompt) -> int:
        alone = Cohort({self._seat: self}, [tier], min(self._plan.lookahead, tier.unmatched))
        hits = lookup(self._holders, [alone], *prompt, [1.0] * len(Medium))
        return hits[0].hit_tokens if hits else 0

    def _distrust(self, too_high: list[_Contradiction]) -> None:
        lookahead, tiers = self._plan
        unit = math.gcd(*(rule.size for tier in tiers for rule in tier.rules))
        if too_high and unit:  # a tier that matches the whole prompt serves one token less
            self._ledger.distrust(
                (sent.prompt, unit, lookahead, cached, predicted + (unit > 1), sent.clock)
                for sent, cached, predicted in too_high
            )

    def _believe(self, too_low: list[_Contradiction]) -> None:
        """Infer the engine's hits, unless the events have shown them by now."""
        hits = ((each.sent.prompt, each.cached) for each in too_low)
        missed = [(prompt, length) for prompt, length in hits if self._gpu_hit(prompt) < length]
        if missed:
            anchors = self._ledger.anchors(missed, self._plan.lookahead)
            for anchor, (prompt, length) in zip(anchors, missed, strict=True):
                self._infer(anchor, prompt, length)

    def _infer(self, anchor: int | None, prompt: Prompt, length: int) -> None:
        """Without a full group, unknown parents are usual, and none is sure enough to anchor."""
        if not any(group.is_full for group in self._layout.groups):
            if not self._has_missed_stores:
                return
            anchor = None
        for group, start in rules.held_by_a_request(self._layout, length):
            self._ledger.infer(anchor, prompt, group.idx, start, length)

    def _update_layout(self) -> None:
        self._layout_version = self._ledger.layout_version
        self._layout = Layout((Lane(**lane) for lane in self._ledger.layout()), self.declared)
        plan = self._told_plan or rules.plan(self._layout)
        if plan == self._plan:
            return
        self._plan = plan
        self._on_new_plan()
        self.problem = self._layout.wrong_declaration()
        if self.problem:
            log.error("pod %s: %s", self.name, self.problem)
