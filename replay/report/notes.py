"""What a reader must know in order to trust a report's figures."""

from collections import Counter
from collections.abc import Iterator

from ..log.requests import Requests
from .findings import Findings


def notes(found: Findings, requests: Requests) -> list[str]:
    about = _of_requests(found, requests) if found.requests else _of_events_alone(requests)
    return [*about, *_of_the_log(found, requests)]


def _of_events_alone(requests: Requests) -> Iterator[str]:
    yield (
        "This log has no served request, and a hit leaves no event. So it cannot tell the hit rate,"
        " the four classes, what more cache would buy, the hot prefixes or where prompts differ."
    )
    if requests.stores.history.has_forgotten:
        yield "To bound the memory, old blocks were forgotten, and count as new when stored again."
    if requests.stores.has_begun_again:
        yield "The log has several recordings. Blocks of an earlier one count as new in the next."
    if _loads_blocks(requests):
        yield "Blocks that a pod loaded from CPU memory or storage count as computed again."


def _loads_blocks(requests: Requests) -> bool:
    media = {medium for rank in requests.ranks() for medium in rank.sequencer.cache.blocks}
    return bool(media - {"GPU"} or requests.player.publishers.tier_totals)


def _of_requests(found: Findings, requests: Requests) -> Iterator[str]:
    if requests.takes_scores:
        yield "The gateway only gave scores. Each counts as a request that went to the best pod."
    elif found.hypothetical_requests:
        yield (
            f"The log does not say which pod served {found.hypothetical_requests:,} of"
            f" {found.requests:,} requests, so the best pod is assumed."
        )
    if not found.shows_hits:
        yield "The engines reported no hits, so every repeated token counts as evicted."
    elif predicted := found.requests - found.reported_requests:
        yield (
            f"The engines reported no hit for {predicted:,} of {found.requests:,} requests, so"
            " kvfold's prediction stands in for it."
        )
    if not found.cache_tokens:
        yield "The log has no stored blocks, so it cannot tell what the pods had cached."
    elif not found.is_full:
        yield "Not every pod was seen to fill its cache, so today's size is a lower bound."
    unseen = [pod for pod in found.pods if pod.requests and not pod.cache_tokens]
    if unseen and found.cache_tokens:
        yield (
            f"Pods that served requests and show no stored block: {len(unseen):,}. What only they"
            " had counts as evicted for the others."
        )
    if requests.stores.has_other_block_sizes:
        yield "A model's pods differ in block size. Prompts are compared in the first pod's blocks."
    if _loads_blocks(requests):
        yield "Hits include those from CPU memory or storage, but today's size is the GPUs' alone."
    if len(models := {rank.target.model for rank in requests.ranks()}) > 1:
        yield f"The curve pools {len(models)} models, which share no cache. --model picks one."
    if requests.history.has_forgotten or requests.stores.history.has_forgotten:
        yield (
            "To bound the memory, only recent traffic was remembered. A prefix that came back after"
            f" more than {requests.remembered_tokens():,} other tokens may count as first sight."
        )


def _of_the_log(found: Findings, requests: Requests) -> Iterator[str]:
    for reason, what in (
        ("not_served", "Attempts that no pod served"),
        ("scores", "Prompts that were only scored"),
        ("other_models", "Requests for other models"),
    ):
        if count := requests.left_out[reason]:
            yield f"{what} are left out: {count:,}."
    if losses := requests.player.counts["losses"]:
        yield f"The recorder lost records, so part of the traffic is missing. Holes: {losses:,}."
    if requests.player.counts["older_recordings"]:
        yield (
            "The recordings overlap or are out of order, which distorts these figures. Give each"
            " once, the oldest first."
        )
    faults = sum((rank.totals.counts() for rank in requests.ranks()), Counter[str]())
    if count := faults["gaps"] + faults["restarts"]:
        yield (
            f"Gaps in the pods' events, and restarts: {count:,}. What the pods had cached then"
            " counts as evicted."
        )
