import json
import random

import pytest

from kvfold.replay.simulator.baselines import POLICIES
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.replay.simulator.trace import Request, generate_trace, read_trace

ONE_POD = Setup(pods=1, warmup=0)


def request(arrival, blocks, output=1, first=0):
    return Request(arrival, 512 * blocks + 1, output, list(range(first, first + blocks)), "")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_lone_request_takes_the_models_time(policy):
    result = simulate([request(0, 20, output=101)], policy, ONE_POD)
    length = 10_241  # two steps
    prefill = 2 * 6e-3 + 25e-6 * length + 1e-9 * length**2 / 2
    assert result.ttft_mean == pytest.approx(3e-3 + 1e-7 * length + prefill, abs=1e-6)
    assert result.tpot_mean == pytest.approx(6e-3 + 25e-6 + 45e-9 * (length + 50.5), abs=1e-6)


def test_an_arrival_waits_for_one_decode_step_and_not_for_the_reply():
    alone = simulate([request(1, 2, first=50)], "round-robin", ONE_POD)
    trace = [request(0, 2, output=1000), request(1, 2, first=50)]
    beside = simulate(trace, "round-robin", Setup(pods=1, warmup=0.5))
    assert 0 < beside.ttft_mean - alone.ttft_mean < 0.0062


def test_a_request_waits_for_the_memory_that_running_ones_pin():
    trace = [request(0, 6, output=500), request(0.1, 6, first=50)]
    assert simulate(trace, "round-robin", Setup(1, 10 * 512)).ttft_max > 3
    assert simulate(trace, "round-robin", Setup(1, 14 * 512)).ttft_max < 0.2


def test_eviction_takes_the_tail_and_a_tier_brings_it_back_at_a_cost():
    trace = [request(0, 8), request(10, 6, first=50), request(20, 8)]
    evicted, loaded, kept = (
        simulate(trace, "kvfold", Setup(1, 512 * blocks, 512 * tier, warmup=0.7))
        for blocks, tier in [(10, 0), (10, 20), (20, 0)]
    )
    assert [round(r.hit_ratio * 4097) for r in (evicted, loaded, kept)] == [3 * 512, 4096, 4096]
    assert loaded.ttft_mean - kept.ttft_mean == pytest.approx(5 * 512 * 5e-6, abs=2e-6)


@pytest.mark.parametrize(("pods_per_tier", "hit"), [(1, 0), (2, 4096)])
def test_pods_that_share_a_tier_load_each_others_blocks(pods_per_tier, hit):
    setup = Setup(2, tier_tokens=10_000, pods_per_tier=pods_per_tier, warmup=0.5)
    result = simulate([request(0, 8), request(9, 8)], "round-robin", setup)
    assert round(result.hit_ratio * 4097) == hit


@pytest.fixture(scope="module")
def chats():
    return generate_trace()[:500]


@pytest.mark.parametrize("policy", ["kvfold", "llm-d", "smg", "lmetric", "min-ttft"])
def test_routing_by_cache_beats_routing_without(chats, policy):
    ours = simulate(chats, policy, Setup(pods=4))
    for blind in "round-robin", "least-loaded":
        theirs = simulate(chats, blind, Setup(pods=4))
        assert ours.hit_ratio > theirs.hit_ratio
        assert ours.ttft_mean < theirs.ttft_mean


@pytest.mark.parametrize("longest", [2, 40])
def test_one_saturated_pod_loses_no_throughput_by_holding(longest):
    rng = random.Random(0)
    trace = [request(i / 200, rng.randint(1, longest), 20, 100 * i) for i in range(80)]
    held, sent = (simulate(trace, policy, ONE_POD) for policy in ("kvfold", "round-robin"))
    assert held.ttft_max <= 1.02 * sent.ttft_max
    assert held.ttft_mean < sent.ttft_mean


def test_arrivals_that_share_a_timestamp_are_spread_in_order_up_to_the_next(tmp_path):
    lines = [
        {"timestamp": stamp, "input_length": 600 + i, "output_length": 1, "hash_ids": [0, i]}
        for i, stamp in enumerate([5000, 5000, 5000, 8000])
    ]
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    a, b, c, d = trace = read_trace(path)
    assert 0 < a.arrival < b.arrival < c.arrival < d.arrival == 3
    assert [r.prompt_tokens for r in trace] == [600, 601, 602, 603]
    assert read_trace(path) == trace != read_trace(path, seed=1)
