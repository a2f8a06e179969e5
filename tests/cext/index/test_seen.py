import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.index.seen import SeenPrefixes
from kvfold.indexer import Prompt

BLOCK = 4
ENDS = list(range(65))  # in blocks
while ENDS[-1] < 2000:
    ENDS.append(ENDS[-1] + (1 << (ENDS[-1] // 32).bit_length() - 1))
FORKS = st.tuples(st.integers(0, 3000), st.integers(0, 3000))  # tokens of one trunk, then its own


@given(st.lists(FORKS, min_size=1, max_size=6))
def test_it_finds_the_longest_earlier_prefix_to_within_a_32nd(forks):
    seen, longest_trunk = SeenPrefixes(10_000, BLOCK), 0
    for number, (trunk, own) in enumerate(forks):
        found = seen.add("m", Prompt([*range(trunk), *[10_000 + number] * own]))
        blocks = min(trunk, longest_trunk) // BLOCK
        assert found == BLOCK * max(end for end in ENDS if end <= blocks)
        assert found >= BLOCK * blocks * 31 / 32
        longest_trunk = max(longest_trunk, trunk)


def test_models_adapters_salts_and_images_share_nothing():
    seen, ids = SeenPrefixes(1000, BLOCK), [7] * 12
    prompts = [Prompt(ids), Prompt(ids, "x"), Prompt(ids, None, "x"), Prompt(ids, mm=[("x", 0)])]
    for expected in (0, 12):
        assert [seen.add(model, each) for model in "ab" for each in prompts] == [expected] * 8
    assert seen.add("a", Prompt(ids, mm=[("x", 9), ("y", 99)])) == 8


def test_what_is_in_use_stays_and_the_rest_is_forgotten():
    seen, used, unused = SeenPrefixes(100, BLOCK), Prompt([1] * 40), Prompt([2] * 40)
    assert seen.add("m", used) == seen.add("m", unused) == 0
    for number in range(3, 60):
        assert seen.add("m", Prompt([number] * 40)) == 0
        if number % 7 == 0:
            assert seen.add("m", used) == 40
    assert seen.add("m", unused) == 0


def test_empty_blocks_are_refused():
    with pytest.raises(ValueError, match="at least one token"):
        SeenPrefixes(100, 0)
