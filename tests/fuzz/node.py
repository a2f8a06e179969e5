"""A tier's service with no sockets, threads or clock, for the targets that fetch into it."""

import itertools
import mmap
import random

from kvfold.indexer import PrefixIndex
from kvfold.indexer.core.shared_tier import TierCache
from kvfold.tier import protocol as p
from kvfold.tier import threads
from kvfold.tier.allocator import ALIGNMENT
from kvfold.tier.announcer import Announcer
from kvfold.tier.catalog import NamespaceCache
from kvfold.tier.layout import Layout, Namespace
from kvfold.tier.service import CLIENT_TIMEOUT_S, Service
from tests.tier.rig import FULL, MAMBA, registration, text

SPACE = Namespace("m", Layout("weights", (MAMBA, FULL), ((40, 24),)), 32)
GROUPS, SIZES = (0, 1), NamespaceCache(SPACE).sizes
PROMPTS = text(1, 3, salt="s"), text(2, 2, lora="sql")
LEASE_S, STEP_S, STEPS = 20.0, 0.05, 8


def hashes(prompt):
    return [each[:2] for each in prompt.hashes()]


def kv(hash, part, size):
    """The only bytes that may be served for this part."""
    return random.Random(hash + bytes([part % 256])).randbytes(size)


class Inline(threads.Threads):
    """Does the work at once, and keeps it, since a thread's errors reach only its callback."""

    def __init__(self, done, name, count, results):
        super().__init__(name, 0, results)
        self._done = done

    def submit(self, work, then):
        self._done.append(future := super().submit(work, then))
        threads._settle(*self._queue.get())
        return future


class Node:
    """It has one client. A router must be able to read all its events."""

    def __init__(self, open_disk=None, open_peers=None):
        self.pool, self.now = memoryview(mmap.mmap(-1, 16 * ALIGNMENT)), 0.0
        self._router = TierCache("tier", PrefixIndex(seed=1))
        self._announcer = announcer = Announcer(self._publish, repeat_every=4)
        self.disk = open_disk and open_disk(self.pool, announcer)
        self.service = Service(self.pool, announcer, LEASE_S, None, self.disk, open_peers)
        self.ask(registration(SPACE))

    def ask(self, request, *data):
        frames = list(map(memoryview, [p.encode(request), *data]))
        first, *self.data = self.service.answer(b"engine", frames, self.now)
        reply = p.decode_reply(first)
        assert not isinstance(reply, p.Refused), reply
        return reply

    def wait(self):
        for _ in range(STEPS):
            self.now += STEP_S
            self.service.advance(self.now)
            self.service.on_time(self.now)
            self._announcer.flush(self.now, self.now)

    def store(self, prompt):
        keys = [p.Key(each, GROUPS) for each in hashes(prompt)]
        store = p.PrepareStore(None, keys, list(map(prompt.content, range(len(keys)))))
        parts = zip(itertools.product(hashes(prompt), GROUPS), self.ask(store).slots, strict=True)
        self.ask(p.Commit(), b"".join(kv(*each, SIZES[each[1]]) for each, slot in parts if slot))

    def fetch(self, prompt, pull_from=None):
        """Return the hit, once the tier has fetched what it will."""
        self.ask(p.Fetch(hashes(prompt), 0, 1.0, pull_from))
        self.wait()
        return self.ask(p.Lookup(hashes(prompt))).hit

    def serves_only_what_was_stored(self, prompt):
        return all(
            self.data == [kv(hash, group, SIZES[group])]
            for hash, group in itertools.product(hashes(prompt), GROUPS)
            if isinstance(self.ask(p.PrepareRetrieve([p.Key(hash, (group,))])), p.Prepared)
        )

    def has_lost_no_space(self):
        """The client leaves, and all leases run out."""
        self.now += LEASE_S + CLIENT_TIMEOUT_S
        self.wait()
        catalog, size = self.service._catalog, len(self.pool)
        return catalog.ensure_free(size) and catalog.allocator.take(size) == ((0, size),)

    def _publish(self, payload, topic):
        assert self._router.try_apply(topic, payload)
