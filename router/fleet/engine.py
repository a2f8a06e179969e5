"""What is known of how one engine serves: a pod has one for each data-parallel rank. No I/O."""

from .outliers import Outcomes
from .progress import Progress


class Engine:
    def __init__(self) -> None:
        self.outcomes = Outcomes()
        self.progress = Progress()
        self.is_asleep = False
        # Of a pod with no `url`, whose publisher is the only sign of life.
        self.is_gone = False
        self.connected_at: float | None = None

    @property
    def is_present(self) -> bool:
        return not (self.is_asleep or self.is_gone)

    def problem(self, now: float) -> str | None:
        if self.is_gone:
            return "its publisher cannot be reached"
        if self.is_asleep:
            return "its engine is asleep"
        if self.progress.is_stalled:
            return "its engine has stalled: it takes requests, and gives no token"
        return self.outcomes.problem(now)
