"""Pulls that work, and pulls that go wrong. tests/inference runs these on Mooncake itself too."""

import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

from kvfold.tier import protocol as p
from tests.servers import wait_until
from tests.tier.disk.rig import MIB, load
from tests.tier.pull.rig import begin_pull, finish_pull, pull, pull_at_last
from tests.tier.rig import CHUNK, PAGE, Engine, namespace, text

PART = 2 * PAGE  # of full attention and of the window; the mamba state has half


def bytes_of(chunks):
    """Of a hit in the usual namespace: two ranks, and a window of two chunks."""
    return 2 * (chunks * PART + 2 * PART + PAGE)


def test_a_hybrid_prompt_comes_with_only_the_parts_that_its_hit_needs(pair):
    source, writer, puller, reader = pair
    before, prompt = puller.pulls().counters.read_bytes, text(1, 50)
    assert writer.store(prompt)
    assert pull(reader, source, prompt) == 50
    read = puller.pulls().counters.read_bytes
    assert (read - before, source.pulls().counters.served_bytes) == (bytes_of(50), read)
    assert reader.store(text(2))
    pull_at_last(writer, puller, text(2))


def test_a_corrupt_pull_is_a_miss(pair):
    source, writer, puller, reader = pair
    used = puller.status().used_bytes
    assert writer.store(text(1))
    puller.set(flip=True)
    assert pull(reader, source, text(1)) == 0
    assert (puller.pulls().counters.corrupt_reads, puller.status().used_bytes) == (1, used)
    puller.set()
    pull_at_last(reader, source, text(1))


def test_a_frozen_source_is_given_up_and_its_late_bytes_land_on_nothing(start_pair):
    source, writer, puller, reader = start_pair(size=2 * MIB)
    prompt = text(1, 8)
    assert writer.store(prompt)
    puller.set(hold=True)
    reply = begin_pull(reader, source, prompt, tokens_per_s=8 * CHUNK / 2)
    puller.wait_until_held()
    source.process.send_signal(signal.SIGSTOP)
    puller.set()
    assert finish_pull(reader, prompt, reply) == 0
    assert puller.pulls().fetches.late_reads == 1
    assert reader.store(filling := text(2, 30))  # more than fits
    source.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not puller.pulls().read_queue_bytes, 30)
    assert reader.hit(prompt) == 0
    assert 0 < reader.hit(filling) < 30
    assert reader.load(filling, stop=reader.hit(filling))
    assert reader.clients[0].clear()
    assert puller.status().used_bytes == 0
    pull_at_last(reader, source, prompt)


def test_a_source_that_stays_frozen_frees_the_slots_and_delays_nobody_again(pair):
    source, writer, puller, reader = pair
    used = puller.status().used_bytes
    assert writer.store(text(1))
    puller.set(hold=True)
    reply = begin_pull(reader, source, text(1))
    puller.wait_until_held()
    source.process.send_signal(signal.SIGSTOP)
    puller.set()
    assert finish_pull(reader, text(1), reply) == 0
    assert (puller.pulls().counters.failed_reads, puller.status().used_bytes) == (1, used)
    assert begin_pull(reader, source, text(1)) == p.Found(0, 0)
    reader.close()
    puller.process.terminate()
    assert puller.process.wait(30) == 0
    source.process.send_signal(signal.SIGCONT)


def test_a_read_that_has_failed_writes_nothing_when_its_source_wakes(start_pair):
    source, writer, puller, reader = start_pair(size=2 * MIB)
    prompt = text(1, 8)
    assert writer.store(prompt)
    puller.set(hold=True)
    reply = begin_pull(reader, source, prompt)
    puller.wait_until_held()
    source.process.send_signal(signal.SIGSTOP)
    puller.set()
    assert finish_pull(reader, prompt, reply) == 0
    wait_until(lambda: not puller.pulls().read_queue_bytes, 60)
    assert reader.store(filling := text(2, 30))  # more than fits, so into the read's slots too
    source.process.send_signal(signal.SIGCONT)
    assert reader.store(text(3, 1))
    pull_at_last(writer, puller, text(3, 1))  # by which time the source has sent what it will
    assert reader.hit(filling) > 8
    assert reader.load(filling, stop=reader.hit(filling))


def test_the_tier_stops_cleanly_in_the_middle_of_a_pull(pair, network):
    source, writer, puller, reader = pair
    assert writer.store(text(1, 50))
    network.limit(puller, MIB / 4)
    begin_pull(reader, source, text(1, 50))
    wait_until(lambda: puller.pulls().read_queue_bytes)
    for engine, tier in (reader, puller), (writer, source):
        engine.close()
        tier.process.terminate()
        assert tier.process.wait(30) == 0


def test_a_source_that_is_killed_is_a_miss_and_serves_again_after_a_restart(pair):
    source, writer, puller, reader = pair
    assert writer.store(text(1))
    puller.set(hold=True)
    reply = begin_pull(reader, source, text(1))
    puller.wait_until_held()
    source.kill()
    puller.set()
    assert finish_pull(reader, text(1), reply) == 0
    source.start()
    wait_until(lambda: writer.store(text(2)) and writer.hit(text(2)), 30)
    pull_at_last(reader, source, text(2))
    assert pull(reader, source, text(1)) == 0


def test_a_slow_link_is_measured_and_then_used_only_where_it_is_sooner(start_pair, network):
    source, writer, puller, reader = start_pair(is_measured=False)
    network.limit(puller, MIB)
    prompt = text(1, 32)
    assert writer.store(prompt)
    quick = 32 * CHUNK / 0.5  # tokens a second; the link needs over a second
    assert pull(reader, source, prompt, tokens_per_s=quick) == 0
    assert 0 < wait_until(lambda: puller.pulls().read_bytes_per_second, 30) < 1.5 * MIB
    assert begin_pull(reader, source, prompt, tokens_per_s=quick) == p.Found(0, 0)
    assert puller.pulls().fetches == p.FetchCounters(declined_fetches=2)
    assert source.pulls().counters.served_bytes == 0
    assert pull(reader, source, prompt) == 32

    network.limit(puller, None)
    later = text(2, 32)
    assert writer.store(later)
    wait_until(lambda: pull(reader, source, later, tokens_per_s=quick) == 32, 60)


def test_a_reset_at_either_end_voids_a_pull_under_way(pair):
    source, writer, puller, reader = pair
    for seed, engine in enumerate((writer, reader)):
        assert writer.store(text(seed + 10))
        pull_at_last(reader, source, text(seed + 10))
        prompt = text(seed)
        assert writer.store(prompt)
        puller.set(hold=True)
        reply = begin_pull(reader, source, prompt)
        puller.wait_until_held()
        assert engine.clients[0].clear()
        puller.set()
        wait_until(lambda: not puller.pulls().read_queue_bytes)
        assert finish_pull(reader, prompt, reply) == 0
    assert puller.status().used_bytes == 0


def test_the_source_keeps_what_is_being_read_however_much_it_stores(pair):
    source, writer, puller, reader = pair
    prompt = text(1, 8)
    assert writer.store(prompt)
    puller.set(hold=True)
    reply = begin_pull(reader, source, prompt)
    puller.wait_until_held()
    for seed in range(2, 10):
        assert writer.store(text(2 * seed, 40))
    assert source.status().counters.evicted_chunks
    puller.set()
    assert finish_pull(reader, prompt, reply) == 8
    assert load(writer, prompt, 8)


def test_both_ways_at_once_with_evictions_and_resets_no_wrong_byte_is_served(start_pair):
    pair = start_pair(size=4 * MIB)
    assert pair.reader.store(text(98))
    pull_at_last(pair.writer, pair.puller, text(98))

    def work(seed, own, other):
        r = random.Random(seed)
        with contextlib.closing(Engine(own.address, namespace(), timeout_s=15)) as engine:
            for _ in range(25):
                prompt = text(2 * r.randrange(8), r.randint(1, 30))
                if r.random() < 0.4:
                    engine.store(prompt)
                elif r.random() < 0.05:
                    engine.clients[0].clear()
                elif isinstance(reply := begin_pull(engine, other, prompt), p.Wait):
                    wait_until(lambda: not engine.clients[0].is_fetching(reply.number))
                    load(engine, prompt, engine.hit(prompt))  # which checks what it gets

    tiers = pair.source, pair.puller
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4), tiers * 2, tiers[::-1] * 2))
    for tier, engine in zip(tiers, (pair.writer, pair.reader), strict=True):
        wait_until(lambda tier=tier: not tier.pulls().read_queue_bytes)
        counters = tier.pulls().counters
        assert (counters.failed_reads, counters.corrupt_reads) == (0, 0)
        assert counters.read_bytes > bytes_of(4)
        assert engine.clients[0].clear()
        assert tier.status().used_bytes == 0
