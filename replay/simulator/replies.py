"""Finds the request whose reply a prompt repeats. No log has a reply's own tokens."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ...cext.index.reuse import BlockHistory
from ..log.requests import REMEMBERED_BLOCKS
from .pod_model import reply_blocks
from .trace import Request, Trace

MAX_CANDIDATES = 64  # the newest, of the prompts that end in the same whole block


def link_replies(trace: Trace) -> None:
    """Give each request its `reply`, `follows` and `warm_blocks`, and a length to each output.

    Blocks that were cached, though no earlier prompt had them, are the reply to a prompt that ends
    where they begin. If there is none, they were cached before the trace began.
    """
    requests, history = trace.requests, BlockHistory(REMEMBERED_BLOCKS)
    unknown = sum(not request.output_tokens for request in requests)
    ending_in: dict[int | None, list[int]] = defaultdict(list)  # those with no `reply` yet
    for number, request in enumerate(requests):
        blocks, size = request.blocks, request.block_size
        runs = history.use(array("Q", blocks), "", size)
        start = runs[-1].stop if runs else 0
        if cached := blocks[start : start + round(request.reply_tokens / size)]:
            reply = _link(requests, ending_in[blocks[start - 1] if start else None], cached)
            # Events also show blocks that were evicted before the recording began.
            end = request.served.hit_tokens // size if request.served else start + len(cached)
            is_warm = end > start + len(reply) + bool(reply)  # one is spared, as for merged blocks
            follows = reply[0] if reply else None
            requests[number] = request._replace(follows=follows, warm_blocks=end * is_warm)
        ending_in[blocks[-1] if blocks else None].append(number)
    typical = round(fmean([r.output_tokens for r in requests if r.output_tokens] or [1]))
    requests[:] = [
        r._replace(reply=r.reply or (), output_tokens=r.output_tokens or typical) for r in requests
    ]
    if unknown:
        trace.notes.append(
            f"The output's length is unknown for {unknown:,} of the requests. It is taken from what"
            f" a later prompt repeats of it, or else as {typical:,}."
        )


def _link(requests: list[Request], candidates: list[int], cached: Sequence[int]) -> Sequence[int]:
    """Give the blocks to the newest request whose output holds most of them. Return those."""
    newest = reversed(candidates[-MAX_CANDIDATES:])
    number = max(newest, key=lambda each: _room(requests[each], len(cached)), default=None)
    if number is None or not (reply := cached[: _room(requests[number], len(cached))]):
        return ()
    candidates.remove(number)
    request, size = requests[number], requests[number].block_size
    # Where its length is unknown, it is taken to end halfway through the next block.
    guess = (len(request.blocks) + len(reply)) * size + size // 2 + 1 - request.prompt_tokens
    requests[number] = request._replace(reply=reply, output_tokens=request.output_tokens or guess)
    return reply


def _room(request: Request, wanted: int) -> int:
    return min(reply_blocks(request), wanted) if request.output_tokens else wanted
