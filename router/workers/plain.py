"""The structs of every request as plain tuples, and back. `marshal` takes no other classes."""

from array import array
from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple, replace

from ...indexer import Prompt
from ..engines.usage import Usage
from ..fleet.response_owners import Owner
from ..routing.messages import Outcome, Route, RouteRequest
from ..scheduling.costs import Cost
from ..telemetry.decisions import Decision

Plain = tuple[Any, ...]
_new = tuple.__new__  # makes a named tuple with no Python code


def of_prompts(prompts: Sequence[Prompt]) -> list[Plain]:
    return [
        # `marshal` writes an array as its bytes.
        (ids if type(ids) is array else array("I", ids), adapter, salt, mm and [*map(tuple, mm)])
        for ids, adapter, salt, mm in prompts
    ]


def to_prompts(plain: Sequence[Any]) -> list[Prompt]:
    return [
        _new(Prompt, (array("I", ids), adapter, salt, media)) for ids, adapter, salt, media in plain
    ]


def of_request(request: RouteRequest) -> Plain:
    owner = request.owner and tuple(request.owner)
    return astuple(replace(request, prompts=of_prompts(request.prompts), owner=owner))


def to_request(plain: Plain) -> RouteRequest:
    request = RouteRequest(*plain)
    request.prompts = to_prompts(request.prompts)
    if request.owner:
        request.owner = Owner(*request.owner)
    return request


def of_costed(struct: Route | Decision) -> Plain:
    return astuple(replace(struct, cost=struct.cost and tuple(struct.cost)))


def to_route(plain: Plain) -> Route:
    route = Route(*plain)
    route.cost = _new(Cost, route.cost)
    return route


def to_decision(plain: Plain) -> Decision:
    decision = Decision(*plain)
    if decision.cost:
        decision.cost = _new(Cost, decision.cost)
    return decision


def of_outcome(outcome: Outcome) -> Plain:
    return astuple(replace(outcome, usage=outcome.usage and tuple(outcome.usage)))


def to_outcome(plain: Plain) -> Outcome:
    outcome = Outcome(*plain)
    if outcome.usage:
        outcome.usage = _new(Usage, outcome.usage)
    return outcome
