"""Holding requests until an engine has room: enough to be fair, and never so much that it idles."""

from statistics import mean

import pytest

from kvfold.cext.cost.prefixes import Prefixes
from kvfold.indexer import Prompt
from kvfold.router.engines.load import Load
from kvfold.router.scheduling.claim import Claim
from kvfold.router.scheduling.constants import FIRST_WINDOW
from kvfold.router.scheduling.room import Room
from tests.router.scheduling.toy_fleet import Team, ToyFleet

FOR_EVER = 1e9
BOTTLENECKS = {  # the engines, and the flood
    "memory": ({}, {}),
    "sequences": ({"max_sequences": 8, "capacity": 10**6}, {}),
    "window": ({"window": 400}, {"prompt": 1500}),
    "shared prefix": ({}, {"prompt": 2400, "shared": 2048}),
}


def flood(tenant, engine, team):
    fleet, a = ToyFleet(**engine), Team(tenant, 40, **team)
    b = Team(tenant and "b", 1, prompt=100, replies=(20, 30))
    fleet.run(12, a).forget()
    for _ in range(10):
        fleet.run(1, a, b).run(2, a)
    return fleet


@pytest.mark.parametrize("case", BOTTLENECKS)
def test_a_flood_waits_in_the_gateway_and_the_engines_stay_busy(case):
    fair, plain = (flood(tenant, *BOTTLENECKS[case]) for tenant in ("a", ""))
    assert mean(fair.ends_waited_for["b"]) <= 1 < mean(plain.ends_waited_for[""]) / 5
    assert fair.tokens >= 0.95 * plain.tokens


@pytest.mark.parametrize("engine", [{"says_capacity": False}, {"capacity": 10**6}])
def test_an_unknown_or_ample_capacity_leaves_no_engine_idle(engine):
    fair, plain = (flood(tenant, engine, {}) for tenant in ("a", ""))
    assert fair.tokens >= 0.98 * plain.tokens


@pytest.mark.parametrize("seed", [0, 1])
def test_busy_tenants_get_work_by_weight_though_each_waits_past_the_longest_hold(seed):
    teams = Team("a", 25, weight=3), Team("b", 25, prompt=200, replies=(50, 200))
    fleet = ToyFleet(seed, max_wait_s=1)
    fleet.run(15, *teams).forget()
    fleet.run(60, *teams)
    assert fleet.work["a"] / fleet.work["b"] == pytest.approx(3, rel=0.1)


def fill(room, *, begin=True, now=0.0, most=1000, **fields):
    """Add claims of 100 tokens while they fit, and return them."""
    claims = []
    for _ in range(most):
        claim = Claim("a", 1, Prefixes(Prompt(())), 50, reply_tokens=100, **fields)
        if not room.fits(claim, now):
            break
        room.add(claim, streams=not begin)
        claims.append(claim)
    return claims


def test_an_engine_gets_a_burst_as_fast_as_it_starts_it():
    room, sent = Room(), []
    room.observe(Load(0, 0), FOR_EVER)
    for _ in range(5):
        sent.append(len(claims := fill(room, begin=False)))
        for claim in claims:
            room.first_token(claim)
    assert sent == [FIRST_WINDOW, 8, 8, 12, 18]


def test_an_engine_gets_at_once_as_many_as_it_has_run_before():
    room = Room()
    room.observe(Load(200, 0), FOR_EVER)
    assert len(fill(room, begin=False)) == 300


def test_streams_that_run_but_show_no_token_hold_up_no_others():
    room, running = Room(), 0
    for _ in range(10):
        room.observe(Load(running, 0), FOR_EVER)
        running += len(fill(room, begin=False))
    assert running > 200


def test_an_engine_with_no_readings_holds_nothing():
    assert len(fill(Room(), begin=False)) == 1000


@pytest.mark.parametrize("fields", [{"sequences": 50}, {"sequences": 50, "prompts": 50}])
def test_an_engine_is_not_emptied_for_more_sequences_than_it_can_run(fields):
    room = Room()
    claims = fill(room, most=11)
    for _ in range(2):
        room.observe(Load(11, 1, 0.5, 2000), FOR_EVER)
    for claim in claims[:2]:
        room.remove(claim)
    tokens = 50 * fields.get("prompts", 1)
    assert room.fits(Claim("a", 1, Prefixes(Prompt(())), tokens, reply_tokens=100, **fields), 0)


def test_replies_that_only_wait_to_be_read_take_no_room():
    room = Room()
    room.observe(Load(0, 0, 0.0, 1000), FOR_EVER)
    unread, sent = fill(room), []
    for running in 10, 4, 4, 10, 10:
        room.observe(Load(running, 0, running / 10, 1000), FOR_EVER)
        sent.append(len(fill(room)))
    assert (len(unread), sent) == (10, [0, 0, 6, 0, 0])


def test_each_choice_takes_memory():
    room = Room()
    room.observe(Load(0, 0, 0.0, 1000), FOR_EVER)
    assert len(fill(room, sequences=4)) == 4


def test_a_reading_that_has_expired_holds_nothing():
    room = Room()
    room.observe(Load(0, 0, 0.0, 1000), 5.0)
    assert (len(fill(room)), len(fill(room, now=5.0))) == (10, 1000)


def test_a_request_always_goes_to_an_engine_that_has_none_of_ours():
    room = Room()
    room.observe(Load(500, 400, 1.0, 100), FOR_EVER)
    assert len(fill(room)) == 1


def limited_to_10():
    room = Room()
    claims = fill(room, most=11)
    for _ in range(2):
        room.observe(Load(11, 1, 0.1, 10**6, 500.0), FOR_EVER)
    room.remove(claims[0])
    assert not fill(room)
    return room


def test_a_mistaken_limit_on_sequences_is_soon_dropped():
    room, running = limited_to_10(), 10
    for _ in range(5):
        room.observe(Load(running, 0, 0.1, 10**6, 500.0), FOR_EVER)
        running += len(fill(room))
    assert running > 1000


def test_a_restart_drops_the_limit():
    room = limited_to_10()
    room.observe(Load(10, 0, 0.1, 10**6, 3.0), FOR_EVER)
    assert len(fill(room)) == 1000


def test_a_request_that_waits_for_a_prefill_or_an_adapter_sets_no_limit():
    room = Room()
    fill(room, begin=False, most=2)
    for _ in range(5):
        room.observe(Load(2, 1, 0.1, 10**6), FOR_EVER)
    assert len(fill(room, most=5)) == 5
    room.observe(Load(7, 0, 0.1, 10**6), FOR_EVER)
    for _ in range(5):
        room.observe(Load(7, 2, 0.1, 10**6), FOR_EVER)
    assert len(fill(room, most=5)) == 5


def test_a_replica_gains_on_one_that_has_filled_the_engine():
    room = Room()
    room.observe(Load(100, 0, 1.0, 10_000), FOR_EVER)
    assert len(fill(room)) == 10


def test_a_small_request_does_not_count_on_a_gap_that_replies_may_have_filled():
    room, small = Room(), Claim("b", 1, Prefixes(Prompt(())), 20)
    room.observe(Load(0, 0, 0.0, 1050), FOR_EVER)
    claims = fill(room)
    assert not room.fits(small, 0.0)
    room.remove(claims[0])
    assert room.fits(small, 0.0)
