"""Opens a request's record, and at its end has it counted and logged."""

import itertools
import logging
import re
import secrets
import time
from typing import TYPE_CHECKING, Protocol

from starlette.types import Scope

from ...config import Settings
from .decisions import Decision

if TYPE_CHECKING:
    from .tracing import Tracer

log = logging.getLogger("kvfold.requests")

MAX_TEXT = 200  # characters of a client's that a record keeps
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
_NOT_LOGGED = ("id", "t", "number", "hypothetical")


class Counting(Protocol):
    """`Counts`, which may be in another process."""

    open: dict[int, Decision]  # by number

    def add(self, decision: Decision, could_hit: bool) -> None: ...


class Telemetry:
    def __init__(
        self,
        settings: Settings,
        counts: Counting,
        tracer: "Tracer | None" = None,
        first_number: int = 1,
    ) -> None:
        self.tracer, self._counts = tracer, counts
        self._prefix = secrets.token_hex(4)
        self._numbers = itertools.count(first_number)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._logs_requests = settings.log_requests
        self.counts_usage = settings.counts_usage()

    def begin(self, scope: Scope) -> Decision:
        """Open a request's record. Its id is the client's `x-request-id`, if that is printable."""
        headers = dict(scope["headers"])
        given, parent = headers.get(b"x-request-id"), headers.get(b"traceparent")
        trace = _TRACEPARENT.match(parent) if parent else None
        number = next(self._numbers)
        decision = self._counts.open[number] = Decision(
            given.decode() if given and _USABLE_ID.fullmatch(given) else f"{self._prefix}-{number}",
            time.time(),
            trace[1].decode() if trace else None,
            method=scope["method"],
            path=scope["path"][:MAX_TEXT],
            number=number,
        )
        return decision

    def conclude(self, decision: Decision, *, could_hit: bool) -> None:
        """Count and log a finished request. Hit rates take it if it `could_hit` and was served."""
        self._counts.add(decision, could_hit)
        if self._logs_requests:
            fields = {k: v for k, v in decision.describe().items() if k not in _NOT_LOGGED}
            log.info("request", extra={"fields": {"request_id": decision.id} | fields})


def warn(request_id: str, trace_id: str | None, message: str) -> None:
    log.warning("%s", message, extra={"fields": {"request_id": request_id, "trace_id": trace_id}})
