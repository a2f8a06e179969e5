"""Hits in a tier, priced by its measured rates."""

from typing import NamedTuple

import pytest

from kvfold.cext.cost.load import work
from kvfold.config import MediumWeights
from kvfold.decoder.tier_rates import Rate, TierRates
from kvfold.indexer import Prompt
from kvfold.router.routing.scores import scores_of
from kvfold.router.scheduling import constants
from kvfold.router.scheduling.costs import Lookup
from kvfold.router.scheduling.scheduler import QueuedRequest, Scheduler
from kvfold.router.scheduling.target import Target

SPEED, LENGTH = 10_000, 4001  # work a second, and tokens
NOW = 1e6  # so long a prefill leaves nothing of the first guess at its speed
FAST, SLOW = Rate(10 * SPEED), Rate(SPEED / 2)


class Hit(NamedTuple):
    pod: object
    hit_tokens: int
    by_medium: dict
    score: float
    in_pool: int


class Cache(NamedTuple):
    name: str
    block_size: int = 16


class Fleet:
    def __init__(self, **weights):
        self.hits, self.targets, self.weights = [], [], MediumWeights(**weights)
        self.scheduler = Scheduler(lambda *_: self.hits)
        self.scheduler.set_weights(self.weights)

    def add(self, held, rates, address=None, namespace="n", in_pool=None, is_timed=True):
        target = Target(name := f"pod{len(self.targets)}", 0, "m", cache := Cache(name))
        if is_timed:
            prefixes = Lookup([]).prefixes
            prefill = target.start(prefixes, 1, NOW * SPEED, 0.0, is_watched=True)
            target.advance(prefill, 0, NOW, timed=True)
            target.end(prefixes, 1, NOW)
        target.tier = TierRates(rates, namespace, address)
        if held:
            score = sum(n * getattr(self.weights, medium) for medium, n in held.items())
            in_pool = held.get("CPU", 0) if in_pool is None else in_pool
            self.hits.append(Hit(cache, sum(held.values()), held, score, in_pool))
        self.targets.append(target)
        return target

    def price(self, target, may_pull=True):
        self.lookup = Lookup([Prompt(range(LENGTH))])
        self.lookup.may_pull = may_pull
        self.costs = self.scheduler.score(self.lookup, self.targets, NOW)
        return self.lookup.candidate(self.costs, self.targets.index(target))


@pytest.fixture(autouse=True)
def _times_alone(monkeypatch):
    monkeypatch.setattr(constants, "MIN_LOAD_WORK", 0.0)


def rest(hit):
    return work(hit, LENGTH, constants.ATTENTION_TOKENS)


@pytest.mark.parametrize(
    ("rates", "hit", "loading"),
    [
        ({"CPU": FAST, "STORAGE": Rate(4 * SPEED)}, 4000, 300 + 500),
        ({"CPU": FAST, "STORAGE": Rate(4 * SPEED, 0.05)}, 4000, 300 + 500 + 500),
        ({"CPU": FAST, "STORAGE": Rate(4 * SPEED, 0.2)}, 2000, 100),  # behind a queue
        ({"CPU": FAST, "STORAGE": Rate(1.2 * SPEED)}, 2000, 100),  # sooner, but not clearly
        ({"CPU": FAST, "STORAGE": SLOW}, 2000, 100),
        ({"CPU": SLOW, "STORAGE": FAST}, 1000, 0),
        ({"CPU": FAST}, 4000, 100 + 0.7 * 2000),
        ({"STORAGE": FAST}, 4000, 0.2 * 3000 + 200),
    ],
)
def test_a_hit_costs_its_time_and_is_left_if_computing_is_sooner(rates, hit, loading):
    fleet = Fleet()
    chosen = fleet.price(fleet.add({"GPU": 1000, "CPU": 1000, "STORAGE": 2000}, rates))
    assert (chosen.hit_tokens, chosen.cost.prefill) == (hit, pytest.approx(rest(hit) + loading))
    (pod,) = scores_of(fleet.lookup, fleet.costs, fleet.targets).pods
    assert (pod.hit_tokens, pod.score) == (4000, 1000 + 800 + 600)


def test_a_weight_that_is_set_overrules_a_rate():
    fleet = Fleet(cpu=0.8)
    chosen = fleet.price(fleet.add({"CPU": 4000}, {"CPU": SLOW}))
    assert chosen.hit_tokens == 4000
    assert chosen.cost == fleet.price(fleet.add({"CPU": 4000}, {})).cost


def test_no_hit_is_left_on_a_guess_at_the_pod_s_speed():
    fleet = Fleet()
    assert fleet.price(fleet.add({"CPU": 4000}, {"CPU": SLOW}, is_timed=False)).hit_tokens == 4000


def test_a_quick_load_still_pays_for_a_second_copy(monkeypatch):
    monkeypatch.undo()
    fleet = Fleet()
    cost = fleet.price(fleet.add({"CPU": 4000}, {"CPU": Rate(1e12)})).cost
    assert cost.prefill == pytest.approx(rest(4000) + 0.2 * 4000)
    assert cost.recompute == pytest.approx(constants.RECOMPUTE_WEIGHT * 0.2 * 4000)


@pytest.mark.parametrize(
    ("link", "hit", "loading"),
    [({"REMOTE": Rate(5 * SPEED)}, 3000, 200 + 400), ({"REMOTE": SLOW}, 1000, 0), ({}, 1000, 0)],
)
def test_the_longest_pool_is_named_and_credited_if_its_link_is_fast(link, hit, loading):
    fleet = Fleet()
    target = fleet.add({"GPU": 1000}, {"CPU": FAST} | link, "own:1")
    fleet.add({"CPU": 2000}, {}, "short:1")
    source = fleet.add({"GPU": 3500}, {}, "long:1", in_pool=3000)
    fleet.add({"CPU": 4000}, {}, "other:1", namespace="other weights")
    closed = fleet.add({"CPU": 4000}, {})
    chosen = fleet.price(target)
    assert (chosen.hit_tokens, chosen.cost.prefill) == (hit, pytest.approx(rest(hit) + loading))
    assert [fleet.lookup.pull_from(each) for each in (target, source, closed)] == [
        "long:1",
        None,
        None,
    ]
    assert fleet.price(target, may_pull=False).hit_tokens == 1000
    assert fleet.lookup.pull_from(target) is None


@pytest.mark.parametrize(
    ("held", "address"), [({"GPU": 2900}, "own:1"), ({}, "source:1"), ({}, None)]
)
def test_no_pull_is_for_a_small_gain_or_from_itself_or_by_a_tier_without_pulls(held, address):
    fleet = Fleet()
    target = fleet.add(held, {"REMOTE": FAST}, address)
    fleet.add({"CPU": 3000}, {}, "source:1")
    assert fleet.price(target).hit_tokens == sum(held.values())
    assert fleet.lookup.pull_from(target) is None


@pytest.mark.parametrize(
    ("disk", "link", "hit", "wait"),
    [(10, 2, 3500, 300), (2, 10, 3500, 1500), (10, 1, 3000, 300), (0.5, 10, 3500, 350)],
)
def test_as_in_the_tier_a_pull_brings_what_lies_beyond_the_disk_s_share(disk, link, hit, wait):
    fleet, rates = Fleet(), {"STORAGE": Rate(disk * SPEED), "REMOTE": Rate(link * SPEED)}
    target = fleet.add({"STORAGE": 3000}, rates, "own:1")
    fleet.add({"CPU": 3500}, {}, "source:1")
    chosen = fleet.price(target)
    assert chosen.hit_tokens == hit
    assert chosen.cost.prefill == pytest.approx(rest(hit) + 0.2 * hit + wait)


def test_a_hit_that_is_declined_does_not_pass_for_a_finished_prefill():
    fleet = Fleet()
    target = fleet.add({"STORAGE": 4000}, {"STORAGE": SLOW})
    request = QueuedRequest([Prompt(range(LENGTH))], lambda: [target])
    assert fleet.scheduler.submit(request, NOW) == [request]
    fleet.scheduler.recheck(request, NOW + 0.05)
    assert request.is_prefilling
    assert target.backlog(NOW + 0.05) == pytest.approx(rest(0) - 0.05 * SPEED)
    fleet.hits[:] = [Hit(target.cache, 4000, {"GPU": 4000}, 4000.0, 0)]
    fleet.scheduler.recheck(request, NOW + 0.4)
    assert not request.is_prefilling
