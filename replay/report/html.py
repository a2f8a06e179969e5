"""A report as one HTML file, with no script and nothing to fetch."""

import math
from importlib.resources import files
from typing import Any

import jinja2

from ..log.times import describe_span
from . import wording
from .findings import Findings

MAX_TICKS = 5
DECADES = 3  # at most, that the plot shows below today's size


def as_html(found: Findings) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"n": "{:,}".format, "percent": "{:.1%}".format, "span": describe_span}
    template = (files(__package__) / "report.html").read_text("utf-8")
    return environment.from_string(template).render(
        found=found,
        scope=wording.scope(found),
        shares=wording.shares(found),
        returns=list(wording.return_times(found)),
        plot=_plot(found) if found.curve else None,
    )


def _plot(found: Findings) -> dict[str, Any]:
    """Return the curve's geometry in percent, from the top left. Sizes are on a log scale."""
    today = found.cache_tokens
    points = [each for each in found.curve if each.cache_tokens * 10**DECADES >= today]
    low, high = math.log10(points[0].cache_tokens), math.log10(points[-1].cache_tokens)

    def x(tokens: float) -> float:
        return round(100 * (math.log10(tokens) - low) / (high - low), 2)

    def y(ratio: float) -> float:
        return round(100 * (1 - ratio), 2)

    ticks = [10**power for power in range(math.ceil(low), math.floor(high) + 1)]
    ticks = ticks[:: math.ceil(len(ticks) / MAX_TICKS) or 1]
    sizes = {"Today": today, "Twice that": 2 * today} if today else {}
    return {
        "line": " ".join(f"{x(each.cache_tokens)},{y(each.hit_ratio)}" for each in points),
        "ticks": [(x(tokens), wording.size(tokens)) for tokens in ticks],
        "today": today and (x(today), y(found.point_at(today).hit_ratio), y(found.hit_ratio or 0)),
        "rows": [(name, found.point_at(size)) for name, size in sizes.items()],
    }
