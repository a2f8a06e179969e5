"""A report for the terminal."""

import textwrap
from collections.abc import Iterator

from ..log.times import describe_span
from . import wording
from .findings import Findings

WIDTH = 100
MULTIPLES = (0.25, 0.5, 1, 2, 4)  # of today's size
LISTED_PREFIXES = 5


def as_text(found: Findings) -> Iterator[str]:
    """Yield the lines. They may hold the log's names, which the caller must make printable."""
    yield wording.scope(found)
    for section in (_shares, _curve, _return_times, _hottest, _differences, _pods):
        title, *rows = section(found)
        if rows:
            yield from ("", title, *(f"  {row}" for row in rows))
    for sentences in (found.notes, found.advice):
        if sentences:
            yield from ("", *textwrap.wrap(" ".join(sentences), WIDTH, break_on_hyphens=False))


def _shares(found: Findings) -> Iterator[str]:
    yield "Prompt tokens" if found.requests else "Tokens that the pods computed and cached"
    for share in wording.shares(found):
        yield f"{share.name:<12}{share.ratio:>7.1%}{share.tokens:>16,}   {share.meaning}"


def _curve(found: Findings) -> Iterator[str]:
    yield "Hit rate of one pooled cache"
    if found.curve:
        sizes = [round(found.cache_tokens * each) for each in MULTIPLES if found.cache_tokens]
        points = [*map(found.point_at, sizes)] or found.curve[::8]
        points.append(found.point_at(2**63))
        for point in {each.cache_tokens: each for each in points}.values():
            mark = "   today" if point.today else "   at most" if point is points[-1] else ""
            yield f"{point.cache_tokens:>14,} tokens{point.hit_ratio:>8.1%}{mark}"


def _return_times(found: Findings) -> Iterator[str]:
    yield f"Time until a prefix {'comes back' if found.requests else 'is computed again'}"
    total = sum(each.tokens for each in found.return_times)
    for label, each in wording.return_times(found):
        if each.tokens:
            missed = f", of which {each.missed_tokens / each.tokens:.1%} missed" * bool(found.curve)
            yield f"{label:<17}{each.tokens / total:>7.1%} of the repeated tokens{missed}"


def _hottest(found: Findings) -> Iterator[str]:
    yield "Hottest prefixes"
    for each in found.hottest_prefixes[:LISTED_PREFIXES]:
        yield f"id {each.id:<11}{each.tokens:>9,} tokens{each.requests:>11,} requests"


def _differences(found: Findings) -> Iterator[str]:
    yield "Where nearly equal prompts first differ"
    for each in found.differences:
        cost = f"{wording.counted(each.requests, 'prompt')} lost {each.lost_tokens:,} equal tokens"
        yield f"after {each.position:,} tokens: {cost}"


def _pods(found: Findings) -> Iterator[str]:
    yield "Pods"
    for pod in found.pods:
        facts = [wording.counted(pod.requests, "request")] * bool(found.requests)
        if pod.prompt_tokens:
            facts.append(f"hit rate {pod.hit / pod.prompt_tokens:.1%}")
        size = f"a cache of {'' if pod.is_full else 'at least '}{pod.cache_tokens:,} tokens"
        facts.append(size if pod.cache_tokens else "no stored blocks")
        if pod.mean_lifetime_s:
            facts.append(f"blocks stay {describe_span(pod.mean_lifetime_s)}")
        yield f"{pod.pod}{f' rank {pod.dp_rank}' * bool(pod.dp_rank)}: {', '.join(facts)}"
