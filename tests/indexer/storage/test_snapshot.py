import hashlib
import random
import struct

import msgspec
import pytest

from kvfold.config import GroupConfig
from kvfold.decoder.log import read_log
from kvfold.decoder.records import BatchRecord, PodRecord
from kvfold.indexer import PrefixIndex, Prompt
from kvfold.indexer.core import snapshot
from kvfold.indexer.core.layout import SPARSE_KINDS, Pool
from kvfold.indexer.core.snapshot import SnapshotError
from kvfold.indexer.events.sequencer import Sequencer
from tests.fuzz.events import check
from tests.samples import DATA, LOGS
from tests.wire import CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

VERSION_1 = DATA / "snapshots" / "version-1.snapshot"
KEYED = Prompt(prompt(4), "sql", "salt", [("cat", 20)])
HEALED = [*tokens(4, 5000), *prompt(1, 6000)]


def history():
    """What version-1.snapshot was made from, with HEALED as a prompt that was sent."""
    keys = [["sql", "salt"], ["sql", ["cat", 4]], ["sql"], ["sql"]]
    window, full = group(0, "sliding_window", 33), group(1)
    keyed = [
        stored([1, 2, 3, 4], tokens(4), lora_name="sql", extra_keys=keys, **g)
        for g in (window, full)
    ]
    return [
        batch(*keyed, *(offloaded([2, 4], group_idx=g) for g in (0, 1)), CLEARED),
        batch(*(stored([15], tokens(1, 6000), 14, **g) for g in (window, full))),
        batch(*(stored([21], tokens(1), 20, **g) for g in (window, full))),
    ]


def resume(data, name="a"):
    seed, pods = snapshot.decode(data)
    index = PrefixIndex(seed=seed)
    index.add_pod("in the slot that was saved", "m")
    return index, Sequencer(index.add_pod(name, "m"), can_replay=True, saved=pods[0])


def test_version_1_opens_whole():
    index, stream = resume(VERSION_1.read_bytes())
    stream.on_connect(0)
    assert (stream.history, index.score("m", KEYED)) == ("recovering", [])
    stream.on_replayed(2, history()[2], 0)
    stream.on_replay_end(0)
    assert (stream.history, stream.last_seq) == ("complete", 2)
    assert stream.cache.blocks == {"GPU": 10, "CPU": 4}
    assert index.score("m", KEYED)[0].by_medium == {"CPU": 64}
    assert index.score("m", HEALED)[0].by_medium == {"GPU": 80}

    gone = [removed([15, 14, 21], group_idx=g) for g in (0, 1)]
    stream.on_live(3, batch(*gone, offloaded([2], group_idx=1)), 0)
    assert stream.cache.blocks == {"CPU": 3}  # inferred blocks, and those from before the reset, go


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_a_pod_that_is_saved_and_loaded_again_and_again_answers_the_same(log):
    dice, kept, reloaded, pods = random.Random(0), PrefixIndex(), PrefixIndex(), {}
    for _, record in read_log(log):
        if isinstance(record, PodRecord):
            groups = [GroupConfig(**each) for each in record.groups or []]
            pods[record.pod] = [i.add_pod(record.pod, "m", groups=groups) for i in (kept, reloaded)]
        elif isinstance(record, BatchRecord):
            for pod in pods[record.pod]:
                pod.apply(record.payload)
            if dice.random() < 0.03:
                encoded = msgspec.msgpack.encode(pod.save())
                pod.load(msgspec.msgpack.decode(encoded, type=snapshot.SavedBlocks))
        else:
            images = [(image.hash, image.offset) for image in record.mm or ()]
            asked = Prompt(record.tokens, record.lora_name, record.cache_salt, images)
            found = [
                {h.pod.name: h.by_medium for h in i.score("m", asked)} for i in (kept, reloaded)
            ]
            assert found[0] == found[1]


def test_any_cut_or_flipped_bit_is_noticed():
    data = VERSION_1.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(SnapshotError):
                snapshot.decode(damaged)


def sealed(body):
    return bytes(body) + hashlib.sha256(body).digest()


def test_a_later_version_is_refused_by_name():
    with pytest.raises(SnapshotError, match="of version 2"):
        snapshot.decode(sealed(snapshot.MAGIC + (2).to_bytes(8)))


def test_nonsense_under_a_right_checksum_does_no_harm():
    dice, outcomes = random.Random(0), set()
    for _ in range(2000):
        body = bytearray(VERSION_1.read_bytes()[:-32])
        for _ in range(dice.randint(1, 3)):
            body[dice.randrange(len(body))] = dice.choice([0, 1, 127, 255, dice.randrange(256)])
        try:
            index, stream = resume(sealed(body))
        except SnapshotError:
            continue
        stream.on_connect(0)
        stream.on_replayed(2, history()[2], 0)
        index.score("m", KEYED)
        outcomes.add(stream.last_seq)
        stream.on_live(3, history()[0], 0)
        stream.cache.clear()
        assert (stream.cache.blocks, index.score("m", KEYED)) == ({}, [])
    assert outcomes >= {None, 2}


@pytest.mark.parametrize("odd", [{"stands_alone": True}, {"chunk": 2**31}], ids=str)
def test_a_medium_whose_chunks_fit_no_prompt_serves_none_and_hides_no_other_hit(odd):
    index = PrefixIndex()
    pods = [index.add_pod(name, "m") for name in ("odd", "sound")]
    for pod in pods:
        pod.apply(batch(stored([1, 2, 3, 4], tokens(4)), offloaded([2, 4]), removed([3, 4])))
    saved = pods[0].save()
    saved.pools[1] = msgspec.structs.replace(saved.pools[1], **odd)
    pods[0].load(saved)
    found = {hit.pod.name: hit.by_medium for hit in index.score("m", Prompt(prompt(4)))}
    assert found == {"odd": {"GPU": 32}, "sound": {"GPU": 32, "CPU": 32}}


def test_pools_with_extreme_facts_are_refused_or_can_be_scored():
    dice, outcomes = random.Random(0), set()
    seed, (saved,) = snapshot.decode(VERSION_1.read_bytes())
    numbers = [0, 1, 2, 16, 24, 65536, 2**31 - 1, 2**31, 2**32 - 1]
    values = {int: numbers, bool: [False, True], str: ["", "full_attention", *SPARSE_KINDS]}
    for _ in range(3000):
        pools = [msgspec.structs.asdict(pool) for pool in saved.blocks.pools]
        for pool in dice.choices(pools, k=dice.randint(1, 6)):
            fact = dice.choice(list(pool))
            pool[fact] = dice.choice(values[type(pool[fact])])
        index = PrefixIndex(seed=seed)
        pod = index.add_pod("p", "m")
        try:
            pod.load(msgspec.structs.replace(saved.blocks, pools=[Pool(**each) for each in pools]))
        except ValueError:
            assert not pod.blocks
        outcomes.add(bool(pod.blocks))
        check(index, pod, [KEYED])
    assert outcomes == {False, True}


def test_rows_and_dependents_that_contradict_each_other_keep_the_counts_right():
    dice = random.Random(0)
    seed, (saved,) = snapshot.decode(VERSION_1.read_bytes())
    codes = {
        "hashes": "Q",
        "prefix_hashes": "Q",
        "ends": "I",
        "ages": "H",
        "copies": "H",
        "dependents": "Q",
    }
    for _ in range(2000):
        columns = {name: memoryview(bytearray(getattr(saved.blocks, name))) for name in codes}
        for name in dice.choices(list(codes), k=dice.randint(1, 8)):
            column, top = columns[name].cast(codes[name]), 256 ** struct.calcsize(codes[name])
            column[dice.randrange(len(column))] = dice.choice([*column, 0, 1, top // 2, top - 1])
        index = PrefixIndex(max_blocks_per_pod=16, seed=seed)
        pod = index.add_pod("p", "m")
        pod.load(msgspec.structs.replace(saved.blocks, **columns))
        for payload in dice.choices([*history(), batch(removed([2, 14, 15], group_idx=1))], k=3):
            pod.apply(payload)
        check(index, pod, [KEYED, Prompt(HEALED)])
