"""The write budget, which spares the drive: a token bucket in bytes. No I/O and no clock."""

DAY_S = 86_400


class WriteBudget:
    def __init__(self, per_day: int, burst: int, start: int) -> None:
        self._per_s, self._burst = per_day / DAY_S, min(burst, per_day)
        self.left = float(min(start, self._burst))  # below 0 after a write that was more than left
        self._at: float | None = None

    def refill(self, now: float) -> None:
        passed = 0.0 if self._at is None else now - self._at
        self.left, self._at = min(self._burst, self.left + passed * self._per_s), now
