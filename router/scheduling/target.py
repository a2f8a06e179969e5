"""What the scheduler chooses among."""

from ...cext.cost.load import TargetLoad
from ...decoder.tier_rates import TierRates
from . import constants
from .claim import reply_work
from .room import Reading, Room


class Target(TargetLoad):
    """A pod, or one of its data-parallel ranks, with its load. `cache` is None without events."""

    tier: TierRates | None

    def __init__(self, name: str, dp_rank: int, model: str, cache: object = None) -> None:
        super().__init__(name, dp_rank, model, cache, constants)
        self.key = name, dp_rank  # which outlasts this object, if its pod goes and returns
        self.room = Room()

    def observe(self, load: Reading, good_until: float) -> None:
        super().observe(load, good_until)
        self.room.observe(load, good_until)

    def waiting_work(self, now: float) -> float:
        """The prefill that is left, and the replies of those that wait in the engine's queue."""
        waiting = self.prefills[::-1][: self.room.waiting]
        replies = len(waiting) * reply_work(0, constants.FIRST_REPLY_TOKENS)
        return max(self.backlog(now), sum(prefill.work for prefill in waiting)) + replies
