"""What a report says. `--json` prints these structs, and docs/report.md explains their fields."""

from msgspec import Struct


class CurvePoint(Struct):
    cache_tokens: int
    hit_ratio: float
    without_replies: float  # the hit ratio of a cache that holds only prompts
    today: bool = False


class ReturnTime(Struct):
    """The tokens that were used again after at most so long, and longer than the entry before."""

    up_to_s: float | None  # None for the last, which has no bound
    tokens: int
    missed_tokens: int


class HotPrefix(Struct):
    id: int  # of its last block, as in the exported trace
    tokens: int
    requests: int


class Difference(Struct):
    """A place where prompts differ that are equal both before and after it."""

    position: int  # the number of equal tokens before it
    requests: int
    lost_tokens: int  # equal ones after it, which no cache could serve


class PodFindings(Struct):
    pod: str
    dp_rank: int
    model: str
    requests: int
    prompt_tokens: int
    hit: int
    cache_tokens: int
    is_full: bool  # it has evicted a block that it stored in the log, so that is its size
    mean_lifetime_s: float | None


class Stored(Struct):
    """Tokens that the pods computed and cached, by whether a pod had done so before."""

    first_time: int = 0
    same_pod: int = 0
    other_pod: int = 0

    def total(self) -> int:
        return self.first_time + self.same_pod + self.other_pod


class Findings(Struct, kw_only=True):
    """What only prompts can tell is None or empty for a log of events alone."""

    requests: int
    prompt_tokens: int | None = None
    hit: int | None = None
    first_sight: int | None = None
    elsewhere: int | None = None
    evicted: int | None = None
    hit_ratio: float | None = None
    not_yet_stored: int | None = None  # of `evicted`
    reported_requests: int  # whose hit is the engine's own count
    hypothetical_requests: int  # whose pod is assumed to be the best one
    start: float
    duration_s: float
    cache_tokens: int
    is_full: bool
    curve: list[CurvePoint] = []
    return_times: list[ReturnTime]
    hottest_prefixes: list[HotPrefix] = []
    differences: list[Difference] = []
    stored: Stored
    pods: list[PodFindings]
    notes: list[str] = []
    advice: list[str] = []

    @property
    def shows_hits(self) -> bool:
        """Whether it has requests, and either the engines' counts or events to predict from."""
        return bool(self.requests and (self.reported_requests or self.cache_tokens))

    def point_at(self, cache_tokens: int) -> CurvePoint:
        """Return the first point of the curve that has at least that size, or else its last."""
        larger = (point for point in self.curve if point.cache_tokens >= cache_tokens)
        return next(larger, self.curve[-1])
