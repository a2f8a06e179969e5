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
EVENTS_WITHOUT_TOKENS = 2  # in a chat's stream: the role, and [DONE]


def link_replies(trace: Trace) -> None:
    """Turn `reply_tokens` into the fields that follow it, and give each output a length.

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
    outputs = [request.output_tokens or _streamed(request) for request in requests]
    typical = round(fmean([output for output in outputs if output] or [1]))
    for number, (request, output) in enumerate(zip(requests, outputs, strict=True)):
        reply = request.reply or ()
        requests[number] = request._replace(reply=reply, output_tokens=output or typical)
    if unknown:
        trace.notes.append(f"The length is estimated for {unknown:,} of the outputs.")


def _streamed(request: Request) -> int:
    events = request.served.stream_events if request.served else 0
    return max(events - EVENTS_WITHOUT_TOKENS, 1) if events else 0


def _link(requests: list[Request], candidates: list[int], cached: Sequence[int]) -> Sequence[int]:
    """Give the blocks to the newest request whose output holds most of them. Return those."""
    newest = reversed(candidates[-MAX_CANDIDATES:])
    number = max(newest, key=lambda each: _room(requests[each], len(cached)), default=None)
    if number is None or not (reply := cached[: _room(requests[number], len(cached))]):
        return ()
    candidates.remove(number)
    request, size = requests[number], requests[number].block_size
    least = (len(request.blocks) + len(reply)) * size + 1 - request.prompt_tokens
    output = request.output_tokens or max(least, _streamed(request) or least + size // 2)
    requests[number] = request._replace(reply=reply, reply_id=reply[0], output_tokens=output)
    return reply


def _room(request: Request, wanted: int) -> int:
    return min(reply_blocks(request), wanted) if request.output_tokens else wanted
