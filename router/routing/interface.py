"""What a request's code may ask of the `Router`, which may be in another process.

A request calls `acquire` and `release` once for each attempt, and `close` at its end. Only the
coroutines wait for an answer.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from ...indexer import Prompt
from ..engines.failures import Failure
from .messages import Abort, Outcome, Route, RouteRequest
from .scores import Scores


class Routing(Protocol):
    on_abort: Callable[[Abort], None]

    async def acquire(self, request: RouteRequest) -> Route:
        """Wait for the cheapest pod, and count the request as its load. Raises `ApiError`."""

    def begin(self, route: Route, status: int, *, is_success: bool) -> None:
        """This attempt's response is the one that the client gets.

        Only a 404, or a route that `settles_failures`, needs this.
        """

    def note_output(self, route: Route, is_progress: bool) -> None:
        """The pod has sent part of the response, and so is not frozen."""

    def first_token(self, route: Route) -> None: ...

    def lose_sight(self, route: Route) -> None:
        """Nothing more of the response will be seen, so its silence says nothing of the pod."""

    async def retry(self, route: Route, failure: Failure, *, can_resend: bool) -> float | None:
        """Count a failure that the client has not seen. Return the pause before any retry."""

    def fail(self, route: Route, failure: Failure) -> None:
        """Count a failure after which no other pod can be tried."""

    def release(self, route: Route, outcome: Outcome) -> None:
        """Update the pod's health, check the prediction, and free the attempt's load."""

    def close(self, request: RouteRequest, *, was_answered: bool = True) -> None:
        """Forget the request, and free whatever it still has."""

    async def needs_prefill_pod(self, request: RouteRequest) -> bool:
        """Whether the pod that would serve the request whole has much to compute."""

    async def score(
        self, model: str, prompts: Sequence[Prompt], context: int, *, explain: bool, blocks: bool
    ) -> Scores:
        """Rank the model's pods for a request that takes `context` tokens. No load is counted."""
