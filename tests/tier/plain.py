"""A tier that is given only its size and its address."""

import contextlib

from tests.servers import KVFOLD
from tests.tier.rig import Tier


class PlainTier(Tier):
    logs_when_up = "listening on"

    def __init__(self, folder, size=4 << 20):
        super().__init__(folder, size=size)
        self.command = [*KVFOLD, "tier", "--size", str(size), "--listen", self.address]


@contextlib.contextmanager
def plain_tier(folder, **options):
    tier = PlainTier(folder, **options)
    try:
        yield tier.start()
    finally:
        tier.kill()
