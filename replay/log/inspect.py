"""A log's events, decoded and chosen, for `kvfold inspect`."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from ...config import ConfigError
from ...decoder import DecodeError, decode_batch
from ...decoder.records import BatchRecord, TierBatchRecord
from .times import describe_moment

TYPES = {
    "stored": "BlockStored",
    "removed": "BlockRemoved",
    "cleared": "AllBlocksCleared",
    "malformed": "Malformed",
}
SHOWN_ITEMS = 4  # of a list, in a line of text
Fields = dict[str, Any]


def parse_type(text: str) -> str:
    spellings = TYPES | {name.lower(): name for name in TYPES.values()}
    if text.lower() not in spellings:
        raise ConfigError(f"--type: {text!r} is none of {', '.join(TYPES)}")
    return spellings[text.lower()]


def parse_hash(text: str) -> set[object]:
    """All that it may stand for: a number in either base, or bytes in hexadecimal."""
    found: set[object] = set()
    for base in (10, 16):
        with contextlib.suppress(ValueError):
            found.add(int(text, base))
            break
    with contextlib.suppress(ValueError):
        found.add(bytes.fromhex(text.removeprefix("0x")).hex())
    if not (found and text.strip()):
        raise ConfigError(f"--hash: {text!r} is neither a number nor hexadecimal")
    return found


def events_in(record: BatchRecord | TierBatchRecord) -> Iterator[Fields]:
    """Each with the fields that were sent, fit for JSON: bytes are in hexadecimal."""
    whose: Fields = (
        {"pod": record.pod, "dp_rank": record.rank()}
        if isinstance(record, BatchRecord)
        else {"tier": record.tier}
    )
    head = {"t": record.t, **whose, "seq": record.seq}
    try:
        batch = decode_batch(record.payload)
    except DecodeError as error:
        yield head | {"type": "Malformed", "error": str(error)}
        return
    for event in batch.events:
        sent = ((each.name, getattr(event, each.name)) for each in dataclasses.fields(event))
        fields = {name: _plain(value) for name, value in sent if value is not None}
        yield head | {"type": type(event).__name__} | fields
    for name in batch.unknown_types:
        yield head | {"type": name}


def mentions(event: Fields, hashes: Collection[object]) -> bool:
    named = [event.get("parent_block_hash"), *event.get("block_hashes", ())]
    return any(each in hashes for each in named)


def describe_event(event: Fields, hashes: Collection[object] = ()) -> str:
    """Long lists are cut short, but for these hashes."""
    rest = dict(event)
    whose = f"tier {rest.pop('tier')}" if "tier" in rest else f"pod {rest.pop('pod')}"
    rank = f" rank {dp_rank}" if (dp_rank := rest.pop("dp_rank", None)) else ""
    head = (
        f"{describe_moment(rest.pop('t'))} {whose}{rank} seq {rest.pop('seq')} {rest.pop('type')}"
    )
    if not any(rest.get("extra_keys", [True])):
        del rest["extra_keys"]
    for name, value in rest.items():
        if isinstance(value, list) and len(value) > SHOWN_ITEMS:
            later = value[SHOWN_ITEMS:] if name == "block_hashes" else ()
            shown = [*value[:SHOWN_ITEMS], *(each for each in later if each in hashes)]
            rest[name] = f"{str(shown)[:-1]}, ... {len(value)} in all]"
    return " ".join([head, *(f"{name}={value}" for name, value in rest.items())])


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _plain(each) for each in value]
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(each) for key, each in value.items()}
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | None) else str(value)
