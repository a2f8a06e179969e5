"""Engines that admit as vLLM does, first come first served, behind a real `Scheduler`."""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from kvfold.indexer import Prompt
from kvfold.router.engines.load import Load
from kvfold.router.scheduling.claim import Claim, Used
from kvfold.router.scheduling.constants import READING_TTL_S
from kvfold.router.scheduling.scheduler import QueuedRequest, Scheduler
from kvfold.router.scheduling.target import Target

STEPS_A_SECOND = 20


@dataclass
class Team:
    """Keeps `streams` requests open. With no name, it is no tenant."""

    name: str
    streams: int = 50
    weight: float = 1
    prompt: int = 500
    replies: tuple = (20, 100)
    shared: int = 0  # tokens that all of its prompts begin with
    priority: int = 0
    open: int = 0


@dataclass(eq=False)
class Job:
    team: Team
    request: QueuedRequest
    reply: int
    ends_before: int
    made: int = 0


@dataclass
class Engine:
    target: Target
    capacity: int = 5000
    max_sequences: int = 256
    window: int = 10**9  # the most tokens that a sequence holds
    says_capacity: bool = True
    running: list = field(default_factory=list)
    waiting: deque = field(default_factory=deque)

    def used(self, *more):
        jobs = [*self.running, *more]
        shared = sum({job.team.name: job.team.shared for job in jobs}.values())
        own = (job.team.prompt - job.team.shared + job.made for job in jobs)
        return shared + sum(min(tokens, self.window) for tokens in own)

    def step(self):
        while self.used() > self.capacity:
            self.waiting.appendleft(self.running.pop())
        while self.waiting and len(self.running) < self.max_sequences:
            if self.used(self.waiting[0]) > self.capacity:
                break
            self.running.append(self.waiting.popleft())
        for job in self.running:
            job.made += 1

    def load(self):
        waiting, capacity = len(self.waiting), self.capacity if self.says_capacity else None
        return Load(len(self.running) + waiting, waiting, self.used() / self.capacity, capacity)


class ToyFleet:
    def __init__(self, seed=0, pods=2, max_wait_s=30.0, **engine):
        self.scheduler = Scheduler(lambda *_: [], max_wait_s)
        self.engines = {
            t: Engine(t, **engine) for t in (Target(str(n), 0, "m") for n in range(pods))
        }
        self.jobs, self.steps, self.ends = {}, 0, 0
        self._dice, self._numbers = random.Random(seed), itertools.count(1)
        self.forget()
        for target, each in self.engines.items():
            target.observe(each.load(), READING_TTL_S)

    def forget(self):
        self.work, self.tokens, self.ends_waited_for = Counter(), 0, {}

    def run(self, seconds, *teams):
        for _ in range(seconds * STEPS_A_SECOND):
            self.steps += 1
            now = self.steps / STEPS_A_SECOND
            for team in teams:
                while team.open < team.streams:
                    self._send(self.scheduler.submit(self._request(team), now))
            self._send(self.scheduler.dispatch(now))
            jobs = len(self.jobs)
            for engine in self.engines.values():
                self._step(engine, now)
            self.ends += len(self.jobs) < jobs  # replies that end together are one wait
        return self

    def _request(self, team):
        own = [next(self._numbers)] * (team.prompt - team.shared)
        prompts, targets = [Prompt([0] * team.shared + own)], lambda: self.engines
        request = QueuedRequest(prompts, targets, priority=team.priority, streams=True)
        if team.name:
            request.claim = Claim(team.name, team.weight, request.prefixes, team.prompt)
        self.jobs[request] = Job(team, request, self._dice.randint(*team.replies), self.ends)
        team.open += 1
        return request

    def _send(self, released):
        for request in released:
            self.engines[request.assigned.target].waiting.append(self.jobs[request])

    def _step(self, engine, now):
        engine.step()
        if self.steps % STEPS_A_SECOND == 0:
            engine.target.observe(engine.load(), now + READING_TTL_S)
        self.tokens += len(engine.running)
        for job in list(engine.running):
            team, request = job.team, job.request
            if job.made == 1:
                self.scheduler.first_token(request, now)
                self.ends_waited_for.setdefault(team.name, []).append(self.ends - job.ends_before)
            if job.made == job.reply:
                engine.running.remove(job)
                if claim := request.claim:
                    self.scheduler.shares.settle(claim, Used(team.prompt, 0, job.reply), now)
                    self.work[team.name] += claim.work_for(team.prompt, 0, job.reply)
                self.scheduler.finish(request, now)
                del self.jobs[request]
                team.open -= 1
