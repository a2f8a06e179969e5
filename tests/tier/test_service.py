"""The service without sockets: random operations against a plain oracle, and against the index."""

import random
import subprocess
import sys
from collections import deque

import msgspec
import pytest

from kvfold.decoder import BlockStored, decode_batch
from kvfold.indexer import PrefixIndex, Prompt
from kvfold.indexer.core.shared_tier import TierCache
from kvfold.tier import protocol as p
from kvfold.tier.allocator import ALIGNMENT, Allocator
from kvfold.tier.announcer import BATCH_BLOCKS, EVENT_BLOCKS, Announcer
from kvfold.tier.service import CLIENT_TIMEOUT_S, Service
from tests.tier.rig import CHUNK, FULL, HYBRID, MAMBA, WINDOW, Text, namespace, registration, text

REPEAT_EVERY = 40


class Bench:
    def __init__(self, space, grains=60):
        self.space, self.batches, self.now = space, [], 0.0
        self.announcer = Announcer(lambda *batch: self.batches.append(batch), REPEAT_EVERY)
        self.service = Service(memoryview(bytearray(grains * ALIGNMENT)), self.announcer, lease_s=5)

    def ask(self, peer, request, *data):
        frames = [memoryview(frame) for frame in (p.encode(request), *data)]
        return p.decode_reply(self.service.answer(b"%d" % peer, frames, self.now)[0])

    def join(self, peer, rank, space=None):
        self.service.mapping_ids.add(mapping_id := b"%d" % peer)
        return self.ask(peer, registration(space or self.space, rank, mapping_id=mapping_id))

    def offer(self, peer, prompt, start, groups):
        keys = [p.Key(each, groups()) for each in prompt.hashes(start)]
        parent = prompt.hashes(start - 1, start)[0] if start else None
        contents = [prompt.content(start + j) for j in range(len(keys))]
        return keys, self.ask(peer, p.PrepareStore(parent, keys, contents))

    def flush(self):
        while self.announcer.is_behind:
            self.now += 0.03
            self.announcer.flush(self.now, self.now)


class Reader:
    def __init__(self, first=0, seed=None):
        self.index, self.next = PrefixIndex(seed=seed), first
        self.tier = TierCache("tier", self.index)
        self.tier.users = (self.index.add_pod("a", "m"),)

    def hits(self, batches, prompt):
        for payload, topic in batches[self.next :]:
            assert self.tier.try_apply(topic, payload)
        self.next = len(batches)
        return self.index.score("m", Prompt(prompt.tokens, prompt.lora, prompt.salt))

    def hit(self, batches, prompt):
        return sum(hit.hit_tokens for hit in self.hits(batches, prompt))

    def by_medium(self, batches, prompt):
        return next((hit.by_medium for hit in self.hits(batches, prompt)), {})


def draw(dice, lookahead):
    tokens = [token for _ in range(dice.randint(1, 7)) for token in [dice.randrange(2)] * CHUNK]
    keys = dice.choice([{}, {}, {}, {"lora": "sql"}, {"salt": "s"}])
    return Text(tokens + [0] * max(1, lookahead), lookahead=lookahead, **keys)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("groups", [HYBRID, (FULL,), (MAMBA,), (WINDOW, MAMBA), (FULL, FULL)])
@pytest.mark.parametrize("mla", [False, True])
def test_slots_are_never_shared_and_readers_predict_every_lookup(groups, lookahead, mla):
    dice, bench = random.Random(1), Bench(namespace(groups, lookahead=lookahead, mla=mla))
    owners, writing = {}, {}  # who last wrote each grain; and each peer's grains, until it speaks
    readers, hits = [Reader()], 0
    for peer in range(5):
        bench.join(peer, peer % 2 if peer < 4 else None)

    def some_groups():
        return tuple(group for group in range(len(groups)) if dice.random() < 0.9)

    def grains_of(keys, reply, peer):
        parts = [(key.hash, g, bench.space.copy_of(peer % 2)) for key in keys for g in key.groups]
        return {slot[0][0]: part for part, slot in zip(parts, reply.slots, strict=True) if slot}

    for step in range(1500):
        peer, prompt, choice = dice.randrange(4), draw(dice, lookahead), dice.random()
        writing.pop(peer, None)
        if choice < 0.6:
            start = dice.choice([0, 0, 0, dice.randrange(prompt.chunks)])
            given = grains_of(*bench.offer(peer, prompt, start, some_groups), peer)
            assert not any(grain in others for others in writing.values() for grain in given)
            owners |= given
            if dice.random() < 0.8:
                assert bench.ask(peer, p.Commit()).ok
            else:
                writing[peer] = given
        elif choice < 0.8:
            keys = [p.Key(each, some_groups()) for each in prompt.hashes()[-2:]]
            if isinstance(reply := bench.ask(peer, p.PrepareRetrieve(keys)), p.Prepared):
                found = grains_of(keys, reply, peer)
                assert found.items() <= owners.items()
                assert not any(grain in others for others in writing.values() for grain in found)
        elif choice < 0.95:
            bench.ask(peer, p.Commit())  # of a lease that may have run out, or of none
        elif choice < 0.998:
            bench.service.on_unmapped(b"%d" % peer)
            bench.join(peer, peer % 2)
        else:
            bench.ask(peer, p.Clear())
        bench.now += dice.random()
        bench.service.on_time(bench.now)
        bench.flush()
        if step % 300 == 299:  # one who comes late gets only what a replay buffer would have
            readers.append(Reader(max(0, len(bench.batches) - 2 * REPEAT_EVERY)))
        hit = bench.ask(4, p.Lookup(prompt.hashes())).hit * CHUNK
        assert [reader.hit(bench.batches, prompt) for reader in readers] == [hit] * len(readers)
        hits += hit > 0
    assert hits > 150
    assert bench.service.status().counters.evicted_chunks > 150
    for peer in range(4):
        bench.ask(peer, p.Clear())
    status = bench.service.status()
    assert (status.used_bytes, status.leases, status.namespaces[0].chunks) == (0, 0, 0)


def test_events_are_in_vllms_format_and_wait_for_every_rank():
    bench, prompt = Bench(namespace((FULL, WINDOW))), text(1, chunks=2, lora="sql")
    for rank in (0, 1):
        bench.flush()
        assert not any(decode_batch(payload).events for payload, _ in bench.batches)
        bench.join(rank, rank)
        bench.offer(rank, prompt, 0, lambda: (0, 1))
        bench.ask(rank, p.Commit())
    bench.flush()
    payload, topic = bench.batches[-1]
    assert topic == f"kvfold-tier@{bench.space.digest}@32@0@0,2@m".encode()
    first, second = (int.from_bytes(each[-8:]) for each in prompt.hashes())
    assert decode_batch(payload).events[-1] == BlockStored(
        block_hashes=[first, second],
        parent_block_hash=None,
        token_ids=prompt.tokens[:64],
        block_size=32,
        medium="CPU",
        lora_name="sql",
        extra_keys=[["sql"], ["sql"]],
        group_idx=1,
        kv_cache_spec_kind="sliding_window",
        kv_cache_spec_sliding_window=64,
    )


def test_a_namespace_is_announced_only_while_it_has_clients():
    bench, reader, prompt = Bench(namespace(ranks=1)), Reader(), text(1)

    def predicted():
        bench.flush()
        return reader.hit(bench.batches, prompt), reader.tier.problem("m") is not None

    bench.join(0, 0)
    bench.offer(0, prompt, 0, lambda: (0, 1, 2))
    bench.ask(0, p.Commit())
    assert predicted() == (128, False)
    bench.ask(1, registration(namespace(identity="other weights"), None))
    assert predicted() == (0, True)
    bench.service.on_time(bench.now + CLIENT_TIMEOUT_S)
    assert predicted() == (128, False)
    bench.service.on_unmapped(b"0")
    assert predicted() == (0, False)
    bench.join(2, 0)
    assert predicted() == (128, False)


def test_chunks_without_bytes_are_bounded_too():
    bench = Bench(namespace([MAMBA], ranks=1), grains=10)
    bench.join(0, 0)
    for seed in range(20):
        bench.offer(0, text(seed), 0, tuple)
        assert bench.ask(0, p.Commit()).ok
    assert bench.service.status().namespaces[0].chunks == 10


def test_ranks_of_a_prompt_larger_than_the_pool_share_it_for_the_leading_chunks():
    bench, prompt = Bench(namespace([FULL]), grains=10), text(1, chunks=12)
    for rank in (0, 1):
        bench.join(rank, rank)
        bench.offer(rank, prompt, 0, lambda: (0,))
        assert bench.ask(rank, p.Commit()).ok
    assert bench.ask(0, p.Lookup(prompt.hashes())).hit == 5


def test_a_lookup_finds_what_is_stored_of_a_prompt_and_only_from_its_start():
    bench, prompt = Bench(namespace([FULL], ranks=1)), text(1, chunks=9)
    bench.join(0, 0)
    for stored in range(1, 10):
        bench.offer(0, text(1, chunks=stored), 0, lambda: (0,))
        bench.ask(0, p.Commit())
        hits = [bench.ask(0, p.Lookup(prompt.hashes(0, asked))).hit for asked in range(10)]
        assert hits == [min(asked, stored) for asked in range(10)]
    assert bench.ask(0, p.Lookup(prompt.hashes(1))) == p.Found(0, 0)


def test_requests_that_make_no_sense_are_refused_and_hold_nothing():
    bench, prompt = Bench(namespace()), text(1, chunks=1)
    (own,), content = prompt.hashes(), prompt.content(0)
    good = p.PrepareStore(None, [p.Key(own, (0,))], [content])
    bench.ask(0, registration(bench.space))
    bench.ask(1, registration(bench.space, None))
    for peer, request, complaint in [
        (0, p.PrepareStore(None, [p.Key(own, (3,))], [content]), "the groups (3,)"),
        (0, p.PrepareStore(None, [p.Key(own, (1, 1))], [content]), "the groups (1, 1)"),
        (0, p.PrepareStore(None, [p.Key(own, (0,))], []), "1 keys came with 0 contents"),
        (0, p.PrepareStore(None, [p.Key(own, (0,))], [p.Content(b"1234")]), "needs 32 tokens"),
        (0, p.PrepareStore(None, good.keys * 2, [content] * 2), "the same chunk twice"),
        (0, p.PrepareRetrieve([p.Key(own, (1,))] * 70_000), "cannot go inline"),
        (0, p.Commit(), "nothing to commit"),
        (0, registration(bench.space), "registered already"),
        (1, good, "can only look up"),
        (2, registration(bench.space, 2), "rank 2 is outside a world of 2"),
        (2, registration(bench.space, mapping_id=b"old"), "is not this server's"),
    ]:
        assert complaint in bench.ask(peer, request).reason
    assert bench.ask(0, good).slots != [None]
    assert "has 5 bytes of KV, and should have 8192" in bench.ask(0, p.Commit(), b"short").reason
    assert (bench.service.status().used_bytes, bench.service.status().leases) == (0, 0)


def test_any_free_byte_serves_any_part_and_all_come_back():
    dice, space, taken = random.Random(1), Allocator(200 * ALIGNMENT), []
    for _ in range(3000):
        length = dice.randrange(12 * ALIGNMENT)
        while space.free_bytes < length:
            space.release(taken.pop(dice.randrange(len(taken))))
        taken.append(space.take(length))
        assert sum(size for _, size in taken[-1]) == length
        spans = sorted(span for slot in taken for span in slot)
        ends = [0, *(start + size for start, size in spans)]
        starts = [*(start for start, _ in spans), space.size]
        assert all(end <= start for end, start in zip(ends, starts, strict=True))
    for slot in taken:
        space.release(slot)
    assert space.take(space.size) == ((0, space.size),)


def test_slots_taken_together_are_those_that_would_be_taken_one_by_one():
    dice, taken = random.Random(1), []
    together, singly = Allocator(200 * ALIGNMENT), Allocator(200 * ALIGNMENT)
    for _ in range(1000):
        length, count = dice.choice([0, dice.randrange(5 * ALIGNMENT)]), dice.randrange(9)
        slots = together.take_whole(length, count)
        assert slots == [singly.take(length) for _ in slots]
        assert len(slots) == count or not singly.take_whole(length, 1)
        taken += slots
        while singly.free_bytes < 30 * ALIGNMENT:
            together.release(slot := taken.pop(dice.randrange(len(taken))))
            singly.release(slot)


def test_a_long_store_is_announced_in_events_and_batches_of_bounded_size():
    bench = Bench(namespace([MAMBA], ranks=1), grains=BATCH_BLOCKS + 9)
    chunks, reader = range(BATCH_BLOCKS + 9), Reader()
    bench.join(0, 0)
    bench.flush()
    keys = [p.Key((1 + each).to_bytes(8), (0,)) for each in chunks]
    bench.ask(0, p.PrepareStore(None, keys, [p.Content(bytes(4 * CHUNK))] * len(keys)))
    bench.ask(0, p.Commit())
    bench.flush()
    batches = [decode_batch(payload).events for payload, _ in bench.batches[1:]]
    sizes = [[len(event.block_hashes) for event in events] for events in batches]
    assert (max(map(max, sizes)), max(map(sum, sizes))) == (EVENT_BLOCKS, BATCH_BLOCKS)
    assert reader.hit(bench.batches, Text([0] * (len(keys) * CHUNK + 1))) == len(keys) * CHUNK


def test_parts_of_mixed_sizes_do_not_wear_the_pool_into_shreds():
    dice, space, taken = random.Random(1), Allocator(4 << 30), deque()
    for _ in range(30_000):
        length = dice.choice([2 << 20, 896 << 10])
        while space.is_fragmented(length):
            space.release(taken.popleft())
        taken.insert(dice.randint(len(taken) // 2, len(taken)), space.take(length))
    assert sum(map(len, taken)) < 1.5 * len(taken)
    assert space.free_bytes < space.size / 25


def test_the_tier_imports_without_torch_or_vllm():
    code = "import sys, kvfold.tier.server, kvfold.tier.copier; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "kvfold.tier.client" in loaded
    assert not {"torch", "vllm", "numpy"} & set(loaded)


def test_a_chunks_keys_cannot_take_memory_without_bound():
    with pytest.raises(msgspec.ValidationError, match="keys are over"):
        msgspec.convert([b"", None, ["x" * 20_000]], p.Content)
