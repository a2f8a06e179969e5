from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.cost.prefixes import PrefixCounts, Prefixes
from kvfold.indexer import Prompt

LENGTHS = [0]
while LENGTHS[-1] < 10_000:
    LENGTHS.append(LENGTHS[-1] + max(64, LENGTHS[-1] // 32))
FORKS = st.tuples(st.integers(0, 3000), st.integers(0, 3000))  # tokens of one trunk, then its own


@given(st.lists(FORKS, min_size=1, max_size=6), st.integers(1, 3), st.integers(0, 3000))
def test_the_shared_length_is_the_last_step_that_enough_prompts_reach(forks, least, beyond):
    ours, *others = [[*range(trunk), *[10_000 + i] * own] for i, (trunk, own) in enumerate(forks)]
    counts = PrefixCounts()
    for other in others:
        Prefixes(Prompt(other)).add_to(counts)
    reached = [
        n
        for n in LENGTHS
        if n < len(ours) and sum(n < len(p) and p[:n] == ours[:n] for p in others) >= least
    ]
    assert Prefixes(Prompt(ours)).shared(counts, least, beyond) == max([beyond, *reached])
    for other in others:
        Prefixes(Prompt(other)).remove_from(counts)
    assert len(counts) == 0


def test_the_order_of_tokens_counts():
    counts = PrefixCounts()
    Prefixes(Prompt([1, 2, *[0] * 100])).add_to(counts)
    assert Prefixes(Prompt([2, 1, *[0] * 100])).shared(counts) == 0


@pytest.mark.parametrize("place", [0, 31, 32, 63, 9000, 9100, 9200])
def test_every_token_counts(place):
    counts, ids = PrefixCounts(), [0] * 12_000
    Prefixes(Prompt(ids)).add_to(counts)
    ids[place] = 1
    assert Prefixes(Prompt(ids)).shared(counts) == max(n for n in LENGTHS if n <= place)


def test_counts_stay_right_while_the_table_grows_and_shrinks():
    counts, every = PrefixCounts(), [Prefixes(Prompt([n] * 1000)) for n in range(500)]
    for prefixes in every:
        prefixes.add_to(counts)
    for prefixes in every[2:]:
        prefixes.remove_from(counts)
    assert [prefixes.shared(counts) for prefixes in every[:3]] == [960, 960, 0]
    assert len(counts) == 2 * 15


def test_misuse_is_refused():
    prefixes = Prefixes(Prompt(ids := array("I", range(1000))))
    with pytest.raises(TypeError):
        prefixes.add_to(None)
    prefixes.remove_from(counts := PrefixCounts())
    assert len(counts) == 0
    del ids[10:]
    with pytest.raises(ValueError, match="has changed"):
        prefixes.add_to(counts)
