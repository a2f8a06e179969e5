"""What a replay found, as text."""

from collections.abc import Iterator

from ...decoder import Medium
from .player import Player
from .publishers import Rank
from .times import describe_moment, describe_span


def summary(player: Player) -> Iterator[str]:
    counts, publishers = player.counts, player.publishers
    until = f", up to {describe_moment(player.now)}" if player.now else ""
    yield f"{counts['batches'] - publishers.repeats()} batches, {counts['queries']} queries{until}"
    for ranks in publishers.seen.values():
        for dp_rank in sorted(ranks):
            yield from _of_rank(ranks[dp_rank])
    for name, sequencer in publishers.tiers.items():
        blocks = sum(map(sequencer.cache.blocks, {pod.model for pod in publishers.pods.values()}))
        totals = publishers.tier_totals[name].counts()
        faults = f"{totals['gaps']} gaps, {totals['restarts']} restarts"
        yield f"tier {name!r}: {blocks} blocks, {faults}"
    if tokens := counts["prompt_tokens"]:
        hits, weighted = counts["hit_tokens"] / tokens, player.weighted_tokens / tokens
        yield f"the best pod had {hits:.1%} of {tokens} prompt tokens; {weighted:.1%} weighted"
    if (tally := player.tally).answers:
        wrong = f"{tally.over} over, {tally.under} under"
        yield f"{tally.exact} of {tally.answers} answers exact, {wrong}"
    if counts["routed"]:
        yield f"{counts['as_live']} of {counts['routed']} predictions as given live"
    if counts["unmatched_results"]:
        yield f"{counts['unmatched_results']} results had no recent query to compare"
    if loss := player.last_loss:
        last = f"last at {describe_moment(loss.t)}: {loss.cause}"
        yield f"the recorder lost records {counts['losses']} times, {last}"


def _of_rank(rank: Rank) -> Iterator[str]:
    cache, totals, counts = rank.sequencer.cache, rank.totals, rank.totals.counts()
    faults = ("gaps", "malformed_batches", "restarts")
    yield (
        f"pod {cache.name!r} rank {cache.dp_rank}{'' if totals.is_attached else ' (removed)'}: "
        f"{totals.batches} batches, "
        + ", ".join(f"{counts[fault]} {fault.replace('_', ' ')}" for fault in faults)
    )
    yield f"  {counts['stored_blocks']} blocks stored, {counts['removed_blocks']} removed"
    kinds = {group.idx: f" ({group.kind})" for group in cache.groups if group.kind}
    for medium, lifetime in zip(Medium, totals.lifetimes.means(), strict=True):
        groups = cache.blocks_by_group.get(medium, {})
        cached = ", ".join(f"{n} in group {idx}{kinds.get(idx, '')}" for idx, n in groups.items())
        stay = "" if lifetime is None else f"; mean lifetime {describe_span(lifetime)}"
        if cached or stay:
            yield f"  {medium} blocks: {cached or 'none'}{stay}"
    if (tally := rank.tally).answers:
        tokens = f"predicted {tally.predicted_tokens} tokens, observed {tally.observed_tokens}"
        yield f"  {tokens}: {tally.exact} exact, {tally.over} over, {tally.under} under"
