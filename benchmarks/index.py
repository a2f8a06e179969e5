"""The native path in one process: blocks stored and removed per CPU-second, and lookup time.

Every pod holds some prompts of its own and one that all pods share. Churn evicts a prompt, tail
first, and stores a new one. The answers are checked, and a missed target gives exit status 1.
"""

import argparse
import random
import statistics
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from kvfold.indexer import PodCache, PrefixIndex

BLOCK_SIZE = 16
PROMPT_BLOCKS = 512
PROMPT_TOKENS = PROMPT_BLOCKS * BLOCK_SIZE
EVENT_BLOCKS = 64
VOCABULARY = 128_000
FULL_HIT = PROMPT_TOKENS - BLOCK_SIZE  # the last token is always recomputed
CHURNED_PROMPTS = 8  # by each pod in each round
LOOKUPS = 512  # in each round
LEAST_MILLION_BLOCKS_PER_S = 2
MOST_LOOKUP_US = 100


@dataclass
class Stored:
    tokens: Sequence[int]
    hashes: Sequence[int]

    def stores(self) -> Iterator[bytes]:
        for first in range(0, PROMPT_BLOCKS, EVENT_BLOCKS):
            last = first + EVENT_BLOCKS
            event = {
                "type": "BlockStored",
                "block_hashes": list(self.hashes[first:last]),
                "parent_block_hash": self.hashes[first - 1] if first else None,
                "token_ids": list(self.tokens[first * BLOCK_SIZE : last * BLOCK_SIZE]),
                "block_size": BLOCK_SIZE,
                "lora_id": None,
                "medium": "GPU",
                "lora_name": None,
                "extra_keys": [None] * EVENT_BLOCKS,
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
            }
            yield _batch([event])

    def removals(self, per_event: int) -> Iterator[bytes]:
        tail_first = list(reversed(self.hashes))
        fields = {"medium": "GPU", "group_idx": 0}
        for first in range(0, PROMPT_BLOCKS, EVENT_BLOCKS):
            yield _batch(
                {"type": "BlockRemoved", "block_hashes": tail_first[i : i + per_event], **fields}
                for i in range(first, first + EVENT_BLOCKS, per_event)
            )


def _batch(events: Iterable[object]) -> bytes:
    return msgspec.msgpack.encode([time.time(), list(events), 0])


class Workload:
    def __init__(self, pods: int, prompts: int) -> None:
        self.random = random.Random(0)
        self.index = PrefixIndex()
        self._pool = array("I", self.random.choices(range(VOCABULARY), k=1 << 22))
        self._starts = iter(self.random.sample(range(len(self._pool) - PROMPT_TOKENS), 1 << 20))
        self.shared = self._tokens()
        self.held: dict[PodCache, list[Stored]] = {}
        for number in range(pods):
            pod = self.index.add_pod(f"pod-{number}", "m")
            self.held[pod] = [self._stored(self._tokens()) for _ in range(prompts - 1)]
            for prompt in (self._stored(self.shared), *self.held[pod]):
                for payload in prompt.stores():
                    pod.apply(payload)

    def _tokens(self) -> Sequence[int]:
        start = next(self._starts)
        return self._pool[start : start + PROMPT_TOKENS]

    def _stored(self, tokens: Sequence[int]) -> Stored:
        return Stored(tokens, array("Q", self.random.randbytes(8 * PROMPT_BLOCKS)))

    def churn(self, removals_per_event: int) -> float:
        """Blocks stored and removed per CPU-second."""
        batches, evicted = [], []
        for _ in range(CHURNED_PROMPTS):
            for pod, prompts in self.held.items():
                evicted.append(prompts.pop(0))
                prompts.append(self._stored(self._tokens()))
                batches += [(pod, payload) for payload in evicted[-1].removals(removals_per_event)]
                batches += [(pod, payload) for payload in prompts[-1].stores()]
        started = time.process_time()
        for pod, payload in batches:
            pod.apply(payload)
        spent = time.process_time() - started
        if any(self.index.score("m", prompt.tokens) for prompt in evicted):
            sys.exit("wrong answer: an evicted prompt still hits")
        return len(batches) * EVENT_BLOCKS / spent

    def lookups(self, shared: bool, form: Callable[[Sequence[int]], Sequence[int]]) -> float:
        """CPU microseconds a lookup."""
        spent = 0.0
        for pod in self.random.choices(list(self.held), k=LOOKUPS):
            tokens = form(self.shared if shared else self.random.choice(self.held[pod]).tokens)
            started = time.process_time()
            hits = self.index.score("m", tokens)
            spent += time.process_time() - started
            expected = dict.fromkeys(self.held if shared else [pod], FULL_HIT)
            if {hit.pod: hit.hit_tokens for hit in hits} != expected:
                sys.exit(f"wrong answer: {hits}")
        return spent / LOOKUPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=64)
    parser.add_argument("--prompts", type=int, default=64, help="resident on each pod")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    workload = Workload(options.pods, options.prompts)
    lookups = {
        "one pod has it, ids in an array": (False, lambda tokens: tokens[:]),
        "every pod has it, ids in an array": (True, lambda tokens: tokens[:]),
        "one pod has it, ids in a list": (False, list),
        "every pod has it, ids in a list": (True, list),
    }
    churns = {"a removal a block, as vLLM sends": 1, "64 blocks a removal": EVENT_BLOCKS}
    rates: dict[str, list[float]] = {name: [] for name in churns}
    times: dict[str, list[float]] = {name: [] for name in lookups}
    for _ in range(options.rounds):
        for name, per_event in churns.items():
            rates[name].append(workload.churn(per_event) / 1e6)
        for name, (shared, form) in lookups.items():
            times[name].append(workload.lookups(shared, form))

    resident = sum(pod.blocks["GPU"] for pod in workload.held)
    print(f"{options.pods} pods, {resident:,} resident blocks; median (range) of {options.rounds}")
    met = []
    for name, values in rates.items():
        met.append(statistics.median(values) >= LEAST_MILLION_BLOCKS_PER_S)
        _report(f"Million blocks per CPU-second: {name}", values, met[-1])
    for name, values in times.items():
        met.append(statistics.median(values) < MOST_LOOKUP_US)
        _report(f"{PROMPT_TOKENS:,}-token lookup, us: {name}", values, met[-1])
    sys.exit(0 if all(met) else 1)


def _report(label: str, values: list[float], met: bool) -> None:
    spread = f"({min(values):.1f} to {max(values):.1f})"
    print(f"{label:64} {statistics.median(values):6.1f}  {spread}{'' if met else '  MISSED'}")


if __name__ == "__main__":
    main()
