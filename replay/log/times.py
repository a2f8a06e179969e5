"""Times in a log, as people type and read them."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from ...config import ConfigError
from ...decoder.records import BatchRecord, QueryRecord, Record

EPOCH_S = 1e9  # a time past this is a date
_UNITS_S = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_Placed = tuple[str, Record]


class Moment(NamedTuple):
    seconds: float
    is_relative: bool = False  # to the log's first time


def parse_moment(text: str) -> Moment:
    if span := re.fullmatch(r"(\+?)(\d*\.?\d+)([smhd]?)", text.strip()):
        return Moment(float(span[2]) * _UNITS_S[span[3] or "s"], bool(span[1] or span[3]))
    for parse in (float, lambda text: datetime.fromisoformat(text).timestamp()):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(seconds := parse(text.strip())):
                return Moment(seconds)
    raise ConfigError(
        f"--until: {text!r} is not a time; give a `t` of the log, a span from its start such as "
        "+5m, or a date such as 2030-01-31T14:05"
    )


def up_to(moment: Moment, logs: Iterable[Iterable[_Placed]]) -> Iterator[_Placed]:
    """Of each log, the records before the first that is later."""
    began_at_zero = False
    for placed in logs:
        for place, record in placed:
            if record.t and moment.is_relative:
                start = 0 if began_at_zero and record.t < EPOCH_S else record.t
                moment = Moment(start + moment.seconds)
            if record.t and record.t > moment.seconds:
                break
            began_at_zero |= not record.t and isinstance(record, BatchRecord | QueryRecord)
            yield place, record


def describe_moment(t: float) -> str:
    if not EPOCH_S < t < 100 * EPOCH_S:
        return f"t={t:.3f}"
    return datetime.fromtimestamp(t).astimezone().isoformat(timespec="milliseconds")


def describe_span(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS_S.items() if seconds >= 2 * size), "s")
    return f"{seconds / _UNITS_S[unit]:.3g} {unit.replace('m', 'min')}"
