from typing import Any, final

def work(cached: float, length: int) -> float: ...

@final
class Prefill:
    @property
    def work(self) -> float: ...

@final
class Target:
    name: str
    dp_rank: int
    model: str
    cache: Any
    owner: Any
    in_flight: int
    prefixes: dict[int, int]
    last_booking: int
    speed: float
    def __init__(
        self, name: str, dp_rank: int, model: str, cache: Any = None, owner: Any = None
    ) -> None: ...
    def watched_backlog(self, now: float) -> float: ...
    def start(self, tokens: int, work: float, now: float, *, is_watched: bool) -> Prefill: ...
    def advance(self, prefill: Prefill, left: float, now: float, *, timed: bool) -> None: ...
    def end(self, tokens: int) -> None: ...
    def observe(self, load: Any, good_until: float) -> None: ...
