import gc
import random
import weakref

import pytest

from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.scheduling.constants import MAX_RECOSTED, OVERLOAD_QUEUE, TICK_S
from kvfold.router.scheduling.scheduler import QueuedRequest, QueueFull, Scheduler
from kvfold.router.scheduling.target import Target
from tests.wire import batch, prompt, stored, tokens

LONG = 2000  # blocks; about a second of prefill on a pod of unknown speed


class Fleet:
    def __init__(self, names="a", **options):
        self.index = PrefixIndex()
        self.scheduler = Scheduler(self.index.score, **options)
        self.targets = [Target(name, 0, "m", self.index.add_pod(name, "m")) for name in names]
        self.asked = 0

    def usable(self):
        self.asked += 1
        return self.targets

    def submit(self, blocks, now=0.0, start=None, **options):
        ids = prompt(blocks, 100_000 * (self.asked + 1) if start is None else start)
        request = QueuedRequest([Prompt(ids)], self.usable, **options)
        self.scheduler.submit(request, now)
        return request

    def tick_until_assigned(self, request, now):
        while not request.assigned:
            now += TICK_S
            self.scheduler.dispatch(now)
        return now

    def order(self, running, now=0.0):
        """In which the held requests go, if each is prefilled at once."""
        order = [running]
        for request in order:
            self.scheduler.first_token(request, now)
            order += self.scheduler.dispatch(now)
        return order[1:]


def test_a_long_prompt_with_no_byte_yet_holds_others_back_and_the_shortest_goes_first():
    fleet = Fleet()
    running, long, short = fleet.submit(LONG), fleet.submit(1000), fleet.submit(600)
    assert (running.is_prefilling, long.assigned, short.assigned) == (True, None, None)
    assert fleet.order(running) == [short, long]


def test_short_prompts_that_fit_one_step_are_not_held():
    fleet = Fleet()
    assert all(fleet.submit(20).assigned for _ in range(20))


def test_a_lower_priority_goes_first_whatever_its_length():
    fleet = Fleet()
    running = fleet.submit(LONG)
    last, plain, urgent = (fleet.submit(n, priority=p) for n, p in [(600, 1), (700, 0), (900, -1)])
    assert fleet.order(running) == [urgent, plain, last]


def test_a_long_wait_makes_up_for_length():
    fleet = Fleet()
    running, old = fleet.submit(4 * LONG), fleet.submit(700)
    new = fleet.submit(600, now=3.0)
    assert fleet.order(running, 3.0) == [old, new]


@pytest.mark.parametrize(("others", "is_passed"), [(0, False), (OVERLOAD_QUEUE, True)])
def test_a_very_long_prompt_is_passed_for_a_few_seconds_except_in_overload(others, is_passed):
    fleet = Fleet()
    running, long = fleet.submit(8 * LONG), fleet.submit(4 * LONG)
    for _ in range(others):
        fleet.submit(LONG, priority=1)
    short = fleet.submit(10, now=5.0)
    order = fleet.order(running, 5.0)
    assert (order.index(short) < order.index(long)) == is_passed


def test_the_cap_ends_any_wait():
    fleet = Fleet(max_wait_s=0.5)
    fleet.submit(LONG)
    starved = fleet.submit(600, priority=9)
    fleet.submit(600, now=0.4)
    assert fleet.scheduler.dispatch(0.49) == []
    assert fleet.scheduler.dispatch(0.5) == [starved]


@pytest.mark.parametrize(
    ("limits", "options"), [({"max_wait_s": 0}, {}), ({}, {"may_wait": False})]
)
def test_holding_can_be_turned_off(limits, options):
    fleet = Fleet(max_queued=0, **limits)
    assert all(fleet.submit(LONG, **options).assigned for _ in range(3))


def test_a_full_queue_refuses_only_what_it_would_have_to_hold():
    fleet = Fleet(max_queued=1)
    fleet.submit(LONG)
    held = fleet.submit(LONG)
    with pytest.raises(QueueFull):
        fleet.submit(10)
    assert list(fleet.scheduler.queue) == [held]
    other = QueuedRequest([Prompt(prompt(LONG))], lambda: [Target("b", 0, "other")])
    assert fleet.scheduler.submit(other, 0.0) == [other]


def test_a_held_request_follows_the_fleet():
    fleet = Fleet()
    fleet.submit(LONG)
    first, second = fleet.submit(LONG), fleet.submit(LONG + 1)
    fleet.targets.append(Target("b", 0, "m"))
    assert (fleet.scheduler.dispatch(0.2), first.assigned.target.name) == ([first], "b")
    fleet.targets.clear()
    assert (fleet.scheduler.dispatch(0.4), second.assigned, len(fleet.scheduler.queue)) == (
        [second],
        None,
        0,
    )


def test_the_hit_is_predicted_when_the_request_is_assigned():
    fleet = Fleet()
    running, held = fleet.submit(LONG, start=1000), fleet.submit(100, start=1000)
    fleet.targets[0].cache.apply(batch(stored(range(40), tokens(40))))
    assert fleet.order(running, 0.01) == [held]
    assert held.assigned.hit_tokens == 640


def test_events_end_an_unstreamed_prefill_though_its_last_block_is_never_announced():
    fleet = Fleet()
    running, held = fleet.submit(LONG, start=1000), fleet.submit(600)
    fleet.scheduler.recheck(running, 0.1)
    assert (running.is_prefilling, fleet.scheduler.dispatch(0.1)) == (True, [])
    fleet.targets[0].cache.apply(batch(stored(range(LONG), tokens(LONG))))
    fleet.scheduler.recheck(running, 0.2)
    assert (running.is_prefilling, fleet.scheduler.dispatch(0.2)) == (False, [held])


def test_a_pod_that_shows_no_progress_holds_nothing_for_whole_replies():
    fleet = Fleet()
    for now in range(0, 1000, 100):
        silent, held = fleet.submit(LONG, now), fleet.submit(600, now)
        assert 0.5 < fleet.tick_until_assigned(held, now) - now < 2
        for request in silent, held:
            fleet.scheduler.first_token(request, now + 60)  # the whole reply
            fleet.scheduler.finish(request, now + 60)


@pytest.mark.parametrize("lacking", ["token ids", "events"])
def test_nothing_is_held_for_a_prefill_whose_end_cannot_be_seen(lacking):
    fleet, prompts = Fleet(), [Prompt(prompt(LONG))] if lacking == "events" else []
    if lacking == "events":
        fleet.targets[0].cache = None
    for _ in range(5):
        assert fleet.scheduler.submit(
            QueuedRequest(prompts, fleet.usable, guessed_tokens=8192), 0.0
        )
    assert fleet.targets[0].backlog(0.0) > 5 * 8192
    assert fleet.submit(LONG, streams=True).assigned
    assert not fleet.submit(LONG).assigned


def test_one_stuck_request_does_not_hold_up_later_ones():
    fleet = Fleet()
    fleet.submit(LONG, streams=True)
    for now in range(5, 10):
        first = fleet.submit(100, now, streams=True)
        fleet.scheduler.first_token(first, now + 0.05)
        assert fleet.submit(600, now + 0.05).assigned


@pytest.mark.parametrize("tokens_per_s", [200, 5000])
def test_a_slow_pods_speed_is_learned_from_its_first_prefill(tokens_per_s):
    fleet = Fleet()
    took = 1600 / tokens_per_s
    fleet.scheduler.first_token(fleet.submit(100, streams=True), took)
    fleet.submit(100, took)
    assert 700 < fleet.targets[0].backlog(1.5 * took) < 900


def test_a_dispatch_prices_a_bounded_part_of_a_long_queue():
    fleet = Fleet()
    fleet.submit(LONG)
    for _ in range(10 * MAX_RECOSTED):
        fleet.submit(1)
    fleet.asked = 0
    assert fleet.scheduler.dispatch(0.2) == []
    assert fleet.asked == MAX_RECOSTED


def test_a_long_queue_for_one_model_does_not_hold_up_another():
    fleet = Fleet()
    fleet.submit(LONG)
    for _ in range(2 * MAX_RECOSTED):
        fleet.submit(1)
    elsewhere = [Target("b", 0, "other", fleet.index.add_pod("b", "other"))]
    running, held = (QueuedRequest([Prompt(prompt(LONG, s))], lambda: elsewhere) for s in (0, 1))
    assert [fleet.scheduler.submit(request, 0.0) for request in (running, held)] == [[running], []]
    assert fleet.order(running) == [held]


def test_requests_that_end_at_any_stage_leave_nothing_behind():
    fleet, rng, requests, seen = Fleet("abc"), random.Random(1), [], []
    for step in range(300):
        now = step / 100
        requests.append(fleet.submit(rng.randrange(900), now, rng.randrange(3), streams=step % 2))
        seen.append(weakref.ref(requests[-1]))
        rng.choice([fleet.scheduler.first_token, fleet.scheduler.recheck])(
            rng.choice(requests), now
        )
        if step % 3:
            fleet.scheduler.finish(requests.pop(rng.randrange(len(requests))), now)
        fleet.scheduler.dispatch(now)
    while requests:
        fleet.scheduler.finish(requests.pop(), 3.0)
    gc.collect()
    assert not any(request() for request in seen)
    assert not fleet.scheduler.unfinished
    for target in fleet.targets:
        assert (target.backlog(3.0), target.in_flight, target.context_tokens) == (0, 0, 0)
        assert (len(target.prefixes), target.prefills) == (0, [])


def test_an_arrival_at_a_long_queue_looks_at_no_other_request(monkeypatch):
    fleet, looked_at = Fleet(max_queued=500), []

    class Watched(QueuedRequest):
        def may_go(self, planned, now):
            looked_at.append(self)
            return super().may_go(planned, now)

    monkeypatch.setitem(globals(), "QueuedRequest", Watched)
    running, queued = fleet.submit(LONG), [fleet.submit(600) for _ in range(100)]
    looked_at.clear()
    queued += [fleet.submit(600) for _ in range(399)]
    short = fleet.submit(520)
    for _ in range(100):
        with pytest.raises(QueueFull):
            fleet.submit(600)
    assert len(looked_at) == 500
    order = fleet.order(running)
    assert (order[0], set(order[1:])) == (short, set(queued))


def test_a_full_queue_does_not_keep_a_request_from_an_idle_pod():
    fleet = Fleet(max_queued=50)
    for _ in range(51):
        fleet.submit(LONG)
    idle = Target("b", 0, "other")
    request = QueuedRequest([Prompt(prompt(4))], lambda: [idle])
    assert fleet.scheduler.submit(request, 0.0) == [request]
