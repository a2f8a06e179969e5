"""Leases and eviction, against a real server."""

import pytest

from kvfold.tier.allocator import ALIGNMENT
from tests.servers import wait_until
from tests.tier.rig import namespace, text

CHUNK_BYTES = 3 * 2 * ALIGNMENT  # three groups on two ranks
POOL = 12  # chunks


@pytest.fixture
def small(start_tier, transport):
    return start_tier(transport, size=POOL * CHUNK_BYTES)


@pytest.fixture
def hasty(start_tier, transport):
    return start_tier(transport, size=POOL * CHUNK_BYTES, flags=["--lease-seconds", "1.5"])


def flood(engine, first_seed=100):
    for seed in range(first_seed, first_seed + 2 * POOL):
        engine.store(text(seed, chunks=1))


@pytest.mark.parametrize("salt", [None, "tenant"])
def test_a_lookup_holds_nothing(small, start_engine, salt):
    engine, prompt = start_engine(small), text(1, salt=salt)
    assert engine.store(prompt)
    assert engine.hit(prompt) == 4
    assert small.status().leases == 0
    assert engine.store(text(2, chunks=POOL))
    assert (engine.hit(prompt), engine.hit(text(2, chunks=POOL))) == (0, POOL)


def test_a_prefix_is_evicted_from_its_end_and_the_least_recently_used_first(small, start_engine):
    engine, first, second = start_engine(small), text(1, chunks=3), text(2, chunks=POOL - 3)
    assert engine.store(first)
    assert engine.store(second)
    assert engine.store(text(3, chunks=1))
    assert engine.hit(first) == 2  # which uses it
    assert engine.store(text(4, chunks=1))
    assert (engine.hit(first), engine.hit(second)) == (2, POOL - 4)
    assert engine.load(first, 0, 2)


def test_a_prompt_larger_than_the_pool_keeps_its_start(small, start_engine):
    engine, prompt = start_engine(small), text(1, chunks=3 * POOL)
    engine.store(prompt)
    assert engine.hit(prompt) == POOL
    assert engine.load(prompt, 0, POOL)


def test_a_chunk_that_is_being_read_is_not_evicted(small, start_engine, start_rank):
    engine, reader = start_engine(small), start_rank(small)
    assert engine.store(text(1))
    reader.begin("load", 1)
    flood(engine)
    assert (small.status().leases, engine.hit(text(1))) == (1, 4)
    assert reader.finish()
    assert small.status().leases == 0


def test_a_slow_writers_memory_goes_to_nobody_and_is_never_read(hasty, start_engine, start_rank):
    engine = start_engine(hasty, namespace(mla=True))
    writer = start_rank(hasty, mla=True)
    writer.begin("store", 1)
    wait_until(lambda: hasty.status().counters.expired_leases == 1)
    assert (engine.hit(text(1)), hasty.status().leases) == (0, 0)
    rest = text(2, chunks=2 * POOL)
    engine.store(rest)
    kept = engine.hit(rest)
    assert kept >= 2 * POOL - 4
    assert not writer.finish()  # having written the rest of its bytes
    assert engine.load(rest, 0, kept)
    assert engine.hit(text(1)) == 0
    assert engine.store(rest)
    assert engine.hit(rest) == 2 * POOL


def test_ranks_that_read_past_their_lease_get_a_clean_miss(hasty, start_engine, start_rank):
    engine = start_engine(hasty, namespace(mla=True))
    readers = [start_rank(hasty, rank, mla=True) for rank in (0, 1)]
    assert engine.store(text(1))
    for reader in readers:
        reader.begin("load", 1)
    wait_until(lambda: hasty.status().counters.expired_leases == 2)
    flood(engine)
    assert engine.hit(text(1)) == 0
    assert [reader.finish() for reader in readers] == [False, False]


def test_clearing_spoils_the_copies_under_way(small, start_engine, start_rank):
    engine, writer = start_engine(small), start_rank(small)
    assert engine.store(text(1))
    writer.begin("store", 2)
    assert engine.clients[0].clear()
    assert not writer.finish()
    assert (engine.hit(text(1)), small.status().used_bytes) == (0, 0)
