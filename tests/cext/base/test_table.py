"""The native tables, through an index, against plain sets: growing, reusing rows and shrinking."""

import random

import pytest

from kvfold.indexer import PrefixIndex
from tests.wire import batch, removed, stored


@pytest.mark.parametrize(("seed", "most"), [*((n, 4**n) for n in range(1, 7)), (7, 70_000)])
def test_pods_hold_what_plain_sets_do(seed, most):
    """A block is one token, and a prompt is a chain of up to eight."""
    dice, index = random.Random(seed), PrefixIndex()
    cached = {index.add_pod(name, "m"): set() for name in "ab"}
    for share in [0.1, 1, 0.9, 0.95, 0.5, 0.01, 0, 0.6, 0.7]:
        for pod, blocks in cached.items():
            wanted = {block for block in range(most) if dice.random() < share}
            chains = [range(first, first + 8) for first in {b - b % 8 for b in wanted - blocks}]
            stores = [stored(chain, chain, block_size=1) for chain in chains]
            twice = [block for chain in chains for block in chain if block in blocks]
            gone = sorted(blocks.union(*chains) - wanted, reverse=dice.random() < 0.5)
            pod.apply(batch(*stores, removed(twice), removed(gone)))
            cached[pod] = wanted
            assert sum(pod.blocks.values()) == len(wanted)
        for first in range(0, most, 8):
            runs = {
                pod: next(n for n in range(9) if n == 8 or first + n not in blocks)
                for pod, blocks in cached.items()
            }
            found = {hit.pod: hit.hit_tokens for hit in index.score("m", range(first, first + 9))}
            assert found == {pod: run for pod, run in runs.items() if run}
