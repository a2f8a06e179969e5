"""Requests of no tenant, and pods whose KV cache is full."""

import pytest

from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.engines.load import Load
from kvfold.router.scheduling import constants
from kvfold.router.scheduling.costs import Lookup
from kvfold.router.scheduling.scheduler import QueuedRequest, Scheduler
from kvfold.router.scheduling.target import Target
from tests.wire import batch, prompt, stored, tokens

CAPACITY = 16 * 1000


class Fleet:
    """Pod `a` runs one request, whose prompt takes 600 of its 1,000 blocks."""

    def __init__(self, names="a"):
        index = PrefixIndex()
        self.scheduler = Scheduler(index.score)
        self.targets = [Target(name, 0, "m", index.add_pod(name, "m")) for name in names]
        self.a = self.targets[0]
        self.running = self.submit(prompt(600, 500_000))
        assert self.running.assigned.target is self.a
        self.read(0.6)

    def submit(self, ids, now=0.0):
        request = QueuedRequest([Prompt(ids)], lambda: self.targets, streams=True)
        self.scheduler.submit(request, now)
        if request.assigned:
            self.scheduler.first_token(request, now)
        return request

    def read(self, used, now=0.0, requests=1):
        self.a.observe(Load(requests, 0, used, CAPACITY), now + constants.READING_TTL_S)

    def cache(self, blocks, **fields):
        self.a.cache.apply(batch(stored(range(blocks), tokens(blocks), **fields)))

    def memory_cost(self, ids, now=0.0):
        costs = self.scheduler.score(lookup := Lookup([Prompt(ids)]), self.targets, now)
        return lookup.candidate(costs, 0).cost.memory


@pytest.mark.parametrize("medium", ["GPU", "CPU"])
def test_a_hit_that_no_running_request_has_needs_room_too(medium):
    fleet = Fleet()
    fleet.cache(500, medium=medium)
    assert fleet.memory_cost(prompt(500)) == pytest.approx(16 * 100, abs=3)


def test_a_prefix_that_a_running_request_has_needs_none():
    fleet = Fleet()
    assert all(fleet.submit([*prompt(600, 500_000), n]).assigned for n in range(5))


def test_a_request_waits_for_room_and_one_that_fits_passes_it():
    fleet = Fleet()
    large, small = fleet.submit(prompt(500)), fleet.submit(prompt(20, 900_000))
    assert (large.assigned, small.assigned.target) == (None, fleet.a)
    fleet.scheduler.finish(fleet.running, 0.1)
    assert fleet.scheduler.dispatch(0.1) == [large]


def test_the_room_that_a_long_reply_took_is_free_before_the_next_reading():
    fleet = Fleet()
    second = fleet.submit(prompt(10, 900_000))
    fleet.read(1.0, requests=2)
    held = fleet.submit(prompt(100))
    assert fleet.scheduler.dispatch(0.1) == []
    fleet.scheduler.finish(second, 0.2)
    assert fleet.scheduler.dispatch(0.2) == [held]


def test_one_long_reply_is_not_taken_for_the_size_of_all():
    fleet = Fleet()
    fleet.read(0.8)
    assert all(fleet.submit(prompt(1, n)).assigned for n in range(5))


def test_a_model_that_keeps_only_a_window_needs_less():
    fleet = Fleet()
    fleet.read(0.15)
    requests = [fleet.submit(prompt(600, 100_000 * n)) for n in range(1, 5)]
    requests += [fleet.submit(prompt(600, 100_000 * n)) for n in (6, 7)]
    assert [bool(each.assigned) for each in requests] == [True] * 5 + [False]


def test_a_hit_is_given_up_once_no_reply_has_ended_there_for_long():
    fleet = Fleet("ab")
    fleet.cache(500)
    held = fleet.submit(prompt(500))
    assert fleet.scheduler.dispatch(0.1) == []
    assert fleet.scheduler.dispatch(1.0) == [held]
    assert held.assigned.target.name == "b"


def test_in_overload_no_hit_is_given_up_for_room():
    fleet = Fleet("ab")
    fleet.cache(500)
    for n in range(2 * constants.OVERLOAD_QUEUE):
        request = QueuedRequest([Prompt(prompt(500, n + 9))], lambda: [fleet.a])
        fleet.scheduler.submit(request, 0.0)
    assert len(fleet.scheduler.queue) == 2 * constants.OVERLOAD_QUEUE
    assert fleet.memory_cost(prompt(500), 4.0) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda fleet: fleet.read(0.6, requests=2),
        lambda fleet: fleet.a.share(1, 100, 0),
        lambda fleet: fleet.read(None),
        lambda fleet: fleet.read(0.6, now=-10.0),
    ],
    ids=["other clients", "another replica", "no figure", "an old reading"],
)
def test_nothing_waits_for_room_that_others_could_take_or_that_is_unknown(change):
    fleet = Fleet()
    change(fleet)
    assert fleet.submit(prompt(500)).assigned


def test_a_prompt_larger_than_the_cache_does_not_wait_for_an_idle_pod():
    fleet = Fleet()
    fleet.scheduler.finish(fleet.running, 0.0)
    assert fleet.submit(prompt(1100)).assigned


def test_of_several_prompts_only_the_first_must_fit():
    fleet = Fleet()
    request = QueuedRequest([Prompt(prompt(30, n)) for n in range(99)], lambda: fleet.targets)
    assert fleet.scheduler.submit(request, 0.0) == [request]
    fleet.scheduler.first_token(request, 0.0)
    assert fleet.submit(prompt(30, 900_000)).assigned


def test_a_guessed_length_does_not_wait():
    fleet = Fleet()
    request = QueuedRequest([], lambda: fleet.targets, guessed_tokens=8000)
    assert fleet.scheduler.submit(request, 0.0) == [request]


def test_a_prompt_that_is_being_loaded_counts_once():
    fleet = Fleet()
    fleet.a.observe(Load(1, 1, 0.6, CAPACITY), constants.READING_TTL_S)  # vLLM calls it waiting
    assert (fleet.memory_cost(prompt(390)), fleet.memory_cost(prompt(410)) > 0) == (0, True)


@pytest.mark.parametrize(("running", "used"), [(0, 0.0), (1, 0.3)])
def test_a_reply_that_only_a_slow_client_keeps_open_takes_no_room(running, used):
    fleet = Fleet()
    fleet.submit(prompt(300, 900_000))
    fleet.read(used, requests=running)
    assert fleet.submit(prompt(500)).assigned


def test_the_time_since_our_last_reply_says_nothing_of_a_pod_that_others_use():
    fleet = Fleet()
    fleet.read(0.6, now=9.0, requests=30)
    assert fleet.memory_cost(prompt(500), 10.0) == pytest.approx(16 * 100, abs=3)


def test_a_hit_is_not_given_up_for_a_pod_that_is_full_too():
    fleet = Fleet("ab")
    fleet.cache(500)
    b = fleet.targets[1]
    other = QueuedRequest([Prompt(prompt(900, 900_000))], lambda: [b])
    fleet.scheduler.submit(other, 3.0)
    fleet.scheduler.first_token(other, 3.0)
    b.observe(Load(1, 0, 0.9, CAPACITY), constants.READING_TTL_S)
    costs = fleet.scheduler.score(Lookup([Prompt(prompt(500))]), fleet.targets, 3.0)
    assert costs.ranked() == [0, 1]
