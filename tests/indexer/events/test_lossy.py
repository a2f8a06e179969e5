"""A sequencer on a network that drops, delays and repeats, while pod and gateway restart."""

import random
from collections import deque

import pytest

from kvfold.indexer import PrefixIndex
from kvfold.indexer.core import snapshot
from kvfold.indexer.events.sequencer import REPLAY_SILENCE_S, Sequencer
from kvfold.replay.pod.block_pool import BlockPool
from tests.wire import batch


class Life:
    """One process of the pod, and the answers that a loss-free index gave after each batch."""

    def __init__(self, dice, probes, buffer_steps):
        self.dice, self.probes = dice, probes
        self.engine = BlockPool(dice.choice(["full", "swa", "mamba"]), blocks=60)
        self.buffer = deque(maxlen=buffer_steps)
        self.index = PrefixIndex()
        self.cache = self.index.add_pod("a", "m")
        self.answers = []

    def publish(self):
        request = self.engine.admit(self.dice.choice(self.probes), 1)
        self.engine.step(request, 0)
        self.engine.finish(request)
        payload = batch(*self.engine.take_events(), ts=self.dice.random())
        self.cache.apply(payload)
        seq = len(self.answers)
        self.buffer.append((seq, payload))
        self.answers.append(answers(self.index, self.cache, self.probes))
        return seq, payload


def answers(index, cache, probes):
    return cache.blocks, [[hit.hit_tokens for hit in index.score("m", ids)] for ids in probes]


class World:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        stems = [dice.choices(range(1000), k=dice.randint(20, 150)) for _ in range(3)]
        self.probes = [dice.choice(stems) + dice.choices(range(1000), k=50) for _ in range(8)]
        self.buffer_steps = dice.choice([0, 5, 30, 1000, 1000])
        self.now, self.saved, self.asked = 0.0, None, None
        self.live, self.replies = [], deque()
        self.life = Life(dice, self.probes, self.buffer_steps)
        self.restart_gateway()

    def restart_gateway(self):
        seed, pods = snapshot.decode(self.saved) if self.saved else (None, [])
        self.index = PrefixIndex(seed=seed)
        cache, saved = self.index.add_pod("a", "m"), next(iter(pods), None)
        self.sequencer = Sequencer(cache, can_replay=self.buffer_steps > 0, saved=saved)
        self.reconnect()

    def save(self):
        self.saved = b"".join(
            snapshot.encode(self.index.seed, filter(None, [self.sequencer.save()]))
        )

    def restart_pod(self):
        self.life = Life(self.dice, self.probes, self.buffer_steps)
        self.replies.clear()
        self.reconnect()

    def reconnect(self):
        """Meanwhile the pod may get past the number that we had from its last process."""
        self.sequencer.on_disconnect()
        self.live.clear()
        for _ in range(self.dice.choice([0, 0, 2, (self.sequencer.last_seq or 0) % 40 + 2])):
            self.life.publish()
        self.sequencer.on_connect(self.now)

    def publish(self):
        self.live += [self.life.publish()] * self.dice.choices([0, 1, 2], [1, 12, 1])[0]

    def deliver(self):
        if self.live:
            late = self.dice.randrange(len(self.live)) if self.dice.random() < 0.1 else 0
            self.sequencer.on_live(*self.live.pop(late), self.now)

    def reply(self, loss=0.03):
        if self.sequencer.request is not self.asked:
            self.asked = self.sequencer.request
            start = self.asked.start_seq if self.asked else float("inf")
            self.replies = deque([*(each for each in self.life.buffer if each[0] >= start), None])
        for _ in range(self.dice.randint(1, 40)):
            if not self.replies or self.sequencer.request is not self.asked:
                break
            reply = self.replies.popleft()
            if self.dice.random() < loss:
                continue
            if reply:
                self.sequencer.on_replayed(*reply, self.now)
            else:
                self.sequencer.on_replay_end(self.now)

    def idle(self):
        self.sequencer.on_idle(self.now)

    def wait(self):
        self.now += self.dice.uniform(0, REPLAY_SILENCE_S)
        self.sequencer.on_time(self.now)

    def is_checked(self):
        """Assert that a complete history answers as a loss-free run did; say if there was one."""
        seq, found = self.sequencer.last_seq, answers(self.index, self.sequencer.cache, self.probes)
        if self.sequencer.history != "complete":
            return False
        assert found == (({}, [[]] * 8) if seq is None else self.life.answers[seq])
        return seq is not None


def test_whenever_history_is_complete_answers_equal_a_loss_free_run():
    checks = resumed = gaps = 0
    for seed in range(60):
        world = World(seed)
        weights = {
            **{world.publish: 30, world.deliver: 40, world.reply: 30, world.wait: 5, world.save: 2},
            **{world.reconnect: 1, world.restart_pod: 1, world.restart_gateway: 1},
            world.idle: 3,
        }
        for action in world.dice.choices(list(weights), list(weights.values()), k=400):
            action()
            is_checked = world.is_checked()
            checks += is_checked
            resumed += (
                is_checked and world.sequencer.cache._writer.clock <= world.sequencer.last_seq
            )
        gaps += world.sequencer.gaps
    assert min(checks / 5000, resumed / 200, gaps / 20) > 1


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_socket_that_keeps_everything_loses_nothing(seed):
    world = World(seed)
    world.buffer_steps = 10**6
    world.restart_pod()
    world.restart_gateway()
    for _ in range(300):
        world.dice.choice([world.publish, world.deliver, lambda: world.reply(loss=0)])()
    world.live.append(world.life.publish())
    for _ in range(300):
        world.deliver()
        world.reply(loss=0)
    assert world.is_checked()
    assert world.sequencer.last_seq == len(world.life.answers) - 1
