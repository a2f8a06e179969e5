from typing import Any, final

from .prefixes import PrefixCounts, Prefixes

def work(cached: float, length: float, attention_tokens: int) -> float: ...

@final
class Prefill:
    @property
    def work(self) -> float: ...

class TargetLoad:
    name: str
    dp_rank: int
    model: str
    cache: Any
    tier: Any
    in_flight: int
    context_tokens: int
    shared_requests: int
    prefixes: PrefixCounts
    prefills: list[Prefill]
    last_assigned: int
    speed: float
    @property
    def is_timed(self) -> bool: ...
    def __init__(
        self, name: str, dp_rank: int, model: str, cache: Any, constants: object
    ) -> None: ...
    def backlog(self, now: float) -> float: ...
    def share(self, requests: int, tokens: float, backlog: float) -> None: ...
    def add_to_cache(self, tokens: float, now: float) -> None: ...
    def start(
        self, prefixes: Prefixes, tokens: int, work: float, now: float, is_watched: bool
    ) -> Prefill: ...
    def advance(self, prefill: Prefill, left: float, now: float, timed: bool) -> None: ...
    def end(self, prefixes: Prefixes, tokens: int, now: float) -> None: ...
    def observe(self, load: Any, good_until: float) -> None: ...
