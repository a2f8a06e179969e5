from collections.abc import Iterable, Sequence
from typing import Any, final

from .prefix_table import PrefixTable

@final
class Hit:
    @property
    def pod(self) -> Any: ...
    @property
    def hit_tokens(self) -> int: ...
    @property
    def score(self) -> float: ...
    @property
    def by_medium(self) -> dict[str, int]: ...
    def lent_to(self, pod: object, own: Hit | None, weight: float) -> Hit: ...

@final
class Cohort:
    def __init__(self, pods: dict[int, Any], tiers: Sequence[Any], lookahead: int) -> None: ...

def lookup(
    holders: PrefixTable,
    cohorts: Iterable[Cohort],
    tokens: Sequence[int],
    adapter: str | None,
    salt: str | None,
    images: Iterable[tuple[str, int]],
    weights: Sequence[float],
) -> list[Hit]: ...
