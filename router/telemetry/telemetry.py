"""Where a finished request goes: to the dashboard, the metrics and the log."""

import itertools
import logging
import re
import secrets
import time
from typing import TYPE_CHECKING

from starlette.types import Scope

from ...config import Settings
from .decisions import Decision, DecisionLog
from .kept_prompts import KeptPrompts
from .metrics import RequestMetrics
from .token_classes import SeenPrompts

if TYPE_CHECKING:
    from .tracing import Tracer

log = logging.getLogger("kvfold.requests")

MAX_TEXT = 200  # characters of a client's that a record keeps
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
_NOT_LOGGED = ("id", "t", "number", "hypothetical")


class Telemetry:
    def __init__(self, settings: Settings, tracer: "Tracer | None" = None) -> None:
        self.tracer = tracer
        self.log = DecisionLog()
        self.metrics = RequestMetrics()
        self.seen = SeenPrompts()
        self.prompts = KeptPrompts()
        self._prefix = secrets.token_hex(4)
        self._numbers = itertools.count(1)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._logs_requests = settings.log_requests
        self.counts_usage = settings.log_requests or bool(settings.tenants)

    def begin(self, scope: Scope) -> Decision:
        """Open a request's record. Its id is the client's `x-request-id`, if that is printable."""
        headers = dict(scope["headers"])
        given, parent = headers.get(b"x-request-id"), headers.get(b"traceparent")
        trace = _TRACEPARENT.match(parent) if parent else None
        number = next(self._numbers)
        decision = self.log.open[number] = Decision(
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
        status = decision.outcome() or 0
        is_counted = could_hit and status // 100 == 2
        del self.log.open[decision.number]
        self.log.decisions.append(decision)
        self.metrics.count(decision, counts_tokens=is_counted)
        if is_counted:
            if (
                classes := self.log.add_served(decision, time.time())
            ) and decision.model is not None:
                self.metrics.count_classes(decision.model, classes)
        elif status >= 400:
            self.log.add_error(status, time.time())
        if self.counts_usage:
            self.metrics.usage.count(decision)
        if self._logs_requests:
            fields = {k: v for k, v in decision.describe().items() if k not in _NOT_LOGGED}
            log.info("request", extra={"fields": _ids_of(decision) | fields})

    def count_retry(self, kind: str) -> None:
        self.metrics.retries[kind] += 1


def warn(decision: Decision, message: str) -> None:
    log.warning("%s", message, extra={"fields": _ids_of(decision)})


def _ids_of(decision: Decision) -> dict[str, object]:
    return {"request_id": decision.id, "trace_id": decision.trace_id}
