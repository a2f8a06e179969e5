"""The native path in one process, with no sockets: ingest and lookups, on one group and three."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from kvfold.indexer import PrefixIndex

from .churn import (
    BLOCK_SIZE,
    EVENT_BLOCKS,
    FULL,
    MAMBA,
    POD_PROMPTS,
    PODS,
    WINDOW,
    Batches,
    Churn,
    Stored,
)
from .measure import Row, WrongAnswer, interleaved

CHURNED_PROMPTS = 512  # in each round, by all pods together
LOOKUPS = 512  # in each round


class Indexed:
    """An index that follows a churn."""

    def __init__(self, churn: Churn, prompts: int = POD_PROMPTS) -> None:
        self.churn = churn
        self.index = PrefixIndex()
        self.pods = [self.index.add_pod(str(number), "m") for number in range(len(churn.held))]
        self._random = random.Random(0)
        for batches in churn.fill(prompts):
            self.apply(batches)

    def apply(self, batches: Batches) -> float:
        """The CPU seconds that it takes."""
        pods, started = self.pods, time.process_time()
        for number, payload in batches:
            pods[number].apply(payload)
        return time.process_time() - started

    def ingest(self, per_removal: int = EVENT_BLOCKS) -> float:
        """CPU nanoseconds a block stored or removed, in all its groups."""
        spent = blocks = 0.0
        for _ in range(max(1, CHURNED_PROMPTS // len(self.pods))):
            batches = self.churn.turn(per_removal)
            spent += self.apply(batches)
            blocks += len(batches) * EVENT_BLOCKS
            self.look_up((prompt, []) for prompt in self.churn.evicted)
        return spent / blocks * 1e9

    def own_lookups(self, form: Callable[[Sequence[int]], Sequence[int]] | None = None) -> float:
        numbers = self._random.choices(range(len(self.pods)), k=LOOKUPS)
        return self.look_up(((self._random.choice(self.churn.held[n]), [n]) for n in numbers), form)

    def shared_lookups(self) -> float:
        return self.look_up([(self.churn.shared, range(len(self.pods)))] * LOOKUPS)

    def look_up(
        self,
        cases: Iterable[tuple[Stored, Sequence[int]]],
        form: Callable[[Sequence[int]], Sequence[int]] | None = None,
    ) -> float:
        """CPU microseconds a lookup. A case is a prompt and the pods that hold it."""
        times = []
        for prompt, holders in cases:
            tokens = form(prompt.tokens) if form else prompt.tokens
            started = time.process_time()
            hits = self.index.score("m", tokens)
            times.append(time.process_time() - started)
            # The last token is always recomputed.
            expected = {self.pods[number]: len(tokens) - BLOCK_SIZE for number in holders}
            if {hit.pod: hit.hit_tokens for hit in hits} != expected:
                raise WrongAnswer(f"{hits}, and not {expected}")
        return sum(times) / len(times) * 1e6


def rows(rounds: int) -> Iterator[Row]:
    one, three = Indexed(Churn()), Indexed(Churn(PODS, (FULL, WINDOW, MAMBA)))
    runs = {
        "ingest": one.ingest,
        "ingest of three": three.ingest,
        "ingest by blocks": partial(one.ingest, per_removal=1),
        "own": one.own_lookups,
        "own of three": three.own_lookups,
        "shared": one.shared_lookups,
        "shared of three": three.shared_lookups,
        "list": partial(one.own_lookups, list),
    }
    got = interleaved(rounds, runs)
    for name, form in {"ingest": "64 blocks", "ingest by blocks": "one block"}.items():
        label = f"In process: million blocks a CPU-second, {form} a removal"
        yield Row(label, [1e3 / ns for ns in got[name]], must=4, aim=7, more_is_better=True)
    yield Row("In process: lookup, us, one pod has the prompt", got["own"], must=40, aim=20)
    yield Row("In process: lookup, us, all 64 have it", got["shared"], must=40, aim=20)
    yield Row("In process: lookup, us, one pod has it, ids in a list", got["list"])
    for name, measure in {
        "ingest": "ns a block ingested",
        "own": "lookup, us, one pod has it",
        "shared": "lookup, us, all 64 have it",
    }.items():
        label = f"Three groups against one: {measure}"
        yield Row(label, got[f"{name} of three"], got[name], must=3, aim=2)
