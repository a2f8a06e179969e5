"""Payloads through both readers, and sequences of events through the index."""

import contextlib
import random

import msgpack
import msgspec

from kvfold.cext.index.lifetimes import Lifetimes
from kvfold.cext.wire.batch import KIND_NAMES
from kvfold.config import GroupConfig
from kvfold.decoder import DecodeError, decode_batch
from kvfold.indexer import PrefixIndex, Prompt
from tests.cext.wire.batch_view import read_batch
from tests.cext.wire.test_batch import agree
from tests.samples import WIRE_SAMPLES
from tests.wire import CLEARED, batch, prompt, removed, stored, tokens

TEXTS = [list(range(65)), [*range(24), *range(100, 141)], [7] * 65]
PROMPTS = [*map(Prompt, TEXTS), Prompt(TEXTS[0], "sql", "salt", [("cat", 9)])]
DECLARED = [
    [],
    [GroupConfig(drop_last_block=True)],
    [GroupConfig(group_idx=1, kind="chunked_local_attention", attention_chunk_size=16)],
]


def payload_seeds():
    run = [removed([2**63 + i], medium="GPU") for i in range(4)]
    long = stored(range(2**63, 2**63 + 8), tokens(8, 65_500))
    return [*(sample["payload"] for sample in WIRE_SAMPLES), batch(long, *run)]


def payload(data):
    if not _only_the_typed_decoder_minds(data):
        agree(data)
    index, is_well_formed = PrefixIndex(seed=1), read_batch(data) is not None
    pod = index.add_pod("a", "m")
    for _ in range(2):
        assert pod.try_apply(data) == is_well_formed
    assert is_well_formed or not pod.blocks
    Lifetimes().note(data, 0)
    check(index, pod, [Prompt(prompt(8, 65_500)), PROMPTS[0]])


def _only_the_typed_decoder_minds(data):
    """The native reader passes over a value of any depth, and checks no timestamp's range."""
    try:
        decode_batch(data)
    except DecodeError as error:
        return any(word in str(error) for word in ("too deeply", "StackError", "nanoseconds"))
    return False


def check(index, pod, prompts):
    """Whatever it has cached, a pod can be asked, saved and loaded, and leaves nothing behind."""
    before = pod.blocks, hits(index, pod, prompts)
    saved = pod.save()
    pod.load(msgspec.msgpack.decode(msgspec.msgpack.encode(saved), type=type(saved)))
    assert (pod.blocks, hits(index, pod, prompts)) == before
    pod.clear(keep_layout=True)
    assert (pod.blocks, hits(index, pod, prompts)) == ({}, [[]] * len(prompts))


def hits(index, pod, prompts):
    found = []
    for each in prompts:
        pod.group_that_ends_hit(each)
        index.cached_ranges(pod, each)
        own = [hit for hit in index.score(pod.model, each) if hit.pod is pod]
        assert all(0 < h.hit_tokens == sum(h.by_medium.values()) < len(each.tokens) for h in own)
        found.append([hit.by_medium for hit in own])
    return found


class Dice:
    """Each byte is one choice."""

    def __init__(self, data):
        self.left = list(reversed(data))

    def __call__(self, options):
        return options[self.left.pop() % len(options) if self.left else 0]


def writer_seeds():
    dice = random.Random(0)
    return [bytes(dice.choices(range(n), k=400)) for n in (2, 3, 4, 8, 256) for _ in range(8)]


def writer(data):
    """Events that are well formed and nearly sensible, among all else that a gateway does."""
    roll = Dice(data)
    cap = roll([40, 12, 4])  # the least is the neighbour's blocks
    index = PrefixIndex(max_blocks_per_pod=cap, seed=1)
    neighbour = index.add_pod("b", "m")
    neighbour.apply(batch(stored(range(1, 5), TEXTS[0][:64])))
    pod, events = index.add_pod("a", "m", groups=roll(DECLARED)), []
    while roll.left:
        match roll(range(12)):
            case 0 | 1 | 4 | 5:
                events.append(_store(roll))
            case 2 | 6:
                pod.apply(msgpack.packb([1.0, events]))
                events = []
            case 3:
                hashes = [_hash(roll(TEXTS), 4 * roll(range(17))) for _ in range(roll([1, 1, 3]))]
                events.append(removed(hashes, **_place(roll)))
            case 7:
                pod.expect(roll(PROMPTS))
            case 8:
                pod.contradict(pod.expect(roll(PROMPTS)), roll(range(66)), roll(range(65)))
                pod.reconcile()
            case 9:
                events.append(CLEARED)
            case 10:
                pod.clear(keep_layout=roll([True, False]))
            case _:
                with contextlib.suppress(ValueError):
                    pod.load(pod.save())
    pod.apply(batch(*events))
    assert len(pod.save().hashes) <= 8 * cap
    check(index, pod, PROMPTS)
    assert hits(index, neighbour, PROMPTS[:1]) == [[{"GPU": 64}]]
    return pod.dropped_blocks


def _hash(text, end):
    return hash(tuple(text[:end])) % 2**64


def _place(roll):
    medium = roll(["GPU", "GPU", "CPU", "GPU", "CPU_PINNED", "STORAGE"])
    return {"group_idx": roll([0, 1, 2, None, 63]), "medium": medium}


def _store(roll):
    text, size, place = roll(TEXTS), roll([4, 4, 8, 2, 16, 1]), _place(roll)
    start, gaps = size * roll(range(64 // size)), roll(range(256))
    span = range(start, min(64, start + size * roll(range(2, 10))), size)
    ends = [at + size for number, at in enumerate(span) if not gaps >> number & 1]
    parent = _hash(text, start) if start else None
    event = stored([_hash(text, end) for end in ends], text[start : span.stop], parent, size)
    event |= place | {"kv_cache_spec_kind": roll([*KIND_NAMES[1:], None])}
    event["kv_cache_spec_sliding_window"] = roll([9, 9, 1, None, 2**31 - 1])
    keys = [["sql", *["salt"] * (end == size), ["cat", 9 - end + size]] for end in ends]
    oddities = [
        *[{}] * 4,
        {"token_ids": [], "block_size": 0, "parent_block_hash": None},
        {"token_ids": []},
        {"token_ids": text[start : span.stop + 1], "group_idx": None},
        {"token_ids": [text[at : at + 2] for at in range(start, span.stop)]},
        {"parent_block_hash": 0},
        {"lookahead_token_ids": [text[end : end + 1] for end in ends]},
        {"lora_name": "sql", "extra_keys": keys},
        {"cache_salt": "salt"},
        {"ownership": "kvcr"},
        {"block_hashes": [5] * len(ends)},
    ]
    return event | roll(oddities)
