"""A hit in the pool is used only if loading it is sooner than computing it."""

import pytest

from kvfold.tier import protocol as p
from kvfold.tier.rates import LOAD_TTL_S, LoadRate
from tests.tier.rig import FULL, namespace, registration, text
from tests.tier.test_service import Bench

PROMPT, TOKENS = text(1, chunks=10), 320
WORKER, SCHEDULER, OTHER = range(3)


@pytest.fixture
def bench():
    bench = Bench(namespace([FULL], ranks=1))
    bench.join(WORKER, 0)
    bench.ask(SCHEDULER, registration(bench.space, None))
    bench.offer(WORKER, PROMPT, 0, lambda: (0,))
    bench.ask(WORKER, p.Commit())
    return bench


def load(bench, *times, chunks=10):
    for seconds in times:
        bench.ask(WORKER, p.PrepareRetrieve([p.Key(h, (0,)) for h in PROMPT.hashes(0, chunks)]))
        bench.now += seconds
        assert bench.ask(WORKER, p.Commit()).ok


def hit(bench, computing, peer=SCHEDULER):
    found = bench.ask(peer, p.Fetch(PROMPT.hashes(), 0, computing))
    assert found.known == 10  # so that nothing is copied again
    return found.hit


def test_an_engine_that_loads_slower_than_it_computes_gets_no_hit(bench):
    load(bench, 1.0, 1.0)
    bench.ask(OTHER, registration(bench.space, None, instance="other"))
    assert [hit(bench, rate) for rate in (0, TOKENS - 1, TOKENS + 1)] == [10, 10, 0]
    assert hit(bench, TOKENS + 1, OTHER) == 10
    status = bench.service.status()
    assert status.counters.declined_loads == 1
    assert [each.load_tokens_per_second for each in status.namespaces[0].clients] == [320, 320, 0]


@pytest.mark.parametrize(("times", "chunks"), [([1.0], 10), ([0.1, 1, 1, 1], 10), ([1.0] * 4, 7)])
def test_neither_stalls_nor_short_loads_lose_a_hit(bench, times, chunks):
    load(bench, *times, chunks=chunks)
    assert hit(bench, 1000) == 10


def test_a_slow_engine_is_measured_again(bench):
    load(bench, 1.0, 1.0)
    for seconds, then in (1.0, 0), (0.1, 10):
        bench.now += LOAD_TTL_S
        assert hit(bench, 1000) == 10
        load(bench, seconds)
        assert hit(bench, 1000) == then


def test_a_fetch_must_leave_time_for_the_load():
    rate = LoadRate()
    assert rate.rate_to_beat(1000) == 1000
    rate.add(4000, 1.0, 0.0)
    rate.add(4000, 1.0, 0.0)
    assert 1 / rate.rate_to_beat(1000) + 1 / 4000 == pytest.approx(1 / 1000)


def test_quick_loads_neither_lose_a_hit_nor_lower_the_rate(bench):
    load(bench, *[0.005] * 4)
    assert hit(bench, TOKENS / 0.004) == 10
    load(bench, 0.001, *[0.005] * 4)
    (worker, _) = bench.service.status().namespaces[0].clients
    assert worker.load_tokens_per_second == TOKENS * 1000


def test_a_stall_that_all_ranks_report_counts_once():
    ranks = range(10, 14)
    bench = Bench(namespace([FULL], ranks=len(ranks)), grains=200)
    bench.ask(SCHEDULER, registration(bench.space, None))
    for rank, peer in enumerate(ranks):
        bench.join(peer, rank)
        bench.offer(peer, PROMPT, 0, lambda: (0,))
        bench.ask(peer, p.Commit())
    for then in 10, 0:
        for peer in ranks:
            bench.ask(peer, p.PrepareRetrieve([p.Key(h, (0,)) for h in PROMPT.hashes()]))
        bench.now += 1.0
        assert all(bench.ask(peer, p.Commit()).ok for peer in ranks)
        assert hit(bench, 1000) == then
