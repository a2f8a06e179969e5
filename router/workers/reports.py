"""What only a worker knows, and the sum of that over all workers."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import msgspec

from ..rendering.renderer import RenderingStatus


class Report(msgspec.Struct):
    rendering: RenderingStatus
    not_ready: str | None
    buffered_bytes: int
    cpu_s: float


class WorkersStatus(msgspec.Struct):
    """docs/api.md has the fields."""

    wanted: int
    pids: list[int]  # of those that serve
    replaced: int
    buffered_bytes: int
    cpu_s: float


def summed(statuses: Iterable[RenderingStatus]) -> RenderingStatus:
    return RenderingStatus(**reduce(_plus, map(msgspec.structs.asdict, statuses)))


def counts_of(status: RenderingStatus) -> RenderingStatus:
    """What still holds of a worker that has ended. Counters must not fall."""
    return msgspec.structs.replace(status, turn_cache=status.turn_cache | {"bytes": 0}, degraded={})


def _plus(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return {**one, **other, **{key: _plus(one[key], other[key]) for key in one if key in other}}
    if isinstance(one, list):
        return one + [each for each in other if each not in one]
    return one + other
