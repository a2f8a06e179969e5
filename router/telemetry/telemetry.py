"""Where a request leaves its traces: the dashboard, the metrics, the log and the recording."""

import itertools
import logging
import re
import secrets
import time
from collections.abc import Sequence

from starlette.types import Scope

from ...decoder.records import Image, Observed, QueryRecord, ResultRecord, Routed
from ...indexer import Prompt
from ...indexer.storage.recorder import Recorder
from ..engines.usage import Usage
from .decisions import Activity, Decision
from .metrics import Metrics

log = logging.getLogger("kvfold.requests")

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class Telemetry:
    def __init__(self, recorder: Recorder | None, *, logs_requests: bool) -> None:
        self.activity = Activity()
        self.metrics = Metrics()
        self.recorder = recorder
        self._logs_requests = logs_requests
        self._prefix = secrets.token_hex(4)
        self._numbers = itertools.count(1)

    def begin(self, scope: Scope) -> Decision:
        """Its id is the client's `x-request-id`, if that is fit for a log and a header."""
        headers = dict(scope["headers"])
        given, parent = headers.get(b"x-request-id"), headers.get(b"traceparent")
        trace = _TRACEPARENT.match(parent) if parent else None
        return Decision(
            given.decode() if given and _USABLE_ID.fullmatch(given) else self._new_id(),
            time.time(),
            trace[1].decode() if trace else None,
        )

    def conclude(self, decision: Decision, *, could_hit: bool) -> None:
        """Only a request that `could_hit`, and was served, counts towards hit rates."""
        self.activity.decisions.append(decision)
        self.metrics.count(decision)
        if could_hit and (decision.outcome() or 0) // 100 == 2:
            self.metrics.count_tokens(decision)
            self.activity.add_prediction(decision, now := time.time())
            self.activity.add_outcome(decision, now)
        if self._logs_requests:
            fields = {k: v for k, v in decision.describe().items() if k not in ("id", "t")}
            log.info("request", extra={"fields": _ids_of(decision) | fields})

    def record_queries(
        self, name: str, model: str, prompts: Sequence[Prompt], routed: Routed | None = None
    ) -> list[str]:
        """Their ids in the recording, which begin with `name`."""
        if not self.recorder:
            return []
        now, ids = time.time(), [f"{name}#{self._new_id()}" for _ in prompts]
        for query_id, (tokens, adapter, salt, mm) in zip(ids, prompts, strict=True):
            images = [Image(*image) for image in mm] or None
            query = QueryRecord(model, tokens, query_id, adapter, salt, images, None, routed, now)
            each = 36 if isinstance(tokens, list) else 4  # bytes
            self.recorder.add([query], each * len(tokens) + len(salt or ""))
        return ids

    def record_results(
        self, ids: list[str], decision: Decision, usage: Usage | None, cached: int | None
    ) -> None:
        """With no `usage`, the pod did not serve them."""
        assert self.recorder
        observed = None
        if decision.pod is not None and cached is not None:
            observed = {decision.pod: Observed(cached, None, decision.dp_rank)}
        length = usage.prompt_tokens if usage and len(ids) == 1 else None
        outcome = observed, length, usage is not None, decision.ttft_s, time.time()
        self.recorder.add([ResultRecord(query_id, *outcome) for query_id in ids])

    def _new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"


def warn(decision: Decision, message: str) -> None:
    log.warning("%s", message, extra={"fields": _ids_of(decision)})


def _ids_of(decision: Decision) -> dict[str, object]:
    return {"request_id": decision.id, "trace_id": decision.trace_id}
