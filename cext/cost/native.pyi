from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Final, final

from .load import Prefill, TargetLoad
from .prefixes import PrefixCounts, Prefixes
from .terms import Cost

_FindHits = Callable[[str, Any], Iterable[Any]]

@final
class Costs:
    targets: Final[tuple[Any, ...]]
    def terms(self, place: int) -> Cost: ...
    def cheapest(self, planned: dict[Any, float] | None = None) -> int: ...
    def best(self, usable: Container[Any]) -> int | None: ...
    def ranked(self, *, only_hits: bool = False) -> list[int]: ...

@final
class HitSum:
    hit_tokens: Final[int]
    in_pool: Final[int]
    by_medium: Final[dict[str, int]]
    score: Final[float]
    def __init__(self, *hits: Any) -> None: ...

@final
class Candidate:
    target: Final[Any]
    hit_tokens: Final[int]
    cost: Final[Cost]

class Lookup:
    prompts: Final[Sequence[Any]]
    prompt_tokens: Final[int]
    longest_hit: Final[int]
    conversation: Final[bytes | None]
    prefixes: Final[Prefixes]
    hits: Final[dict[Any, HitSum]]  # or the index's own hits, which have the same fields
    may_pull: bool
    timed: dict[Any, Any] | None
    sources: dict[Any, str] | None
    def __init__(
        self, prompts: Sequence[Any], guessed_tokens: int = 0, conversation: bytes | None = None
    ) -> None: ...
    def update(self, find_hits: _FindHits, targets: Sequence[TargetLoad]) -> None: ...
    def pull_from(self, target: TargetLoad) -> str | None: ...
    def hit_tokens(self, target: TargetLoad) -> int: ...
    def gpu_hit_tokens(self, target: TargetLoad) -> int: ...
    def candidate(self, costs: Costs, place: int) -> Candidate: ...

class QueuedRequest(Lookup):
    priority: Final[int]
    streams: bool
    may_wait: bool
    claim: Any
    assigned: Final[Candidate | None]
    gpu_hit: Final[int]
    prefill: Final[Prefill | None]
    is_prefilling: Final[bool]
    queued_s: float
    due_at: Final[float]
    recost_at: float
    order: Final[tuple[int, float]]
    overload_order: Final[tuple[int, float]]
    target_count: Final[int]
    def __init__(
        self,
        prompts: Sequence[Any],
        targets: Callable[[], Iterable[TargetLoad]],
        guessed_tokens: int = 0,
        conversation: bytes | None = None,
        priority: int = 0,
        streams: bool = False,
        may_wait: bool = True,
    ) -> None: ...
    def cached_so_far(self, find_hits: _FindHits) -> int: ...
    def may_go(self, planned: dict[Any, float], now: float) -> bool: ...
    def add_to(self, planned: dict[Any, float]) -> None: ...
    def advance(self, left: float, now: float, timed: bool) -> None: ...

class Planner:
    queue: Final[dict[QueuedRequest, None]]
    unfinished: Final[PrefixCounts]
    find_hits: Final[_FindHits]
    shares: Any
    max_wait_s: float
    planned: dict[Any, float]
    def __init__(
        self,
        constants: object,
        find_hits: _FindHits,
        shares: object,
        remember: Callable[[bytes, Any], None],
    ) -> None: ...
    def score(self, lookup: Lookup, targets: Iterable[TargetLoad], now: float = 0) -> Costs: ...
    def admit(self, request: QueuedRequest, now: float) -> bool: ...
    def plan(self, request: QueuedRequest, planned: dict[Any, float], now: float) -> bool: ...
    def first_token(self, request: QueuedRequest, now: float) -> None: ...
    def finish(self, request: QueuedRequest, now: float) -> None: ...
    def is_overloaded(self, target_count: int) -> bool: ...
