"""Finds where nearly equal prompts first differ, as they do at a timestamp in a system prompt.

A few short samples are taken from each prompt, just after the place where it becomes new. Each
starts at the largest token id of a stretch, so that a shift by some tokens rarely changes it. If a
recent prompt gave the same sample, the two are compared token by token.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...indexer import Prompt
from .findings import Difference

STRETCHES = (16, 48, 112, 240)  # their ends, in tokens after the seen prefix
SAMPLE_TOKENS = 8
MAX_DIFFERING = 64  # tokens; differences that begin so close together count as one place
MIN_EQUAL = 32  # tokens after the difference, and at least twice as many as differ
MAX_SAMPLES = 30_000
MAX_KEPT_TOKENS = 16 << 20  # a prompt counts once for each of its samples
MAX_PLACES = 10_000
LISTED = 5


class _Sampled(NamedTuple):
    tokens: "array[int]"
    at: int


class Differences:
    def __init__(self) -> None:
        self._recent: OrderedDict[object, _Sampled] = OrderedDict()  # by sample
        self._kept_tokens = 0
        self._places: dict[int, Difference] = {}  # by position

    def add(self, model: str, prompt: Prompt, seen: int) -> None:
        """Note a prompt whose first `seen` tokens an earlier one had."""
        tokens, found = array("I", prompt.tokens), None
        # Other images have the same placeholder tokens, but nothing after them could be hit.
        keys = hash((model, prompt.lora_name, prompt.cache_salt, *(name for name, _ in prompt.mm)))
        for at in _sample_starts(tokens, seen):
            key = keys, tokens[at : at + SAMPLE_TOKENS].tobytes()
            if earlier := self._recent.pop(key, None):
                self._kept_tokens -= len(earlier.tokens)
                found = found or _compare(_Sampled(tokens, at), earlier, seen)
            self._recent[key] = _Sampled(tokens, at)
            self._kept_tokens += len(tokens)
        while len(self._recent) > MAX_SAMPLES or self._kept_tokens > MAX_KEPT_TOKENS:
            self._kept_tokens -= len(self._recent.popitem(last=False)[1].tokens)
        if found and (place := self._places.setdefault(found.position, found)) is not found:
            _add_to(place, found)
        if len(self._places) > MAX_PLACES:
            self._places = {each.position: each for each in self._merged()[: MAX_PLACES // 2]}

    def found(self) -> list[Difference]:
        return self._merged()[:LISTED]

    def _merged(self) -> list[Difference]:
        """Return the places, the costliest first."""
        merged: list[Difference] = []
        for position in sorted(self._places):
            if not merged or position > merged[-1].position + MAX_DIFFERING:
                merged.append(Difference(position, 0, 0))
            _add_to(merged[-1], self._places[position])
        return sorted(merged, key=lambda each: -each.lost_tokens)


def _add_to(total: Difference, more: Difference) -> None:
    total.requests += more.requests
    total.lost_tokens += more.lost_tokens


def _sample_starts(tokens: "array[int]", seen: int) -> Iterator[int]:
    for start, stop in pairwise(STRETCHES):
        stretch = tokens[seen + start : min(seen + stop, max(0, len(tokens) - SAMPLE_TOKENS))]
        if stretch:
            yield seen + start + stretch.index(max(stretch))


def _compare(new: _Sampled, old: _Sampled, seen: int) -> Difference | None:
    """Return the difference before the samples, if it is short and has cost the rest its hit."""
    position = _equal_start(new.tokens[: new.at + 1], old.tokens[: old.at + 1])
    if position + MAX_DIFFERING < seen or position > min(new.at, old.at):
        return None
    before = _equal_start(new.tokens[position : new.at][::-1], old.tokens[position : old.at][::-1])
    differing = max(new.at, old.at) - before - position
    equal_end = new.at + _equal_start(new.tokens[new.at :], old.tokens[old.at :])
    lost = equal_end - max(new.at - before, seen)
    is_near = differing <= MAX_DIFFERING and lost >= max(MIN_EQUAL, 2 * differing)
    return Difference(position, 1, lost) if is_near else None


def _equal_start(first: Sequence[int], second: Sequence[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
