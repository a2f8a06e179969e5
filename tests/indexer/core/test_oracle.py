"""The native index against a plain one that is told the truth instead of reading events."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from kvfold.config import GroupConfig
from kvfold.indexer import PrefixIndex, Prompt
from tests.wire import CLEARED, batch, group, offloaded, removed, stored


@dataclass
class Group:
    kind: str
    size: int
    window: int | None = None  # or the chunk of local attention

    def needs(self, length):
        """The ends of the blocks that it takes to serve this length."""
        ends = list(range(self.size, length + 1, self.size))
        if self.kind == "mamba":
            return ends[-1:]
        if self.kind == "sliding_window":
            return ends[-math.ceil((self.window - 1) / self.size) :]
        if self.kind == "chunked_local_attention":
            return [end for end in ends if end > length // self.window * self.window]
        return ends


def identity(prompt, end):
    images = tuple(image for image in prompt.mm if image[1] < end)
    return prompt.lora_name, prompt.cache_salt, tuple(prompt.tokens[:end]), images


class PlainPod:
    def __init__(self, dice, index, name):
        self.dice = dice
        size = dice.choice([2, 4, 20])
        kinds = [
            Group("sliding_window", size, dice.randint(2, 5 * size)),
            Group("sliding_window", size // 2, dice.randint(2, 3 * size)),
            Group("mamba", size * dice.choice([1, 2])),
            Group("chunked_local_attention", size, 3 * size),
        ]
        self.groups = [Group("full_attention", size), *dice.sample(kinds, dice.randint(0, 3))]
        dice.shuffle(self.groups)
        self.step = math.lcm(*(each.size for each in self.groups))
        self.copies = Counter()  # by (medium, group number, identity)
        self.hashes = {}
        declared = [
            GroupConfig(group_idx=number, attention_chunk_size=each.window)
            for number, each in enumerate(self.groups)
            if each.kind == "chunked_local_attention"
        ]
        self.cache = index.add_pod(name, "m", groups=declared)

    def hash_of(self, prefix):
        digest = self.hashes.setdefault(prefix, self.dice.randbytes(16))
        return self.dice.choice([digest, int.from_bytes(digest[-8:], signed=True)])

    def store(self, prompt):
        """Compute the prompt from somewhere in what is cached."""
        start = self.dice.randrange(0, self.hit(prompt, "GPU") + 1, self.step)
        stop = len(prompt.tokens) // self.step * self.step
        hit_ends = [
            end for end in range(self.step, stop + 1, self.step) if self.dice.random() < 0.7
        ]
        if start and not self.copies["GPU", self.full, identity(prompt, start)]:
            return []
        events = []
        for number, each in enumerate(self.groups if stop > start else []):
            ends = list(range(start + each.size, stop + 1, each.size))
            if each.kind in ("sliding_window", "mamba"):
                kept = {end for hit_end in hit_ends for end in each.needs(hit_end)}
                ends = [end for end in ends if end in kept]
            self.copies.update(("GPU", number, identity(prompt, end)) for end in ends)
            event = stored(
                [self.hash_of(identity(prompt, end)) for end in ends],
                prompt.tokens[start:stop],
                self.hash_of(identity(prompt, start)) if start else None,
                each.size,
                lora_name=prompt.lora_name,
                extra_keys=[extra_keys(prompt, end - each.size, end) for end in ends],
                **group(number, each.kind, each.window if each.kind == "sliding_window" else None),
            )
            events.append(event)
        if len(self.groups) == 1 and stop > start and self.dice.random() < 0.5:
            prefixes = [identity(prompt, end) for end in self.groups[0].needs(stop)]
            prefixes = [prefix for prefix in prefixes if not self.copies["CPU", 0, prefix]]
            self.copies.update(("CPU", 0, prefix) for prefix in prefixes)
            events.append(offloaded(map(self.hash_of, prefixes)))
        return events

    @property
    def full(self):
        return [each.kind for each in self.groups].index("full_attention")

    def evict(self):
        cached = list(self.copies.elements())
        gone = self.dice.sample(cached, min(len(cached), self.dice.randint(0, 4)))
        self.copies -= Counter(gone)
        return [removed([self.hash_of(p)], medium=m, group_idx=number) for m, number, p in gone]

    def reset(self):
        self.copies = Counter({key: n for key, n in self.copies.items() if key[0] != "GPU"})
        return [CLEARED]

    def hit(self, prompt, medium, covered=0):
        limit = len(prompt.tokens) - (medium == "GPU")
        for length in range(limit // self.step * self.step, covered, -self.step):
            if all(
                end <= covered or self.copies[medium, number, identity(prompt, end)]
                for number, each in enumerate(self.groups)
                for end in each.needs(length)
            ):
                return min(length, len(prompt.tokens) - 1)
        return covered

    def by_medium(self, prompt):
        gpu = self.hit(prompt, "GPU")
        return dict(+Counter(GPU=gpu, CPU=self.hit(prompt, "CPU", gpu) - gpu))


def extra_keys(prompt, start, end):
    images = [[name, at - start] for name, at in prompt.mm if at < end and at + 5 > start]
    keys = [prompt.lora_name, *images, prompt.cache_salt if start == 0 else None]
    return [key for key in keys if key] or None


def next_prompt(dice, earlier):
    """Mostly a branch of an earlier prompt, and sometimes the same tokens under other keys."""
    base = dice.choice(earlier) if earlier else Prompt([])
    tokens = base.tokens[: dice.randint(len(base.tokens) // 2, len(base.tokens))][:150]
    prompt = base._replace(tokens=tokens + dice.choices([0, 1, 2**32 - 1], k=dice.randint(1, 45)))
    if dice.random() < 0.15:
        images = [(dice.choice("xy"), dice.randrange(40)) for _ in range(dice.randint(0, 1))]
        return Prompt(prompt.tokens, dice.choice([None, "x"]), dice.choice([None, "x"]), images)
    return prompt


@pytest.mark.parametrize("seed", range(12))
def test_every_answer_equals_the_plain_index(seed):
    dice, index = random.Random(seed), PrefixIndex()
    for i in range(dice.choice([0, 61])):
        index.add_pod(f"empty-{i}", "m")
    pods = [PlainPod(dice, index, f"pod-{i}") for i in range(6)]  # in one word, or across two
    prompts, hits = [], 0
    for _ in range(200):
        prompt, pod = next_prompt(dice, prompts), dice.choice(pods)
        expected = {each.cache: split for each in pods if (split := each.by_medium(prompt))}
        assert {hit.pod: hit.by_medium for hit in index.score("m", prompt)} == expected
        hits += len(expected)
        events = pod.reset() if dice.random() < 0.02 else pod.evict()
        pod.cache.apply(batch(*events, *pod.store(prompt)))
        assert pod.cache.blocks == Counter(medium for medium, *_ in pod.copies.elements())
        prompts.append(prompt)
    assert hits > 200
