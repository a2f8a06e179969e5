"""The native reader against the typed decoder: the same verdict, and the same values."""

import random

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.wire.batch import KIND_NAMES
from kvfold.decoder import BlockRemoved, BlockStored, DecodeError, Medium, decode_batch
from kvfold.indexer import PrefixIndex
from tests.cext.wire.batch_view import read_batch
from tests.samples import WIRE_SAMPLES
from tests.wire import batch, removed, stored

STORED, REMOVED, CLEARED, UNKNOWN_TYPE = range(4)
TEXT_KEY, IMAGE_KEY, OPAQUE_KEY = 2, 3, 4


def as_word(value):
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else value % 2**64


def as_bytes(text):
    return text if isinstance(text, bytes) else (text or "").encode(errors="surrogateescape")


def narrowed(ids):
    return [token if token < 2**32 else 2**31 + token % (2**31 - 1) for token in ids]


def expected_extra_keys(event):
    for block, keys in enumerate(event.extra_keys or []):
        for number, key in enumerate(keys or []):
            match key:
                case str() | bytes():
                    if number or not event.lora_name or as_bytes(key) != as_bytes(event.lora_name):
                        yield block, 0, TEXT_KEY, as_bytes(key)
                case [str() | bytes() as image, offset] if type(offset) is int:
                    if offset >= 0:
                        yield block, offset, IMAGE_KEY, as_bytes(image)
                case _:
                    yield block, 0, OPAQUE_KEY, b""


def expected_lookahead(event):
    if pairs := [token for token in event.token_ids if isinstance(token, list)]:
        return pairs[-1][1:]
    return (event.token_ids and (event.lookahead_token_ids or [None])[-1]) or []


def expected_view(event):
    if not isinstance(event, BlockStored | BlockRemoved):
        return {"type": CLEARED}
    view = {
        "type": REMOVED,
        "hashes": [as_word(value) for value in event.block_hashes],
        "group": event.group_idx or 0,
        "medium": list(Medium).index(Medium(event.medium)),
        "owner": {"": 0, "kvcr": 1}.get(event.ownership or "", 2),
    }
    if isinstance(event, BlockRemoved):
        return view
    return view | {
        "type": STORED,
        "parent": None if event.parent_block_hash is None else as_word(event.parent_block_hash),
        "tokens": narrowed(each[0] if isinstance(each, list) else each for each in event.token_ids),
        "block_size": event.block_size,
        "window": event.kv_cache_spec_sliding_window or 0,
        "has_lora_id": bool(event.lora_id),
        "lora_name": as_bytes(event.lora_name),
        "cache_salt": as_bytes(event.cache_salt or (event.metadata or {}).get("cache_salt")),
        "kind": kind if (kind := event.kv_cache_spec_kind or "") in KIND_NAMES else "unknown",
        "lookahead": narrowed(expected_lookahead(event)),
        "extra_keys": list(expected_extra_keys(event)),
    }


def agree(payload):
    """Assert that they do, and say whether the payload was well formed."""
    native = read_batch(payload)
    try:
        typed = decode_batch(payload)
    except DecodeError:
        assert native is None, payload
        return False
    assert native is not None, payload
    known = [event for event in native if event["type"] != UNKNOWN_TYPE]
    assert len(native) - len(known) == len(typed.unknown_types)
    for ours, view in zip(known, map(expected_view, typed.events), strict=True):
        assert {name: ours[name] for name in view} == view, payload
    return True


integers = st.integers(-(2**63), 2**64 - 1) | st.integers(-40, 300)
texts = st.text(max_size=40) | st.text(max_size=4).map(str.encode)
anything = st.recursive(
    st.none() | st.booleans() | integers | st.floats() | texts | st.binary(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(texts | integers, inner, max_size=2)
    ),
    max_leaves=5,
)
hashes = integers | st.binary(min_size=1, max_size=64)
token = st.one_of(st.integers(0, most) for most in (2**63 - 1, 2**32 - 1, 70_000, 300))
size = st.integers(0, 2**31 - 1)
key = st.just("sql") | texts | st.tuples(texts, integers) | anything
FIELDS = {
    "block_hashes": st.lists(hashes, max_size=20),
    "parent_block_hash": st.none() | hashes,
    "token_ids": st.lists(token, max_size=40) | st.lists(st.tuples(token, token), max_size=3),
    "block_size": size,
    "lora_id": st.none() | integers,
    "medium": st.sampled_from([None, "", "GPU", b"cpu", "Cpu_Pinned", "FS", "obj", "DISK"]) | texts,
    "lora_name": st.sampled_from([None, "sql", b"sql"]) | texts,
    "extra_keys": st.none() | st.lists(st.none() | st.lists(key, max_size=3), max_size=3),
    "group_idx": st.none() | size,
    "kv_cache_spec_kind": st.sampled_from([None, *KIND_NAMES]) | texts,
    "kv_cache_spec_sliding_window": st.none() | size,
    "locality": st.none() | texts,
    "ownership": st.sampled_from([None, "kvcr"]) | texts,
    "lookahead_token_ids": st.lists(st.none() | st.lists(token, max_size=2), max_size=2),
    "cache_salt": st.none() | texts,
    "a_later_field": anything,
}


@st.composite
def events(draw):
    name = draw(st.sampled_from(["BlockStored", b"BlockStored", "BlockRemoved", "Other"]))
    fields = {field: draw(values) for field, values in FIELDS.items()}
    if draw(st.integers(0, 3)) == 0:
        fields[draw(st.sampled_from(list(FIELDS)))] = draw(anything)
    if draw(st.booleans()):
        pairs = draw(st.permutations([("type", name), *fields.items()]))
        return dict(pairs[draw(st.integers(0, 1)) :])
    if name == "BlockRemoved":
        fields = {field: fields[field] for field in ("block_hashes", "medium", "group_idx")}
    return [name, *fields.values()][: draw(st.integers(1, 16) | st.just(12))]


@given(st.lists(events(), max_size=2))
def test_they_agree_on_generated_events(generated):
    agree(batch(*generated))


@pytest.mark.parametrize("sample", WIRE_SAMPLES, ids=lambda sample: sample["name"])
def test_they_agree_on_every_release_whole_cut_and_damaged(sample):
    payload, dice = sample["payload"], random.Random(sample["name"])
    assert agree(payload)
    assert not any(agree(payload[:cut]) for cut in range(len(payload)))
    pod = PrefixIndex().add_pod("a", "m")
    verdicts = set()
    for _ in range(300):
        damaged = bytearray(payload)
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(damaged))
            damaged[at : at + dice.choice([0, 1, 1, 1, 2])] = dice.randbytes(dice.choice([0, 1, 1]))
        well_formed = agree(bytes(damaged))
        verdicts.add(well_formed)
        if well_formed:
            pod.apply(bytes(damaged))
    assert verdicts == {True, False}


@pytest.mark.parametrize("as_array", [False, True])
def test_they_agree_on_runs_of_removals_that_are_nearly_alike(as_array):
    dice = random.Random(0)
    for _ in range(300):
        hashes = dice.choices([2**63 + dice.getrandbits(60), 2**40, -(2**40), 5], [9, 9, 1, 1], k=6)
        run = [removed([h], medium="GPU", group_idx=int(dice.random() < 0.2)) for h in hashes]
        payload = bytearray(batch(*(list(event.values()) if as_array else event for event in run)))
        assert agree(bytes(payload))
        assert not agree(bytes(payload[: dice.randrange(len(payload))]))
        payload[dice.randrange(len(payload))] ^= 1 << dice.randrange(8)
        agree(bytes(payload))


def test_they_agree_on_what_is_utf8():
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    tails = [b"", b"\x80", b"\xbf\xbf", b"\x80\x00"]
    texts = [bytes([a, b]) + tail for a in range(0x7F, 0x100) for b in edges for tail in tails]
    assert {agree(batch(stored([], lora_name=text))) for text in texts} == {True, False}


@pytest.mark.parametrize("tag", [0xCC, 0xCD, 0xCE, 0xCF, 0xD0, 0xD1, 0xD2, 0xD3])
def test_they_agree_on_integers_in_longer_forms_than_needed(tag):
    long_form = bytes([tag]) + (77).to_bytes(1 << (tag & 3))
    payload = batch(stored([77], [1, 77, 2] * 5, block_size=77))
    assert agree(payload.replace(msgpack.packb(77), long_form))


def test_they_agree_that_a_field_comes_once():
    assert not agree(batch(stored([], medium="GPU") | {b"medium": "CPU"}))


@given(st.randoms(use_true_random=True), st.integers(0, 1500))
def test_they_agree_on_long_runs_of_ids_hashes_and_empty_keys(dice, count):
    """Whole, cut, and with one odd item, among ids whose bytes look like tags."""
    edges = [0, 0x7F, 0x80, 0xCC, 0xFF, 0x100, 0xCDCE, 0xFFFF, 0x10000, 0xCECECECE, 2**32 - 1]
    ids = dice.choices(dice.sample(edges, dice.randint(1, len(edges))), k=count)
    words = [2**63 + dice.getrandbits(63) for _ in range(count // 16)]
    keys = [None] * len(words)
    for _ in range(2):
        last = dice.choice([{}, {"extra_keys": keys}])
        event = {"type": "BlockStored", "block_size": 16, "block_hashes": words, "token_ids": ids}
        payload = batch(event | last)
        agree(payload)
        assert not agree(payload[: dice.randrange(len(payload))])
        if items := dice.choice([ids, words, keys]):
            items[dice.randrange(len(items))] = dice.choice([-1, 2**32, 2**63, None, ["salt"], 5])
