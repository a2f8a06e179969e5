"""Request traces as they are published, and as `kvfold report` exports them."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec

from ...cext.index.reuse import PromptHasher
from ...decoder.lines import LogError
from ...indexer import Prompt
from ..log.times import EPOCH_S
from .replies import link_replies
from .trace import BLOCK_TOKENS, Collector, Request, Trace, in_order

FORMATS = "kvfold's recordings, and Mooncake's, Bailian's and kv-cache-tester's traces"
UNITS_PER_S = {"s": 1, "ms": 1000, "us": 1_000_000}
BAILIAN_BLOCK_TOKENS = 16
SAMPLE = 1000  # requests, from which the block size follows
MIN_GAP_MS = 10  # between requests, on average; a trace with less may well be in seconds
SURE_GAP_MS = 100  # and with less than this, or with fractions, the output names the unit
DATES_S = EPOCH_S, 4e9  # from 2001 to 2096
START_GAP_S = 120.0  # between kv-cache-tester's conversations, whose clocks all start at 0

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e16)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Struct = TypeVar("_Struct")


class Options(NamedTuple):
    """The flags that say how to read a file."""

    model: str | None = None
    time_unit: str | None = None
    block_size: int | None = None
    seed: int = 0


class _Line(msgspec.Struct):
    timestamp: _Time
    input_length: _Size
    output_length: _Count
    hash_ids: list[int]
    block_size: _Size | None = None
    time_unit: Literal["s", "ms", "us"] | None = None
    reply_blocks: _Count = 0
    model: object = None
    chat_id: object = None  # only Bailian's have it


class _Turn(msgspec.Struct):
    """A request of kv-cache-tester's, or else a sub-agent with its own `requests`."""

    t: _Time
    input_length: _Count = msgspec.field(default=0, name="in")
    output_length: _Count = msgspec.field(default=0, name="out")
    hash_ids: list[int] = []
    requests: "list[_Turn]" = []


class _Conversation(msgspec.Struct):
    requests: list[_Turn]
    block_size: _Size = 64
    hash_id_scope: Literal["local", "global"] = "local"


class _Placed(NamedTuple):
    place: str
    line: _Line
    agent: int | None = None  # in kv-cache-tester's; its requests come one after the other
    scope: str | None = None  # within which its ids mean the same


def read_trace(name: str, values: Iterable[tuple[str, object]], options: Options) -> Trace:
    lines = _of_one_model(_lines(values), options.model)
    if not (sample := list(itertools.islice(lines, SAMPLE))):
        raise LogError(f"{name}: it has no requests")
    first = sample[0].line
    size = options.block_size or first.block_size or _block_size(sample)
    told = options.time_unit or _time_unit(first, size)
    # Where a prompt's ids are only of its blocks' own tokens, this makes them ids of prefixes.
    hasher, collector = PromptHasher(0), Collector()
    for place, line, agent, scope in itertools.chain(sample, lines):
        ids, length = line.hash_ids, line.input_length
        if not _fits(line, size):
            raise LogError(f"{place}: {len(ids)} hash_ids for {length} tokens, not 1 per {size}")
        blocks = hasher.hashes(Prompt(_words(ids[: length // size]), cache_salt=scope), 2)
        arrival = line.timestamp / UNITS_PER_S[options.time_unit or line.time_unit or told or "ms"]
        output, repeated = line.output_length, line.reply_blocks * size
        request = Request(arrival, length, output, blocks, place, size, repeated)
        collector.add(request if agent is None else request._replace(reply_id=agent, follows=agent))
    trace = collector.trace()
    if not told:
        has_fractions = any(each.line.timestamp % 1 for each in sample)
        trace.notes += _check_pace(name, trace.requests, size, has_fractions=has_fractions)
    if sample[0].agent is not None:
        trace.notes.append(f"Conversations are taken to start {START_GAP_S:.0f} s apart.")
    elif (first.block_size and first.time_unit) or any(r.reply_tokens for r in trace.requests):
        link_replies(trace)  # as `kvfold report` wrote it
    trace.requests = in_order(trace.requests, options.seed)
    return trace


def no_prefixes(place: str, cause: str) -> LogError:
    need = "Without block hashes, nothing says which prompts share a prefix"
    return LogError(f"{place}: {cause}. {need}. These work: {FORMATS}")


def _lines(values: Iterable[tuple[str, object]]) -> Iterator[_Placed]:
    numbers, agents = itertools.count(), itertools.count()
    for place, value in values:
        if isinstance(value, dict) and "requests" in value and "hash_ids" not in value:
            conversation, number = _convert(place, value, _Conversation), next(numbers)
            scope = str(number) if conversation.hash_id_scope == "local" else None
            for count, (agent, t, turn) in enumerate(_turns(conversation.requests, 0, agents), 1):
                fields = turn.input_length, turn.output_length, turn.hash_ids
                line = _Line(number * START_GAP_S + t, *fields, conversation.block_size, "s")
                yield _Placed(f"{place}, request {count}", line, agent, scope)
        elif isinstance(value, dict) and "hash_ids" not in value:
            raise no_prefixes(place, "it has no `hash_ids`")
        else:
            yield _Placed(place, _convert(place, value, _Line))


def _convert(place: str, value: object, kind: type[_Struct]) -> _Struct:
    try:
        return msgspec.convert(value, kind, strict=False)  # which takes 6758.0 for 6758
    except (msgspec.ValidationError, RecursionError) as error:
        raise LogError(f"{place}: {error}") from None


def _turns(
    turns: list[_Turn], start: float, agents: Iterator[int]
) -> Iterator[tuple[int, float, _Turn]]:
    """A sub-agent's times count from its own start in some files, and not in others."""
    agent, offset = next(agents), start if turns and turns[0].t < start else 0
    for turn in turns:
        if turn.input_length:
            yield agent, offset + turn.t, turn
        yield from _turns(turn.requests, offset + turn.t, agents)


def _of_one_model(lines: Iterator[_Placed], wanted: str | None) -> Iterator[_Placed]:
    models: dict[str, None] = {}
    for each in lines:
        if isinstance(model := each.line.model, str):
            models[model] = None
        if wanted is None and len(models) > 1:
            raise choose_a_model(each.place, wanted, models)
        if wanted in (None, model):
            yield each
    if wanted is not None and wanted not in models:
        raise choose_a_model("--model", wanted, models)


def choose_a_model(place: str, wanted: str | None, models: Iterable[str]) -> LogError:
    names = ", ".join(map(repr, sorted(models)))
    if wanted is None:
        return LogError(f"{place}: there are several models; give --model one of {names}")
    return LogError(f"{place}: no request is for {wanted!r}; the models are {names or 'not named'}")


def _fits(line: _Line, size: int) -> bool:
    """A partial last block may have an id or not."""
    return abs(len(line.hash_ids) * size - line.input_length) < size


def _block_size(sample: Sequence[_Placed]) -> int:
    """Return the size that fits the most lines. Of several, it is the format's, or the roundest."""
    place, longest, *_ = max(sample, key=lambda each: len(each.line.hash_ids))
    ids, length = len(longest.hash_ids), longest.input_length
    if not ids and any(each.line.input_length >= BLOCK_TOKENS for each in sample):
        raise no_prefixes(place, "its `hash_ids` are empty")
    usual = BLOCK_TOKENS if longest.chat_id is None else BAILIAN_BLOCK_TOKENS
    powers = {1 << n for n in range(14)}
    near = range(length // (ids + 1) + 1, length // max(ids - 1, 1) + 1)
    sizes = {*powers, *(near if len(near) <= BLOCK_TOKENS else ())}
    votes = {size: sum(_fits(each.line, size) for each in sample) for size in sizes}
    best = {size for size, count in votes.items() if count == max(votes.values())}
    for choice in best & {usual}, best & powers, {size for size in best if size % 16 == 0}, best:
        if len(choice) == 1:
            return min(choice)
    raise LogError(
        f"{place}: {ids} hash_ids for {length} tokens do not tell the size of a block;"
        " give --block-size"
    )


def _time_unit(first: _Line, size: int) -> str | None:
    """Return the unit, if the line tells it. A trace of Mooncake's may have a `chat_id` too."""
    is_bailian = first.chat_id is not None and size != BLOCK_TOKENS
    dates = (u for u, n in UNITS_PER_S.items() if DATES_S[0] < first.timestamp / n < DATES_S[1])
    return first.time_unit or next(dates, "s" if is_bailian else None)


def _check_pace(
    name: str, requests: Sequence[Request], size: int, *, has_fractions: bool
) -> list[str]:
    """Stop if timestamps that were read as ms may well be seconds. Return a note if they may be."""
    span_ms = 1000 * (max(r.arrival for r in requests) - min(r.arrival for r in requests))
    gap_ms = round(span_ms / max(len(requests) - 1, 1), 9)
    is_unlike_mooncake = has_fractions and size != BLOCK_TOKENS
    if 0 < gap_ms < (1000 if is_unlike_mooncake else MIN_GAP_MS):
        raise LogError(
            f"{name}: in Mooncake's unit, its {len(requests):,} requests would come within"
            f" {span_ms:,.0f} ms; give --time-unit s if its timestamps are seconds,"
            " or else --time-unit ms"
        )
    if gap_ms and (has_fractions or gap_ms < SURE_GAP_MS):
        return ["The timestamps are read as ms. If they are seconds, give --time-unit s."]
    return []


def _words(ids: list[int]) -> "array[int]":
    """Return two 32-bit words for each id."""
    try:
        whole = array("Q", ids)
    except OverflowError:
        whole = array("Q", [each % 2**64 for each in ids])
    return array("I", whole.tobytes())
