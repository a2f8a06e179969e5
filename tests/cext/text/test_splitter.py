import random
import re

import pytest

from kvfold.cext.text.splitter import Splitter

# In the wide ones, one of the bytes is that of "<".
FILLERS = ["a", "<", "[", "</", "é", "\u3c3c", "\u013c", "\U0001003c"]


def by_pattern(text, marks, least):
    pattern, segments = re.compile("|".join(map(re.escape, marks))), []
    while found := pattern.search(text, least):
        segments.append(text[: found.start()])
        text = text[found.start() :]
    return [*segments, text]


@pytest.mark.parametrize("marks", [["<s>", "</s>"], ["<s>", "[a]", "!"], ["<\uff5cs\uff5c>"]])
def test_a_text_is_split_where_a_pattern_finds_the_marks(marks):
    rng, cuts = random.Random(1), 0
    for _ in range(2000):
        bits = [*marks, *(mark[:-1] for mark in marks), *rng.sample(FILLERS, 3)]
        text, least = "".join(rng.choices(bits, k=rng.randrange(12))), rng.randrange(1, 6)
        segments = Splitter(marks, least).split(text)
        assert segments == by_pattern(text, marks, least)
        cuts += len(segments) - 1
    assert cuts > 1000


@pytest.mark.parametrize("filler", ["a", "<", "\u3c3c"])
def test_a_mark_is_found_at_any_distance(filler):
    splitter = Splitter(["<s>", "</s>"], 48)
    for length in (48, *range(65_578, 65_590), 300_000):
        assert splitter.split(filler * length + "</s>b") == [filler * length, "</s>b"]
        assert splitter.split(filler * length + "</s") == [filler * length + "</s"]


def test_with_no_marks_a_text_stays_whole():
    assert Splitter([], 1).split("a<s>b") == ["a<s>b"]


@pytest.mark.parametrize(("marks", "least"), [([""], 1), (["é"], 1), (["<s>"], 0)])
def test_marks_and_lengths_that_cannot_work_are_refused(marks, least):
    with pytest.raises(ValueError, match="must"):
        Splitter(marks, least)
