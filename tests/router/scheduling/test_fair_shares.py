"""Whose turn it is, with one engine that runs one request at a time."""

from collections import Counter

import pytest

from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.engines.load import Load
from kvfold.router.scheduling.claim import Claim, Used
from kvfold.router.scheduling.constants import MAX_IN_TURN, MAX_LEAD, STEP_WORK
from kvfold.router.scheduling.scheduler import QueuedRequest, QueueFull, Scheduler
from kvfold.router.scheduling.target import Target
from tests.wire import batch, prompt, stored, tokens

FOR_EVER = 1e9


class Fleet:
    def __init__(self, names="p", **limits):
        self.index = PrefixIndex()
        self.scheduler = Scheduler(self.index.score, **limits)
        self.targets = [Target(name, 0, "m", self.index.add_pod(name, "m")) for name in names]
        for target in self.targets:
            target.observe(Load(0, 0, 0.0, 1), FOR_EVER)
        self.running, self.sent, self.now = [], 0, 0.0

    def submit(self, tenant, count=1, blocks=10, weight=1, start=None, max_reply=None, **options):
        for _ in range(count):
            self.sent += 1
            ids = prompt(blocks, 100_000 * self.sent if start is None else start)
            request = QueuedRequest([Prompt(ids)], lambda: self.targets, streams=True, **options)
            request.claim = Claim(tenant, weight, request.prefixes, len(ids), max_reply)
            self.running += self.scheduler.submit(request, self.now)
        return request

    def serve(self, count, each_s=0.0, **used):
        """End so many, each having used what its tenant has there. Return whose came next."""
        order = ""
        for _ in range(count):
            request, self.now = self.running.pop(0), self.now + each_s
            took = used.get(request.claim.tenant, Used(output_tokens=256))
            self.scheduler.shares.settle(request.claim, took, self.now)
            self.scheduler.finish(request, self.now)
            self.running += (released := self.scheduler.dispatch(self.now))
            order += "".join(each.claim.tenant for each in released)
        return order


@pytest.mark.parametrize("reply_tokens", [1, 256, 5000])
def test_a_newcomer_is_next_whatever_the_flood_was_taken_to_cost(reply_tokens):
    fleet, used = Fleet(), Used(output_tokens=reply_tokens)
    fleet.submit("a", 100)
    fleet.serve(10, a=used)
    fleet.submit("b", blocks=100)
    assert fleet.serve(2, a=used) == "ba"


def test_busy_tenants_take_turns_by_weight():
    fleet = Fleet()
    for tenant, weight in ("a", 3), ("b", 2), ("c", 1):
        fleet.submit(tenant, 40, weight=weight)
    assert Counter(fleet.serve(60)) == pytest.approx({"a": 30, "b": 20, "c": 10}, abs=1)


def test_an_idle_tenant_banks_no_credit():
    fleet = Fleet()
    fleet.submit("b")
    fleet.submit("a", 80)
    fleet.serve(50)
    fleet.submit("b", 20)
    assert Counter(fleet.serve(10)) == pytest.approx({"a": 5, "b": 5}, abs=1)


def test_what_a_tenant_had_of_an_idle_fleet_is_not_held_against_it():
    fleet = Fleet()
    fleet.submit("b")
    fleet.serve(1, b=Used(output_tokens=100_000))
    fleet.submit("a", 20)
    fleet.submit("b", 20)
    assert Counter(fleet.serve(10)) == pytest.approx({"a": 5, "b": 5}, abs=1)


def test_a_cached_prompt_costs_a_tenth():
    fleet = Fleet()
    fleet.targets[0].cache.apply(batch(stored(range(100), tokens(100))))
    fleet.submit("a", 60, blocks=100, max_reply=0, start=1000)
    fleet.submit("b", 60, blocks=100, max_reply=0)
    assert Counter(fleet.serve(55, a=Used(), b=Used())) == pytest.approx({"a": 50, "b": 5}, abs=1)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (Used(0, 0, 20), Used(0, 0, 80)),
        (Used(0, 0, 500), Used(0, 0, 2000)),
        (Used(1000, 830, 0), Used(1000, 0, 0)),
    ],
)
def test_the_estimate_gives_way_to_what_was_used(a, b):
    fleet = Fleet()
    fleet.submit("a", 150)
    fleet.submit("b", 150)
    fleet.serve(25, a=a, b=b)
    assert Counter(fleet.serve(100, a=a, b=b)) == pytest.approx({"a": 80, "b": 20}, abs=2)


def test_a_reply_that_shows_no_usage_is_charged_by_its_time():
    fleet = Fleet()
    fleet.submit("a", 40)
    fleet.serve(5, each_s=1)
    fleet.submit("b", 2)
    assert fleet.serve(1, each_s=1) == "b"
    order = fleet.serve(1, each_s=20, b=Used()) + fleet.serve(30, each_s=1)
    assert order.index("b") == pytest.approx(20, abs=3)


def test_requests_that_the_pod_refuses_cannot_keep_taking_the_next_turn():
    fleet = Fleet()
    fleet.submit("a", 10)
    fleet.submit("b", 5)
    assert Counter(fleet.serve(8, b=Used())) == pytest.approx({"a": 4, "b": 4}, abs=1)


def test_priority_comes_before_turns_and_a_tenants_shortest_goes_first():
    fleet = Fleet()
    fleet.submit("a")
    long, short = fleet.submit("b", blocks=50), fleet.submit("b", blocks=20)
    fleet.submit("a", 2, priority=-1)
    assert fleet.serve(3) == "aab"
    assert (fleet.running, long.assigned) == ([short], None)


def test_after_the_longest_hold_a_request_gets_its_turn_but_is_not_sent_to_a_full_engine():
    fleet = Fleet(max_wait_s=30)
    fleet.submit("a", 20)
    fleet.submit("b", 20, priority=1)
    assert fleet.serve(3) == "aaa"
    assert fleet.scheduler.dispatch(1000.0) == []
    assert fleet.serve(1, each_s=1000) == "b"


def test_after_the_longest_hold_a_long_request_passes_its_tenants_short_ones():
    fleet = Fleet(max_wait_s=1)
    fleet.submit("a")
    long = fleet.submit("a", blocks=3000)
    for _ in range(3):
        assert not long.assigned
        fleet.submit("a")
        fleet.serve(1, each_s=0.4)
    assert long.assigned


def test_a_tenant_with_a_long_queue_takes_no_more_turns():
    fleet = Fleet()
    fleet.submit("a", 3 * MAX_IN_TURN)
    fleet.submit("b", 2 * MAX_IN_TURN)
    assert Counter(fleet.serve(200)) == pytest.approx({"a": 100, "b": 100}, abs=1)


def test_with_no_hold_nothing_waits():
    fleet = Fleet(max_wait_s=0)
    fleet.submit("a", 5)
    assert len(fleet.running) == 5


def test_a_tenant_that_is_always_passed_lets_others_bank_only_so_much():
    fleet, used = Fleet(), Used(int(MAX_LEAD) // 10, 0, 0)
    fleet.submit("c", 2, priority=1)
    fleet.submit("a", 100)
    fleet.serve(50, a=used)
    fleet.submit("b", 50)
    assert fleet.serve(20, a=used, b=used).index("a") <= 10


def test_a_full_queue_refuses_only_the_tenant_that_filled_it():
    fleet = Fleet(max_queued=3)
    fleet.submit("a", 4)
    with pytest.raises(QueueFull):
        fleet.submit("a")
    fleet.submit("b", 3)
    assert sorted(fleet.serve(6)) == [*"aaabbb"]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_a_newcomer_takes_whichever_engine_gets_room(first_to_end):
    fleet = Fleet("pq")
    fleet.submit("a", 20)
    fleet.submit("b")
    fleet.running.insert(0, fleet.running.pop(first_to_end))
    assert fleet.serve(1) == "b"


def test_a_request_waits_for_a_full_engine_that_has_much_of_its_prompt():
    fleet = Fleet("pq")
    fleet.targets[0].cache.apply(batch(stored(range(300), tokens(300))))
    first, second = (fleet.submit("a", blocks=300, start=1000) for _ in range(2))
    assert (first.assigned.target.name, second.assigned) == ("p", None)


def test_a_request_from_before_there_were_tenants_is_not_left_behind():
    fleet = Fleet()
    fleet.submit("a", blocks=2000)
    plain = QueuedRequest([Prompt(prompt(2000))], lambda: fleet.targets)
    fleet.scheduler.submit(plain, 0.0)
    fleet.submit("a", 3)
    assert fleet.scheduler.dispatch(5.0) == [plain]


def test_requests_that_leave_at_any_stage_leave_nothing_behind():
    fleet = Fleet("pq")
    requests = [fleet.submit(tenant, start=number % 2) for number, tenant in enumerate("abcabca")]
    for request in requests[1::2] + requests:
        fleet.scheduler.finish(request, 0.0)
        fleet.scheduler.dispatch(0.0)
    assert not fleet.scheduler.shares.has_waiting
    for room in (target.room for target in fleet.targets):
        assert (room._sequences, room._prompts.tokens, room._reply_tokens) == (0, 0, 0)
        assert (len(room._prompts.counts), room._starting) == (0, set())


def test_a_deep_queue_sends_no_more_prefill_ahead_than_a_step():
    fleet = Fleet()
    fleet.targets[0].observe(Load(0, 0), FOR_EVER)
    fleet.submit("a", 30, blocks=250)
    fleet.scheduler.dispatch(0.0)
    assert fleet.targets[0].backlog(0.0) <= STEP_WORK
