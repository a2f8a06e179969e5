"""Real tier servers with a disk level, and a scheduler's way of asking them."""

import json
import sys

from kvfold.tier import protocol as p
from tests.servers import KVFOLD, wait_until
from tests.tier.disk import faulty
from tests.tier.rig import Tier

MIB = 1 << 20
SLOW_ENGINE = 5.0  # tokens a second, so that any working disk is sooner
FOR_EVER = 100  # seconds


class Delays:
    """How long some system calls take in a tier."""

    def __init__(self, folder):
        self._file = folder / "delays"
        self.set()

    def around(self, command):
        return [sys.executable, "-m", faulty.__name__, str(self._file), *command[len(KVFOLD) :]]

    def set(self, **seconds):
        (aside := self._file.with_suffix(".new")).write_text(json.dumps(seconds))
        aside.replace(self._file)


class DiskTier(Tier):
    def __init__(self, folder, transport="shm", size=2 * MIB, disk_size=16 * MIB, writes="1PB"):
        self.disk, delays = folder / "disk", Delays(folder)
        self.own = self.disk / "kvfold-tier"
        flags = ["--disk", str(self.disk), "--disk-size", str(disk_size)]
        flags += ["--disk-writes-per-day", writes]
        super().__init__(folder, transport, size, flags)
        self.command, self.delay = delays.around(self.command), delays.set

    def files(self, kind="kv"):
        """Oldest first."""
        return sorted(self.own.glob(f"*.{kind}"), key=lambda file: file.name[33:])

    def settle(self):
        """Wait until all that was stored is on disk, or has been dropped."""
        wait_until(lambda: not self.status().disk.write_queue_chunks)

    def wait_until_recovered(self):
        def is_ready():
            disk = self.status().disk
            return not disk.unread_files and (disk.read_bytes_per_second or not disk.files)

        wait_until(is_ready, 30)

    def restart(self, *engines):
        self.kill()
        for client in (client for engine in engines for client in engine.clients):
            client.look_up([])  # so that it notices
        self.start().wait_until_recovered()
        for engine in engines:
            wait_until(engine.is_connected)


def begin_fetch(engine, prompt, tokens_per_s=SLOW_ENGINE, own=0):
    return engine.clients[0].fetch(prompt.hashes(), own, tokens_per_s)


def fetch(engine, prompt, **options):
    """The hit in chunks, once the tier has fetched what it will."""
    if isinstance(reply := begin_fetch(engine, prompt, **options), p.Wait):
        wait_until(lambda: not engine.clients[0].is_fetching(reply.number), 60)
    return engine.hit(prompt)


def load(engine, prompt, hit):
    """Load what a hit of that many chunks needs. If that works, the bytes must be right."""
    windows = enumerate(engine.ranks[0].space.windows)
    return all(engine.load(prompt, max(0, hit - w) if w else 0, hit, [g]) for g, w in windows)


def served(engine, prompt, **options):
    hit = fetch(engine, prompt, **options)
    assert load(engine, prompt, hit)
    return hit


def flip(file, at):
    with file.open("r+b") as opened:
        opened.seek(at, 2 if at < 0 else 0)
        (byte,) = opened.read(1)
        opened.seek(-1, 1)
        opened.write(bytes([byte ^ 0x10]))
