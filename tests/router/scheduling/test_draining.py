"""Whatever happens in whatever order, the queue drains and every count returns to zero."""

import contextlib
import random

import pytest

from kvfold.indexer import Prompt
from kvfold.router.engines.load import Load
from kvfold.router.scheduling.claim import Claim, Used
from kvfold.router.scheduling.scheduler import QueuedRequest, QueueFull, Scheduler
from kvfold.router.scheduling.target import Target

FOR_EVER = 1e9
WEIGHTS = {"a": 1, "b": 3, "c": 0.01, "": 0}  # the last is no tenant, as before a reload


class Chaos:
    def __init__(self, seed):
        self.dice, self.now, self.open = random.Random(seed), 0.0, []
        self.scheduler = Scheduler(lambda *_: [], max_queued=20)
        self.targets = [Target(name, 0, "m") for name in "pqr"]
        self.usable = self.targets

    def submit(self):
        pick = self.dice.choice
        prompts = [Prompt([pick([1, 2])] * pick([1, 100, 9000])) for _ in range(pick([0, 1, 1, 3]))]
        options = {"streams": pick([True, False]), "may_wait": self.dice.random() < 0.95}
        request = QueuedRequest(prompts, lambda: self.usable, 50, None, pick([0, 0, 1]), **options)
        if tenant := pick(list(WEIGHTS)):
            count = max(1, len(prompts))
            asks = request.prompt_tokens, pick([None, 0, 1, 5000]), count * pick([1, 1, 99]), count
            request.claim = Claim(tenant, WEIGHTS[tenant], request.prefixes, *asks)
        with contextlib.suppress(QueueFull):
            self.scheduler.submit(request, self.now)
        self.open.append(request)

    def begin(self):
        if self.open:
            self.scheduler.first_token(self.dice.choice(self.open), self.now)

    def end(self, request=None):
        if self.open:
            self.open.remove(request := request or self.dice.choice(self.open))
            if request.claim and request.assigned:
                used = Used(*self.dice.choices([None, 0, 7, 4000], k=3))
                self.scheduler.shares.settle(request.claim, used, self.now)
            self.scheduler.finish(request, self.now)

    def read(self):
        pick = self.dice.choice
        running, waiting = pick([0, 1, 3, 50]), pick([0, 0, 2])
        memory = pick([None, 0.0, 0.5, 1.0]), pick([None, 100, 20_000])
        load = Load(running + waiting, waiting, *memory, self.dice.random())
        pick(self.targets).observe(load, self.now + pick([5, FOR_EVER]))

    def cordon(self):
        self.usable = self.dice.sample(self.targets, self.dice.choice([1, 2, 3]))

    def dispatch(self):
        self.now += self.dice.choice([0, 0.01, 0.2, 5])
        self.scheduler.dispatch(self.now)


@pytest.mark.parametrize("seed", range(20))
def test_everything_drains_and_leaves_nothing_behind(seed):
    chaos = Chaos(seed)
    steps = chaos.submit, chaos.begin, chaos.end, chaos.read, chaos.cordon, chaos.dispatch
    for step in chaos.dice.choices(steps, [8, 3, 4, 2, 0.3, 3], k=400):
        step()
    scheduler = chaos.scheduler
    while chaos.open:
        left = [request for request in chaos.open if request not in scheduler.queue]
        for request in left:
            chaos.end(request)
        assert scheduler.dispatch(chaos.now) or not scheduler.queue, "it waits for idle engines"
    assert not scheduler.shares.has_waiting
    assert not scheduler.unfinished
    assert not any(each.waiting or each.running for each in scheduler.shares._accounts.values())
    for target in chaos.targets:
        assert not any([target.in_flight, target.context_tokens, target.prefixes, target.prefills])
        room = target.room
        assert not any([room._sequences, room._ended, room._prompts.tokens, room._reply_tokens])
        assert not any([room._prompts.counts, room._starting])
        assert not any([target.prompts.tokens, target.prompts.counts])
