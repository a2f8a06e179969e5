"""A request's OpenTelemetry spans. They have counts and names, and no prompt or error text."""

import time
from collections.abc import Iterable
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from .decisions import Decision

_OF_ROUTE = ("dp_rank", "reason", "predicted_tokens", "available_tokens")
_OF_REQUEST = (*_OF_ROUTE, "tenant", "pod", "prefill_pod", "cached_tokens", "delivered_tokens")


class Tracer:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("kvfold")

    def begin(
        self, decision: Decision, headers: Iterable[tuple[bytes, bytes]], path: str
    ) -> "RequestTrace":
        """Open the request's span, as a child of the one that its headers name."""
        parent = propagate.extract({k.decode("latin-1"): v.decode("latin-1") for k, v in headers})
        is_fixed = path and not path.startswith(("/v1/responses/", "/v1/models/"))
        name = f"{decision.method} {path}" if is_fixed else str(decision.method)
        span = self._tracer.start_span(name, parent, SpanKind.SERVER)
        decision.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return RequestTrace(self._tracer, span, trace.set_span_in_context(span, parent), decision)


class RequestTrace:
    """The request's span, and the one step within it that is under way."""

    def __init__(self, tracer: trace.Tracer, span: Span, context: Any, decision: Decision) -> None:
        self._tracer, self._span, self._context, self._decision = tracer, span, context, decision
        self._step: Span = trace.INVALID_SPAN
        self._step_began_ns = 0

    def enter(self, name: str, kind: SpanKind = SpanKind.INTERNAL) -> None:
        self._leave()
        self._step_began_ns = time.time_ns()
        self._step = self._tracer.start_span(name, self._context, kind)

    def end_rendering(self, source: str) -> None:
        self._step.set_attribute("kvfold.source", source)
        self._leave()

    def begin_attempt(self, pod: str, stage: str) -> dict[bytes, bytes]:
        """Return the headers that make the pod's own spans children of this attempt's."""
        self.enter("attempt", SpanKind.CLIENT)
        self._step.set_attributes({"kvfold.pod": pod, "kvfold.stage": stage} | self._own(_OF_ROUTE))
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(self._step, self._context))
        return {name.lower().encode(): value.encode() for name, value in headers.items()}

    def note_head(self, status: int, failure: str | None) -> None:
        if status:
            self._step.set_attribute("http.response.status_code", status)
        if failure:
            self._step.set_attribute("error.type", failure)
            self._step.set_status(StatusCode.ERROR)

    def end_attempt(self, first_token_at: float | None) -> None:
        """`first_token_at` is by the monotonic clock."""
        if first_token_at is not None:
            at_ns = time.time_ns() - int((time.monotonic() - first_token_at) * 1e9)
            within = trace.set_span_in_context(self._step)
            span = self._tracer.start_span("first token", within, start_time=self._step_began_ns)
            span.end(at_ns)
        decision = self._decision
        if decision.outcome() != decision.status:  # it failed after a sound head
            self.note_head(0, decision.error)
        self._leave()

    def end(self) -> None:
        self._leave()
        decision = self._decision
        standard = {
            "http.request.method": decision.method,
            "http.response.status_code": decision.status,
            "url.path": decision.path,
            "error.type": decision.error,
            "gen_ai.request.model": decision.requested_model,
            "gen_ai.response.model": decision.adapter or decision.model,
            "gen_ai.usage.input_tokens": decision.prompt_tokens,
            "gen_ai.usage.output_tokens": decision.output_tokens,
            "kvfold.request_id": decision.id,
        }
        self._span.set_attributes(_attributes(standard) | self._own(_OF_REQUEST))
        if (decision.outcome() or 0) >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def _own(self, names: Iterable[str]) -> dict[str, Any]:
        return _attributes({f"kvfold.{name}": getattr(self._decision, name) for name in names})

    def _leave(self) -> None:
        self._step.end()
        self._step = trace.INVALID_SPAN


def _attributes(values: dict[str, Any]) -> dict[str, Any]:
    """Those that are known. JSON can hold half a surrogate pair, which OTLP cannot."""
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
    }
