"""The `Router` over a link: a worker's end, and then the main process's."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ...indexer import Prompt
from ..engines.failures import Failure
from ..routing.messages import Abort, Outcome, Route, RouteRequest
from ..routing.router import Router
from ..routing.scores import Scores
from . import plain
from .link import Link
from .plain import Plain

OUTPUT_S = 0.2  # how often the main process hears which engines send chunks; it checks each second


class RemoteRouter:
    """A `Routing`. Run `report_output` beside it."""

    def __init__(self, link: Link) -> None:
        self.on_abort: Callable[[Abort], None] = lambda _: None
        self._link = link
        # By the request's number, those with a chunk since the last report, and with progress.
        self._heard: dict[int, Route] = {}
        self._advanced: dict[int, Route] = {}
        link.handlers["abort"] = self._abort

    async def acquire(self, request: RouteRequest) -> Route:
        return plain.to_route(await self._link.ask("acquire", plain.of_request(request)))

    def begin(self, route: Route, status: int, *, is_success: bool) -> None:
        self._link.tell("begin", route.number, status, is_success)

    def note_output(self, route: Route, is_progress: bool) -> None:
        (self._advanced if is_progress else self._heard)[route.number] = route

    def first_token(self, route: Route) -> None:
        self._link.tell("first_token", route.number)

    def lose_sight(self, route: Route) -> None:
        self._link.tell("lose_sight", route.number)

    async def retry(self, route: Route, failure: Failure, *, can_resend: bool) -> float | None:
        pause_s: float | None = await self._link.ask("retry", route.number, *failure, can_resend)
        return pause_s

    def fail(self, route: Route, failure: Failure) -> None:
        self._link.tell("fail", route.number, *failure)

    def release(self, route: Route, outcome: Outcome) -> None:
        has_advanced = self._advanced.pop(route.number, None) is not None
        was_heard = self._heard.pop(route.number, None) is not None or has_advanced
        self._link.tell("release", route.number, plain.of_outcome(outcome), was_heard, has_advanced)

    def close(self, request: RouteRequest, *, was_answered: bool = True) -> None:
        self._link.tell("close", request.number, was_answered)

    async def needs_prefill_pod(self, request: RouteRequest) -> bool:
        return bool(await self._link.ask("needs_prefill_pod", plain.of_request(request)))

    async def score(
        self, model: str, prompts: Sequence[Prompt], context: int, *, explain: bool, blocks: bool
    ) -> Scores:
        options = {"explain": explain, "blocks": blocks}
        scores: Scores = await self._link.call("score", model, prompts, context, **options)
        return scores

    async def report_output(self) -> None:
        """One request of each engine stands for all, so the main process pays for no chunk."""
        while True:
            await asyncio.sleep(OUTPUT_S)
            for routes, is_progress in ((self._heard, False), (self._advanced, True)):
                by_engine = {(each.pod, each.dp_rank): each.number for each in routes.values()}
                routes.clear()
                if by_engine:
                    self._link.tell("output", list(by_engine.values()), is_progress)

    def _abort(self, number: int, kind: Any, cause: str, is_optional: bool) -> None:
        """After the request has taken its route, which may have come in the same batch."""
        abort = Abort(number, Failure(kind, cause), is_optional)
        asyncio.get_running_loop().call_soon(self.on_abort, abort)


class RouterService:
    """Serves one worker, and knows its requests, so that they can be freed if it dies."""

    def __init__(self, link: Link, router: Router) -> None:
        self._link, self._router = link, router
        self._requests: dict[int, RouteRequest] = {}  # these two, by number
        self._routes: dict[int, Route] = {}
        routes = self._routes
        link.handlers |= {
            "acquire": self._acquire,
            "begin": lambda n, status, is_ok: router.begin(routes[n], status, is_success=is_ok),
            "output": self._note_output,
            "first_token": lambda number: router.first_token(routes[number]),
            "lose_sight": lambda number: router.lose_sight(routes[number]),
            "retry": self._retry,
            "fail": lambda number, *failure: router.fail(routes[number], Failure(*failure)),
            "release": self._release,
            "close": self._close,
            "needs_prefill_pod": lambda request: router.needs_prefill_pod(self._take(request)),
            "score": router.score,
        }

    def abort(self, abort: Abort) -> None:
        """Pass it on, if the request is this worker's."""
        if abort.number in self._routes:
            self._link.tell("abort", abort.number, *abort.failure, abort.is_optional)

    def close(self) -> int:
        """Free the requests that are left, through no fault of their pods. Return how many."""
        left = list(self._requests)
        for number in left:
            self._close(number, False)
        return len(left)

    def _take(self, sent: Plain) -> RouteRequest:
        request = plain.to_request(sent)
        self._requests[request.number] = request
        return request

    def _acquire(self, sent: Plain) -> object:
        route = self._router.submit(request := self._take(sent))
        return self._give(route) if route else self._wait(request)

    async def _wait(self, request: RouteRequest) -> Plain:
        return self._give(await self._router.wait_for_route(request))

    def _give(self, route: Route) -> Plain:
        self._routes[route.number] = route
        return plain.of_costed(route)

    def _note_output(self, numbers: list[int], is_progress: bool) -> None:
        for number in numbers:
            self._router.note_output(self._routes[number], is_progress)

    def _retry(self, number: int, kind: Any, cause: str, can_resend: bool) -> object:
        return self._router.retry(self._routes[number], Failure(kind, cause), can_resend=can_resend)

    def _release(self, number: int, outcome: Plain, was_heard: bool, has_advanced: bool) -> None:
        route = self._routes.pop(number)
        if was_heard:
            self._router.note_output(route, has_advanced)
        self._router.release(route, plain.to_outcome(outcome))

    def _close(self, number: int, was_answered: bool) -> None:
        self._routes.pop(number, None)
        if request := self._requests.pop(number, None):
            self._router.close(request, was_answered=was_answered)
