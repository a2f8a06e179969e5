"""Decodes one msgpack payload to an `EventBatch`.

It defines which payloads are well formed; cext/wire/batch.pyx must accept the same ones.
What a newer engine may add is passed over: further positions, keys and event types.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgpack

from .events import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event, EventBatch

_T = TypeVar("_T")
_Check = Callable[[object], _T]


class DecodeError(ValueError):
    """A malformed payload. The message names the event and field, and never quotes their text."""


@dataclass
class _Map:
    """A msgpack map as it came, since its keys may repeat or be unhashable."""

    pairs: list[tuple[object, object]]


def decode_batch(payload: bytes | bytearray | memoryview) -> EventBatch:
    """Return the batch in the last frame of a KV-event message, or raise `DecodeError`."""
    fields = _unpack(payload)
    if not isinstance(fields, list) or len(fields) < 2:
        raise DecodeError(f"batch: {_expected('an array [ts, events, dp_rank]', fields)}")
    ts = _within("batch, field ts", _seconds, fields[0])
    events = _within("batch, field events", _array, fields[1])
    dp_rank = _within("batch, field dp_rank", _optional(_size), (*fields, None)[2])

    batch = EventBatch(ts, [], dp_rank)
    for number, event in enumerate(events):
        name = _within(f"event {number}, field type", _type_name, event)
        if name in _SCHEMAS:
            batch.events.append(_event(f"event {number} ({name})", _SCHEMAS[name], event))
        else:
            batch.unknown_types.append(name)
    return batch


def _unpack(payload: bytes | bytearray | memoryview) -> object:
    try:
        return msgpack.unpackb(
            payload,
            strict_map_key=False,
            object_pairs_hook=lambda pairs: _Map(list(pairs)),
            unicode_errors="surrogateescape",  # bad UTF-8 matters only in a field that we read
        )
    except (ValueError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise DecodeError(f"batch: not one whole msgpack value: {cause}") from None


def _type_name(event: object) -> str:
    if isinstance(event, _Map):
        return _text(next((value for key, value in _named(event) if key == "type"), None))
    if isinstance(event, list) and event:
        return _text(event[0])
    raise _expected("an array or a map that names its type", event)


def _event(place: str, schema: "_Schema", event: object) -> Event:
    values: dict[str, Any] = {}
    for name, value in _named(event) if isinstance(event, _Map) else _positioned(schema, event):
        if name in values:
            raise DecodeError(f"{place}, field {name}: given twice")
        if name in schema.checks:
            values[name] = _within(f"{place}, field {name}", schema.checks[name], value)
    for name in schema.required:
        if name not in values:
            raise DecodeError(f"{place}, field {name}: missing")
    return schema.build(**values)


def _named(event: _Map) -> Iterator[tuple[str, object]]:
    for key, value in event.pairs:
        if isinstance(key, str | bytes):
            yield key if isinstance(key, str) else key.decode(errors="surrogateescape"), value


def _positioned(schema: "_Schema", event: object) -> Iterator[tuple[str, object]]:
    for name, value in zip(
        list(schema.checks)[: schema.positions], _array(event)[1:], strict=False
    ):
        # SGLang 0.5.18-0.5.19 put a map where vLLM has the adapter's name.
        yield "metadata" if name == "lora_name" and isinstance(value, _Map) else name, value


def _within(place: str, check: _Check[_T], value: object) -> _T:
    try:
        return check(value)
    except DecodeError as error:
        raise DecodeError(f"{place}: {error}") from None
    except RecursionError:
        raise DecodeError(f"{place}: nested too deeply") from None


def _expected(what: str, value: object) -> DecodeError:
    if isinstance(value, list):
        found = f"an array of {len(value)}"
    elif isinstance(value, int | float):
        found = repr(value)
    else:
        kinds = {type(None): "nil", str: "a string", bytes: "bytes", _Map: "a map"}
        found = kinds.get(type(value), "an extension type")
    return DecodeError(f"expected {what}, got {found}")


def _optional(check: _Check[_T]) -> _Check[_T | None]:
    return lambda value: None if value is None else check(value)


def _array_of(check: _Check[_T]) -> _Check[list[_T]]:
    return lambda value: [check(item) for item in _array(value)]


def _integer(low: int, high: int) -> _Check[int]:
    def check(value: object) -> int:
        if type(value) is int and low <= value < high:
            return value
        raise _expected(f"an integer from {low} to {high - 1}", value)

    return check


_size = _integer(0, 2**31)
_token = _integer(0, 2**63)  # SGLang's ids for images are that wide


def _array(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    raise _expected("an array", value)


def _seconds(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    raise _expected("a number", value)


def _text(value: object) -> str:
    try:
        if isinstance(value, str | bytes):
            return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError:
        raise DecodeError("not valid UTF-8") from None
    raise _expected("a string", value)


def _hash(value: object) -> BlockHash:
    if type(value) is int or (isinstance(value, bytes) and value):
        return value
    raise _expected("an integer or a digest", value)


def _token_or_pair(value: object) -> int | list[int]:
    if isinstance(value, list) and len(value) == 2:
        return [_token(item) for item in value]
    return _token(value)


def _as_sent(value: object) -> object:
    if isinstance(value, _Map):
        return {key: _as_sent(item) for key, item in _named(value)}
    return [_as_sent(item) for item in value] if isinstance(value, list) else value


def _metadata(value: object) -> dict[str, object]:
    if not isinstance(value, _Map):
        raise _expected("a map", value)
    return {
        key: _optional(_text)(item) if key == "cache_salt" else _as_sent(item)
        for key, item in _named(value)
    }


@dataclass(frozen=True)
class _Schema:
    build: Callable[..., Event]
    checks: dict[str, _Check[object]]  # in the order of an array's positions
    positions: int  # how many of them an array can carry; the rest come only in maps
    required: tuple[str, ...]


_SCHEMAS = {
    "BlockStored": _Schema(
        BlockStored,
        {
            "block_hashes": _array_of(_hash),
            "parent_block_hash": _optional(_hash),
            "token_ids": _array_of(_token_or_pair),
            "block_size": _size,
            "lora_id": _optional(_integer(-(2**63), 2**64)),
            "medium": _optional(_text),
            "lora_name": _optional(_text),
            "extra_keys": _optional(_array_of(_optional(_array_of(_as_sent)))),
            "group_idx": _optional(_size),
            "kv_cache_spec_kind": _optional(_text),
            "kv_cache_spec_sliding_window": _optional(_size),
            "locality": _optional(_text),
            "ownership": _optional(_text),
            "session_id": _optional(_text),
            "lookahead_token_ids": _optional(_array_of(_optional(_array_of(_token)))),
            "cache_salt": _optional(_text),
            "request_cache_salt": _optional(_text),
            "mm_routing_spans": _optional(_array_of(_as_sent)),
            "metadata": _optional(_metadata),
        },
        positions=11,
        required=("block_hashes", "token_ids", "block_size"),
    ),
    "BlockRemoved": _Schema(
        BlockRemoved,
        {
            "block_hashes": _array_of(_hash),
            "medium": _optional(_text),
            "group_idx": _optional(_size),
            "locality": _optional(_text),
            "ownership": _optional(_text),
        },
        positions=3,
        required=("block_hashes",),
    ),
    "AllBlocksCleared": _Schema(AllBlocksCleared, {}, positions=0, required=()),
}
