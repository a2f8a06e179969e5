"""What the scheduler chooses among."""

from ...cext.cost.load import TargetLoad
from . import constants


class Target(TargetLoad):
    """A pod, or one of its data-parallel ranks, with its load. `cache` is None without events."""

    def __init__(self, name: str, dp_rank: int, model: str, cache: object = None) -> None:
        super().__init__(name, dp_rank, model, cache, constants)
