"""A forward pass that writes what follows from each position's prefix, and checks what it reads."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

LAYERS = 2  # in each group
WORD = 4  # 16-bit numbers in one value
JUNK = -1


class WrongKV(Exception):
    pass


class Work(NamedTuple):
    """One request's part of a step."""

    name: str
    values: np.ndarray  # by position
    start: int
    stop: int
    blocks: tuple[list[int], ...]


def values_of(prompt, reply, lookahead):
    """With a lookahead, a position's KV depends on the tokens after it too."""
    inputs = [*prompt.tokens, *reply, *[0] * lookahead]
    for image, offset, length in prompt.images:
        inputs[offset : offset + length] = [(image, at) for at in range(length)]
    keys = hash((prompt.lora or "", prompt.salt or ""))
    prefixes = list(accumulate(inputs, lambda *pair: hash(pair), initial=keys))
    return np.array(prefixes[1 + lookahead :])


def first_seen(group, position):
    if group.kind == "chunked_local_attention":
        return position - position % group.span
    return max(0, position - group.span + 1) if "window" in group.kind else 0


class Model:
    def __init__(self, groups, ranks, replicated):
        """`ranks` has each one's tensors, by layer."""
        self.groups = groups
        self.layers = [[] for _ in groups]  # as [block, head, position], with a mask for each head
        for rank, tensors in enumerate(ranks):
            for name, tensor in tensors.items():
                words = tensor.view(torch.int64).numpy()[..., 0]
                heads = range(words.shape[1])
                masks = np.array([hash((name, head, 0 if replicated else rank)) for head in heads])
                self.layers[int(name.split(".")[0])].append((words, masks))

    def forward(self, batch):
        for number, group in enumerate(self.groups):
            if group.kind == "mamba":
                self.check(number, [(w, w.start - 1, w.start) for w in batch if w.start])
                self.write(number, [(w, w.stop - 1, w.stop) for w in batch])
            else:
                self.write(number, [(w, w.start, w.stop) for w in batch])
                self.check(number, [(w, first_seen(group, w.start), w.stop) for w in batch])

    def write(self, number, spans):
        if spans:
            blocks, places, values = self.locate(number, spans)
            for words, masks in self.layers[number]:
                words[blocks, :, places] = values ^ masks

    def check(self, number, spans):
        if spans:
            blocks, places, values = self.locate(number, spans)
            for words, masks in self.layers[number]:
                if (wrong := (words[blocks, :, places] != values ^ masks).any(axis=1)).any():
                    seen = [(w.name, w.start, at) for w, *span in spans for at in range(*span)]
                    where = "request {}, resuming at {}, position {}".format(*seen[wrong.argmax()])
                    raise WrongKV(f"group {number}, block {blocks[wrong.argmax()]}: {where}")

    def spoil(self, number, blocks):
        for words, _ in self.layers[number]:
            words[blocks] = JUNK

    def locate(self, number, spans):
        group, found = self.groups[number], []
        for work, start, stop in spans:
            at = np.arange(start, stop)
            blocks = np.array(work.blocks[number])[at // group.block]
            found.append((blocks, at % group.block * (group.kind != "mamba"), work.values[at]))
        blocks, places, values = map(np.concatenate, zip(*found, strict=True))
        return blocks, places, values[:, None]
