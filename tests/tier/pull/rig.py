"""Real tier servers that pull from each other, and a scheduler's way of asking them."""

import contextlib
import sys

from kvfold.tier import protocol as p
from tests.servers import KVFOLD, wait_until
from tests.tier.disk.rig import MIB, Delays, load
from tests.tier.pull import faulty
from tests.tier.rig import SECRET, Tier

SLOW_ENGINE = 5.0  # tokens a second, so that any working link is sooner


class PullTier(Tier):
    """Its other sockets are files, so they can be reached from outside its network."""

    def __init__(self, folder, network, node, size=16 * MIB, flags=(), secret=SECRET):
        self.folder, self.network, self.node = folder, network, node
        self.name = f"{network.hosts[node]}:{network.port}"
        (folder / "pull.key").write_bytes(secret)
        pulls = ["--pull-listen", self.name, "--pull-peers", network.peers]
        pulls += ["--pull-key-file", str(folder / "pull.key")]
        super().__init__(folder, size=size, flags=[*pulls, *flags])
        self.events, self.replay = f"ipc://{folder}/events", f"ipc://{folder}/replay"
        self.command[-3], self.command[-1] = self.events, self.replay
        self.set = Delays(folder).set
        wrapper = [sys.executable, "-m", faulty.__name__, str(folder / "delays")]
        self.command = [*network.inside(node), *wrapper, *self.command[len(KVFOLD) :]]

    def pulls(self):
        return self.status().pull

    def wait_until_held(self):
        wait_until((self.folder / "held").exists, 30)
        (self.folder / "held").unlink()


@contextlib.contextmanager
def pull_tier(*arguments, **options):
    tier = PullTier(*arguments, **options)
    try:
        yield tier.start()
    finally:
        tier.kill()


def begin_pull(engine, source, prompt, tokens_per_s=SLOW_ENGINE, own=0):
    name = getattr(source, "name", source)
    return engine.clients[0].fetch(prompt.hashes(), own, tokens_per_s, name)


def finish_pull(engine, prompt, reply):
    """The hit in chunks, once the tier has pulled what it will. Its bytes must be right."""
    if isinstance(reply, p.Wait):
        wait_until(lambda: not engine.clients[0].is_fetching(reply.number), 60)
    hit = engine.hit(prompt)
    assert load(engine, prompt, hit)
    return hit


def pull(engine, source, prompt, **options):
    return finish_pull(engine, prompt, begin_pull(engine, source, prompt, **options))


def pull_at_last(engine, source, prompt):
    """Ask until the link has been measured, which a fault puts off."""
    wait_until(lambda: pull(engine, source, prompt) == prompt.chunks, 60)
