"""A report's closing sentences: where the hit rate stands, and the two largest ways to raise it."""

from collections.abc import Iterator

from .findings import Findings
from .wording import counted

WORTH_SAYING = 0.01  # of the tokens

_Remedy = tuple[float, str]  # the share of the tokens that it concerns, and its sentence


def advice(found: Findings, *, has_evicted: bool) -> list[str]:
    if not found.prompt_tokens:
        return _from_events(found, has_evicted)
    hit, new, elsewhere, evicted = (
        (count or 0) / found.prompt_tokens
        for count in (found.hit, found.first_sight, found.elsewhere, found.evicted)
    )
    rate = f"is {hit:.1%}, and" if found.shows_hits else "is not in this log, but"
    standing = (
        f"The hit rate {rate} no cache could take it past {1 - new:.1%}, because"
        f" {new:.1%} of the prompt tokens were seen for the first time."
    )
    remedies = sorted(_remedies(found, found.prompt_tokens, has_evicted), reverse=True)
    largest = [sentence for share, sentence in remedies if share >= WORTH_SAYING][:2]
    enough = (
        f"Routing loses {elsewhere:.1%} of the tokens and eviction {evicted:.1%}, so more cache or"
        " more pods would hardly raise it."
    )
    return [standing, *(largest or [enough, *_spare_cache(found)])]


def _spare_cache(found: Findings) -> Iterator[str]:
    least = (found.hit_ratio or 0) - WORTH_SAYING
    point = next((each for each in found.curve if each.hit_ratio >= least), None)
    if point and least > 0 and 2 * point.cache_tokens <= found.cache_tokens:
        yield (
            f"One pooled cache of {point.cache_tokens:,} tokens would hit {point.hit_ratio:.1%},"
            f" and the pods have at least {found.cache_tokens:,}."
        )


def _remedies(found: Findings, total: int, has_evicted: bool) -> Iterator[_Remedy]:
    if found.cache_tokens:
        yield from _for_misses(found, total, has_evicted)
    else:
        share = (found.evicted or 0) / total
        missed = " and missed" if found.shows_hits else ""
        unknown = (
            f"For {share:.1%} of the tokens, the prefix was seen before{missed}: to learn what"
            " routing and eviction each lose, record again with the pods' KV events."
        )
        yield share, unknown
    for place in found.differences[:1]:
        share = place.lost_tokens / total
        early = (
            f"In {counted(place.requests, 'prompt')}, a few tokens differ after the first"
            f" {place.position:,} and cost the equal text that follows, at least {share:.1%} of all"
            " tokens: look there for a timestamp or an id, and move it to the end."
        )
        yield share, early


def _for_misses(found: Findings, total: int, has_evicted: bool) -> Iterator[_Remedy]:
    share = (found.elsewhere or 0) / total
    routing = (
        f"For {share:.1%} of the tokens, another pod had the prefix when the request was routed:"
        " route by prefix, and if you do already, add pods or a shared cache tier, so that busy"
        " pods give up fewer hits."
    )
    yield share, routing
    share = (found.not_yet_stored or 0) / total
    too_soon = (
        f"For {share:.1%} of the tokens, an earlier request had the prefix but no pod had announced"
        " it yet: more cache will not help, but letting one such request start before the others"
        " will."
    )
    yield share, too_soon
    share = (found.evicted or 0) / total - share
    if has_evicted:
        yield share, f"Eviction loses {share:.1%} of the tokens{_what_cache_buys(found)}"
        return
    not_by_eviction = (
        f"For {share:.1%} of the tokens, the prefix was seen before and missed, yet the log shows"
        " no eviction: before adding cache, look for restarts, cache resets, pods with no events,"
        " and sliding-window or mamba layers."
    )
    yield share, not_by_eviction


def _what_cache_buys(found: Findings) -> str:
    size, most = found.cache_tokens, found.curve[-1].hit_ratio
    today, twice = found.point_at(size).hit_ratio, found.point_at(2 * size).hit_ratio
    if most - today < WORTH_SAYING:
        return (
            f", although one pooled cache of today's {size:,} tokens would hit {today:.1%}: the"
            " pods spend room on copies, replies or other cache groups, so more cache on each pod"
            " or a shared tier would win it back."
        )
    pooled = f": one pooled cache would hit {today:.1%} at today's {size:,} tokens"
    if twice - today >= (most - today) / 3:
        return f"{pooled} and {twice:.1%} at twice that, so add cache, pods or a CPU tier."
    half = next(point for point in found.curve if point.hit_ratio >= (today + most) / 2)
    return (
        f"{pooled} and only {twice:.1%} at twice that, and needs {half.cache_tokens:,} for"
        f" {half.hit_ratio:.1%}, which is a size for a CPU tier."
    )


def _from_events(found: Findings, has_evicted: bool) -> list[str]:
    record = (
        "For the hit rate and what more cache would buy, send the traffic through"
        " `kvfold serve --record`."
    )
    if not (total := found.stored.total()):
        return ["The pods stored no block whose prefix the log shows.", record]
    remedy = "which more cache would save" if has_evicted else "though the log shows no eviction"
    return [
        f"Of the {total:,} tokens that the pods computed and cached,"
        f" {found.stored.same_pod / total:.1%} had been computed on the same pod before, {remedy}.",
        f"Another {found.stored.other_pod / total:.1%} had last been computed on another pod, which"
        " routing by prefix or a shared cache tier could save.",
        record,
    ]
