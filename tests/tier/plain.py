"""A tier that is given only its size and its address."""

import contextlib
import subprocess

from tests.servers import KVFOLD, wait_until
from tests.tier.rig import Tier


class PlainTier(Tier):
    def __init__(self, folder, size=4 << 20):
        super().__init__(folder, size=size)
        self.command = [*KVFOLD, "tier", "--size", str(size), "--listen", self.address]

    def start(self):
        with self.log.open("w") as stderr:
            self.process = subprocess.Popen(self.command, stderr=stderr)
        wait_until(lambda: "listening on" in self.log.read_text() or self.process.poll(), 60)
        assert self.process.poll() is None, self.log.read_text()
        return self


@contextlib.contextmanager
def plain_tier(folder, **options):
    tier = PlainTier(folder, **options)
    try:
        yield tier.start()
    finally:
        tier.kill()
