import random

import pytest

from kvfold.replay.simulator.baselines import POLICIES
from kvfold.replay.simulator.generated import generate_trace
from kvfold.replay.simulator.pod_model import Speeds
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.replay.simulator.trace import Request, Served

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
    return generate_trace().requests[:500]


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


def test_a_turn_is_loaded_on_another_pod_of_its_tier_while_its_own_is_full():
    blocker = request(20, 150, output=2000)._replace(blocks=[*range(8), *range(500, 642)])
    trace = [request(0, 100), blocker, request(30, 101)]
    setup = Setup(2, 512 * 200, tier_tokens=512 * 800, pods_per_tier=2, warmup=0.7)
    result = simulate(trace, "kvfold", setup)
    assert round(result.hit_ratio * 101) == 100
    assert result.ttft_max < 0.5


def test_small_blocks_hit_what_large_ones_cannot():
    trace = [Request(t, 100, 1, range(6), "", 16) for t in (0, 1)]
    assert simulate(trace, "kvfold", ONE_POD).hit_ratio == 96 / 200


def test_speeds_multiply_the_times():
    usual, slow = (
        simulate([request(0, 4, output=11)], "kvfold", Setup(1, warmup=0, speeds=speeds))
        for speeds in (Speeds(send_s=0), Speeds(3, 3, 0))
    )
    assert slow.tpot_mean == pytest.approx(3 * usual.tpot_mean, rel=1e-3)
    assert slow.ttft_mean == pytest.approx(3 * usual.ttft_mean, rel=1e-2)


def turns(arrival):
    """A prompt of 2 blocks with a reply of 3, and a turn that repeats both."""
    first = Request(0, 33, 48, [1, 2], "", 16, reply=[3, 4, 5], reply_id=3)
    return [first, Request(arrival, 100, 1, range(1, 7), "", 16, reply=(), follows=3)]


@pytest.mark.parametrize("arrival", [0.001, 10], ids=["too early", "in time"])
def test_a_turn_waits_for_the_reply_that_it_repeats_and_hits_it(arrival):
    result = simulate(turns(arrival), "kvfold", Setup(pods=2, warmup=0.5))
    assert result.hit_ratio == 0.8
    assert result.ttft_max < 0.02


def test_a_tier_keeps_replies_too():
    setup = Setup(2, tier_tokens=1000, pods_per_tier=2, warmup=0.5)
    assert simulate(turns(10), "round-robin", setup).hit_ratio == 0.8


@pytest.mark.parametrize(("reply", "hit"), [(None, 64), ((), 32)])
def test_a_cached_reply_that_nobody_repeats_takes_room(reply, hit):
    old, long = Request(0, 65, 1, range(4), "", 16), Request(1, 17, 64, [9], "", 16, reply=reply)
    trace = [old, long, Request(5, 49, 1, range(20, 23), "", 16), old._replace(arrival=9)]
    setup = Setup(1, 16 * 11, warmup=0.75)
    assert round(simulate(trace, "kvfold", setup).hit_ratio * 65) == hit


def test_what_was_cached_before_the_trace_is_on_the_pod_that_hit_it():
    first = request(0, 4)._replace(warm_blocks=3, served=Served(1, 1536, True))
    setup = Setup(2, warmup=0)
    hits = [simulate([first], name, setup).hit_ratio for name in ("as-recorded", "round-robin")]
    assert [round(hit * 2049) for hit in hits] == [1536, 0]
