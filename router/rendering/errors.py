"""The error that says why a request's token ids are not known."""

from typing import Literal

FallbackReason = Literal[
    "disagrees",
    "internal",
    "invalid",
    "multimodal",
    "no_template",
    "no_tokenizer",
    "previous_response",
    "slow",
    "template_failed",
    "too_large",
    "unsupported",
]


class RenderError(Exception):
    """A request's token ids cannot be known here. The message never quotes the request."""

    def __init__(self, reason: FallbackReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason  # fit for a metric's label


def too_slow_for_loop() -> RenderError:
    return RenderError("slow", "it is too much work for the event loop")
