"""Whether a pod is up, going by its health checks. No I/O and no clock."""

from collections.abc import Callable

MISSED_PROBES_TO_MARK_DOWN = 2  # a busy pod may miss one
MISSED_PROBES_TO_ABORT = 3  # unanswered, with no byte of any reply between them


class Health:
    def __init__(self, *, is_up: bool, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when `is_up` changes."""
        self.is_up = is_up
        self.was_heard = False  # a reply's byte has come since the last probe
        self.aborts: set[Callable[[], None]] = set()  # one for each request that is open there
        self._passes, self._is_ready = is_up, True
        self._missed = 0
        self._unanswered = 0
        self._on_change = on_change

    def set_up(self, passes: bool) -> None:
        self._passes = passes
        if (is_up := passes and self._is_ready) != self.is_up:
            self.is_up = is_up
            self._on_change()

    def set_ready(self, is_ready: bool) -> None:
        """An unready pod is not up, whatever its health checks say."""
        self._is_ready = is_ready
        self.set_up(self._passes)

    def needs_probe(self) -> bool:
        """Whether its next health check should come at once, out of turn."""
        return bool(self.aborts) or (self.is_up and self._missed > 0)

    def probe_passed(self) -> None:
        self.set_up(True)
        self.was_heard = False
        self._missed = self._unanswered = 0

    def probe_failed(self) -> None:
        """Count a failed check. Open requests stay, as a pod that shuts down may finish them."""
        self._missed += 1
        self.set_up(self._passes and self._missed < MISSED_PROBES_TO_MARK_DOWN)

    def probe_timed_out(self) -> None:
        """Count an unanswered check, unless the pod still sends replies and so is only slow."""
        if self.was_heard:
            self.was_heard, self._unanswered = False, 0
            return
        self.probe_failed()
        self._unanswered += 1
        if self._unanswered >= MISSED_PROBES_TO_ABORT:
            for abort in list(self.aborts):
                abort()
