import dataclasses

import msgpack
import pytest

from kvfold.decoder import AllBlocksCleared, DecodeError, Medium, decode_batch
from tests.samples import WIRE_SAMPLES
from tests.wire import CLEARED, batch, removed, stored

POSITIONS = {
    "block_hashes": [1],
    "parent_block_hash": -2,
    "token_ids": [3, 4],
    "block_size": 2,
    "lora_id": 2**64 - 1,
    "medium": "cpu",
    "lora_name": "sql",
    "extra_keys": [["sql", ["image", -1], "salt"]],
    "group_idx": 5,
    "kv_cache_spec_kind": "sliding_window",
    "kv_cache_spec_sliding_window": 128,
}


def only_event(event):
    (decoded,) = decode_batch(batch(event)).events
    return decoded


def sent_fields(event):
    return {name: value for name, value in dataclasses.asdict(event).items() if value is not None}


@pytest.mark.parametrize("sample", WIRE_SAMPLES, ids=lambda sample: sample["name"])
def test_every_release_decodes_to_what_it_encoded(sample):
    decoded, expect = decode_batch(sample["payload"]), sample["expect"]
    assert (decoded.ts, decoded.dp_rank) == (expect["ts"], expect.get("dp_rank"))
    assert [{"type": type(e).__name__, **sent_fields(e)} for e in decoded.events] == [
        {name: value for name, value in event.items() if value is not None}
        for event in expect["events"]
    ]


@pytest.mark.parametrize("count", range(4, len(POSITIONS) + 1))
def test_an_array_may_end_at_any_optional_position(count):
    fields = dict(list(POSITIONS.items())[:count])
    assert sent_fields(only_event(["BlockStored", *fields.values()])) == fields


def test_later_positions_and_unknown_keys_are_passed_over():
    novelty = {1: [2], "x": msgpack.ExtType(3, b"y")}
    assert sent_fields(only_event(["BlockStored", *POSITIONS.values(), novelty])) == POSITIONS
    assert (
        sent_fields(only_event({"new": novelty, **POSITIONS, "type": "BlockStored"})) == POSITIONS
    )
    removal = only_event(["BlockRemoved", [1], "GPU", 2, novelty])
    assert sent_fields(removal) == {"block_hashes": [1], "medium": "GPU", "group_idx": 2}
    assert decode_batch(msgpack.packb([1, [], 3, novelty])).dp_rank == 3


def test_strings_may_be_sent_as_bytes():
    as_array = only_event([b"BlockStored", [1], None, [2], 1, None, b"GPU", "größe".encode()])
    assert (as_array.medium, as_array.lora_name) == ("GPU", "größe")
    as_map = only_event({b"type": b"BlockRemoved", b"block_hashes": [b"\x01"], b"medium": b"CPU"})
    assert (as_map.block_hashes, as_map.medium) == ([b"\x01"], "CPU")


def test_an_event_of_unknown_type_is_named_and_the_others_are_kept():
    decoded = decode_batch(batch(["BlockMoved", 1], CLEARED))
    assert (decoded.events, decoded.unknown_types) == ([AllBlocksCleared()], ["BlockMoved"])


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (["BlockStored", [1], None, [2]], r"\(BlockStored\), field block_size: missing"),
        (["BlockRemoved"], r"\(BlockRemoved\), field block_hashes: missing"),
        (stored(["1"]), "field block_hashes: expected an integer or a digest, got a string"),
        (stored([b""]), "field block_hashes"),
        (stored([True]), "field block_hashes"),
        (stored([1], parent=1.5), "field parent_block_hash"),
        (
            stored([1], [-1]),
            "field token_ids: expected an integer from 0 to 9223372036854775807, got -1",
        ),
        (stored([1], [2**63]), "field token_ids"),
        (stored([1], block_size=None), "field block_size"),
        (stored([1], lora_id="x"), "field lora_id"),
        (stored([1], lora_name=b"\xff"), "field lora_name: not valid UTF-8"),
        (stored([1], extra_keys=[3]), "field extra_keys"),
        (stored([1], group_idx=-1), "field group_idx"),
        (removed([1], medium=3), r"\(BlockRemoved\), field medium"),
        ([], "field type"),
        ({"block_hashes": []}, "field type"),
        (7, "field type"),
    ],
)
def test_a_malformed_event_is_named_with_its_field(event, message):
    with pytest.raises(DecodeError, match=f"^event 1.*{message}"):
        decode_batch(batch(CLEARED, event))


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        batch(CLEARED)[:-3],
        batch(CLEARED) + b"\x00",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        *map(msgpack.packb, [{}, [1.0], ["now", []], [1.0, None], [1.0, [], -1]]),
    ],
    ids=lambda payload: payload[:12].hex(),
)
def test_a_malformed_batch_is_refused(payload):
    with pytest.raises(DecodeError, match=r"^batch"):
        decode_batch(payload)


def test_a_medium_is_classified_without_regard_to_case():
    spellings = [None, "GPU", "gpu", "Cpu", "CPU_PINNED", "fs", "OBJ", "tape"]
    expected = ["GPU", "GPU", "GPU", "CPU", "CPU", "STORAGE", "STORAGE", "UNKNOWN"]
    assert [Medium(spelling) for spelling in spellings] == expected
