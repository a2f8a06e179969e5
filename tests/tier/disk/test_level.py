"""The service and a real folder in one process, on a made-up clock, against a router's index."""

import gc
import random
import select
import threading
from collections import Counter

import pytest

from kvfold.tier import fetcher
from kvfold.tier import protocol as p
from kvfold.tier.allocator import ALIGNMENT
from kvfold.tier.announcer import Announcer
from kvfold.tier.catalog import Chunk
from kvfold.tier.disk import format, keeper
from kvfold.tier.disk.folder import Folder, Name
from kvfold.tier.disk.index import DiskChunk, File
from kvfold.tier.disk.level import SLOW_PROBE_INTERVAL_S, DiskLevel
from kvfold.tier.disk_watch import HOLD_S
from kvfold.tier.layout import Layout, Namespace
from kvfold.tier.leases import Lease
from kvfold.tier.pool import Pool
from kvfold.tier.rates import HUNG_S, Prefill, PrefillRate, ReadRate
from kvfold.tier.service import Service
from tests.tier.disk.rig import MIB, flip
from tests.tier.rig import CHUNK, FULL, HYBRID, MAMBA, WINDOW, text
from tests.tier.test_service import REPEAT_EVERY, Bench, Reader, draw
from tests.wire import batch, stored


def space_of(groups, page=5000):
    """Its parts do not fill the disk's blocks."""
    return Namespace("m", Layout("weights", groups, ((page,) * len(groups),)), CHUNK, 2)


class DiskBench(Bench):
    def __init__(self, space, folder, grains=48, size=3 * MIB // 2):
        self.space, self.batches, self.now, self.folder = space, [], 0.0, folder
        self.announcer = Announcer(lambda *batch: self.batches.append(batch), REPEAT_EVERY)
        pool = Pool(grains * ALIGNMENT)
        self.pool = pool.memory
        pool.close()
        self.disk = DiskLevel(Folder(folder), size, 1 << 50, self.pool, self.announcer)
        self.service = Service(self.pool, self.announcer, 5, disk=self.disk)
        self.settle()
        for rank in (0, 1):
            self.join(rank, rank)
        self.flush()

    def settle(self, after_s=3, step_s=0.001):
        self.now += after_s
        self.service.advance(self.now)
        while self.disk._keeper._is_busy or self.disk._keeper._unsafe or self.disk._rate.reads:
            assert select.select([self.disk.descriptor], [], [], 15)[0]
            self.now += step_s
            self.service.advance(self.now)
        self.flush()

    def tick(self, after_s=0):
        self.now += after_s
        self.service.on_time(self.now)
        self.flush()

    def _spans(self, rank, keys, reply):
        names = [(key.hash, group, rank) for key in keys for group in key.groups]
        for name, slot in zip(names, reply.slots, strict=True):
            dice = random.Random(repr(name))
            yield from ((slice(at, at + n), dice.randbytes(n)) for at, n in slot or ())

    def store(self, prompt, groups=None):
        for rank in (0, 1):
            every = tuple(range(len(self.space.windows)))
            keys, reply = self.offer(rank, prompt, 0, groups or (lambda: every))  # noqa: B023
            for span, data in self._spans(rank, keys, reply):
                self.pool[span] = data
            assert self.ask(rank, p.Commit()).ok

    def served(self, prompt):
        """The hit in tokens. Its bytes must be right."""
        if isinstance(wait := self.ask(0, p.Fetch(prompt.hashes(), 0, 0.001)), p.Wait):
            self.settle(0)
            assert self.ask(0, p.Poll(wait.number)).ok
        hit = self.ask(0, p.Lookup(prompt.hashes())).hit
        for group, window in enumerate(self.space.windows):
            hashes = prompt.hashes(max(0, hit - window) if window else 0, hit)
            keys = [p.Key(each, (group,)) for each in hashes]
            for rank in (0, 1):
                spans = self._spans(rank, keys, self.ask(rank, p.PrepareRetrieve(keys)))
                assert all(self.pool[span] == data for span, data in spans)
                assert self.ask(rank, p.Commit()).ok
        return hit * CHUNK

    def files(self):
        return sorted(self.folder.glob("*/*.kv"))

    def restarted(self):
        """A new server, with the folder as a crash would leave it."""
        after = self.folder.with_name(self.folder.name + "+")
        (after / "kvfold-tier").mkdir(parents=True)
        for file in self.files():
            file.rename(after / "kvfold-tier" / file.name)
        return DiskBench(self.space, after)


@pytest.mark.parametrize("groups", [HYBRID, (FULL,), (WINDOW, MAMBA)])
def test_a_router_predicts_every_hit_across_both_levels_and_no_space_is_lost(groups, tmp_path):
    dice, bench, readers = random.Random(1), DiskBench(space_of(groups), tmp_path / "d"), [Reader()]

    def some_groups():
        return tuple(g for g, group in enumerate(groups) if group is FULL or dice.random() < 0.8)

    for step in range(1, 161):
        bench.store(draw(dice, 0), some_groups)
        if step == 30:
            bench.ask(0, p.Clear())
        if step == 80:
            bench, readers = bench.restarted(), [Reader()]
        if step % 50 == 0:  # one who comes late gets only what a replay buffer would have
            readers.append(Reader(max(0, len(bench.batches) - 2 * REPEAT_EVERY)))
        bench.settle()
        prompt = draw(dice, 0)
        predicted = [Counter(reader.by_medium(bench.batches, prompt)) for reader in readers]
        in_pool = bench.ask(0, p.Lookup(prompt.hashes())).hit * CHUNK
        expected = Counter(CPU=in_pool, STORAGE=bench.served(prompt) - in_pool)
        assert predicted == [expected] * len(readers)
        assert sum(file.stat().st_size for file in bench.files()) <= 3 * MIB // 2
    counters = bench.service.status().disk.counters
    read, evicted = counters.read_bytes, counters.evicted_files
    assert (read > MIB // 4, evicted > 10, counters.bad_files) == (True, True, 0)
    bench.ask(0, p.Clear())
    bench.settle()
    status = bench.service.status()
    assert (status.used_bytes, status.disk.used_bytes, status.disk.chunks) == (0, 0, 0)
    assert not list(bench.folder.glob("*/*"))


def partly_on_disk(folder):
    """The pool has the first 2 chunks of `text(1, 6)`, and the disk has all."""
    bench = DiskBench(space_of((FULL,)), folder)
    bench.store(text(1, 6))
    bench.settle()
    bench = bench.restarted()
    assert bench.served(text(1, 2)) == 2 * CHUNK
    return bench


@pytest.mark.parametrize(("own", "cpu", "storage"), [(0, 2, 4), (1, 1, 4), (3, 0, 3), (6, 0, 0)])
def test_each_medium_adds_to_the_faster_ones_at_its_weight_also_from_a_snapshot(
    own, cpu, storage, tmp_path
):
    bench, prompt, reader = partly_on_disk(tmp_path / "d"), text(1, 6), Reader()
    reader.hits(bench.batches, prompt)
    later = Reader(seed=reader.index.seed)
    later.tier.load(reader.tier.save(0))
    for each in (reader, later):
        if own:
            tokens = prompt.tokens[: own * CHUNK]
            each.tier.users[0].apply(batch(stored(list(range(1, 2 * own + 1)), tokens)))
        (hit,) = each.hits([], prompt)
        gains = Counter(GPU=own * CHUNK, CPU=cpu * CHUNK, STORAGE=storage * CHUNK)
        assert Counter(hit.by_medium) == gains
        assert hit.score == pytest.approx((own + 0.8 * cpu + 0.3 * storage) * CHUNK)


def test_a_disk_slower_than_computing_is_hidden_until_it_has_kept_up_for_a_while(tmp_path):
    bench, reader, prompt = partly_on_disk(tmp_path / "d"), Reader(), text(1, 6)
    both, quick = {"CPU": 2 * CHUNK, "STORAGE": 4 * CHUNK}, p.Fetch(prompt.hashes(), 0, 1e6)
    bench.ask(0, p.Fetch(prompt.hashes(), 0, 0))  # an engine that does not know its rate
    bench.ask(0, p.Fetch(text(2, 8).hashes(), 0, 1))
    bench.ask(0, quick)  # it is slower on longer prompts, so the disk is of some use
    bench.tick()
    assert reader.by_medium(bench.batches, prompt) == both

    bench.ask(0, p.Fetch(text(2, 8).hashes(), 0, quick.tokens_per_s))
    bench.tick()
    bench.store(text(3))
    bench.settle()
    for each in (reader, Reader()):
        assert each.by_medium(bench.batches, prompt) == {"CPU": 2 * CHUNK}
        assert each.tier.blocks("m") == 2 + 4

    bench.tick(SLOW_PROBE_INTERVAL_S)
    bench.settle(0, step_s=1e-6)  # it is measured again, though no request asked for it
    bench.tick()
    assert reader.by_medium(bench.batches, prompt) == {"CPU": 2 * CHUNK}
    bench.tick(HOLD_S)
    assert reader.by_medium(bench.batches, prompt) == both
    assert reader.tier.blocks("m") == (2 + 4) + (6 + 4)


def test_a_hung_disk_is_hidden(tmp_path):
    bench, reader, prompt = partly_on_disk(tmp_path / "d"), Reader(), text(1, 6)
    assert isinstance(bench.ask(0, p.Fetch(prompt.hashes(), 0, 0.001)), p.Wait)
    bench.tick(HUNG_S / 2)  # and its read is never heard of
    assert reader.hit(bench.batches, prompt) == 6 * CHUNK
    bench.tick(HUNG_S)
    assert reader.hit(bench.batches, prompt) == 2 * CHUNK


def test_a_bad_file_costs_what_follows_it_only_until_it_is_computed_again(tmp_path):
    bench = DiskBench(space_of((FULL,)), tmp_path / "d")
    for chunks in (2, 4, 6):
        bench.store(text(1, chunks))
        bench.settle()
    flip(bench.files()[1], 100)
    bench, whole = bench.restarted(), text(1, 6)
    assert Reader().hit(bench.batches, whole) == bench.served(whole) == 2 * CHUNK
    bench.store(text(1, 4))
    for _ in range(2):  # the second time, a file is older than the one that it continues
        bench.settle()
        assert Reader().hit(bench.batches, whole) == bench.served(whole) == 6 * CHUNK
        bench = bench.restarted()
    assert len(bench.files()) == 3


def test_a_prefix_goes_from_its_end_and_the_index_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "MAX_CHUNKS", 6)
    bench = DiskBench(space_of((FULL,)), tmp_path / "d")
    for prompt in (text(1, 2), text(1, 4), text(1, 6), text(2, 2)):
        bench.store(prompt)
        bench.settle()
    bench = bench.restarted()
    assert (bench.served(text(1, 6)), bench.served(text(2, 2))) == (4 * CHUNK, 2 * CHUNK)


def test_a_long_fetch_is_cut_into_few_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(fetcher, "READ_BYTES", 1)
    monkeypatch.setattr(fetcher, "MAX_READS", 4)
    bench, prompt = DiskBench(space_of((FULL,)), tmp_path / "d"), text(1, 16)
    bench.store(prompt)
    bench.settle()
    bench = bench.restarted()
    assert isinstance(bench.ask(0, p.Fetch(prompt.hashes(), 0, 0.001)), p.Wait)
    assert bench.disk._rate.reads == 4
    assert bench.served(prompt) == 16 * CHUNK


def test_a_reset_during_a_fetch_brings_nothing_back(tmp_path):
    bench = DiskBench(space_of(HYBRID), tmp_path / "d")
    bench.store(text(1))
    bench.settle()
    bench = bench.restarted()
    assert isinstance(bench.ask(0, p.Fetch(text(1).hashes(), 0, 0.001)), p.Wait)
    assert not bench.ask(0, p.Clear()).ok
    bench.settle()
    assert bench.ask(0, p.Ping()).ok
    assert (bench.served(text(1)), bench.service.status().used_bytes) == (0, 0)


def test_chunks_are_freed_without_the_collector(tmp_path):
    def alive():
        return sum(type(each) in (Chunk, DiskChunk, File, Lease) for each in gc.get_objects())

    bench = DiskBench(space_of((FULL,)), tmp_path / "d")
    gc.collect()
    gc.disable()
    try:
        before = alive()
        for seed in range(20):
            for chunks in (2, 4):
                bench.store(text(seed, chunks))
                bench.settle()
        assert bench.served(text(10)) == 4 * CHUNK
        assert alive() > before + 100
        bench.ask(0, p.Clear())
        bench.settle()
        assert alive() == before
    finally:
        gc.enable()


def test_a_part_may_lie_in_many_spans_and_its_padding_reveals_nothing(tmp_path):
    space, folder, pool = space_of((FULL,), page=9 << 20 | 1), Folder(tmp_path), Pool(40 * MIB)
    pool.memory[:] = b"\xff" * len(pool.memory)
    size = space.part_bytes(0)[0]
    slot = (*((2 * n * ALIGNMENT, ALIGNMENT) for n in range(size // ALIGNMENT)), (38 * MIB, 2))
    record = format.Record(b"h", text(1).content(0), (0,))
    blank, name = format.blank_header(space, None, [record]), Name(0, space.digest)
    header = folder.write(name, blank, pool.memory, [slot, slot], threading.Event())
    data = (folder.path / str(name)).read_bytes()
    assert folder.read_header(name, len(data)) == header
    assert data[format.BLOCK :] == 2 * (b"\xff" * size + bytes(format.BLOCK - 2))
    assert folder.read(name, format.BLOCK, pool.memory, [slot]) == [header.checksums[:8]]
    pool.close()


def test_no_flipped_bit_in_a_header_goes_unnoticed():
    space = space_of((FULL,), page=0)
    header = format.blank_header(space, b"p", [format.Record(b"h", text(1).content(0), (0,))])
    head = format.encode(header)
    assert format.decode(head, space.digest, len(head)) == header
    for bit in range(8 * format.header_end(head)):
        spoiled = bytearray(head)
        spoiled[bit // 8] ^= 1 << bit % 8
        with pytest.raises(format.BadFile):
            format.decode(bytes(spoiled), space.digest, len(head))


def test_a_read_waits_for_the_queue_and_for_a_stall():
    rate = ReadRate()
    assert rate.seconds_for(1, now=0) == float("inf")
    rate.begin(1000, now=10)
    rate.begin(500, now=10)
    rate.end(1000, True, now=11)
    assert rate.seconds_for(1000, now=11) == 1.5
    assert rate.seconds_for(1000, now=14) == 4.5


def test_an_engine_is_taken_to_be_as_quick_as_it_has_been_on_prefills_as_long():
    rate = PrefillRate()
    rate.add(Prefill(0, 20, 20), now=1)
    assert (rate.tokens_per_s(20), rate.tokens_per_s(2000)) == (20, 0)
    for prefill in (Prefill(0, 300, 5000), Prefill(0, 300, 300), Prefill(0, 4000, 4000), Prefill()):
        rate.add(prefill, now=1)
    assert [rate.tokens_per_s(tokens) for tokens in (20, 2000, 100_000)] == [5000, 4000, 5000]
