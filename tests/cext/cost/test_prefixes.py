from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.cost.prefixes import Prefixes
from kvfold.indexer import Prompt

LENGTHS = [0]
while LENGTHS[-1] < 6000:
    LENGTHS.append(LENGTHS[-1] + max(64, LENGTHS[-1] // 32))
FORKS = st.tuples(st.integers(0, 3000), st.integers(0, 3000))  # tokens of one trunk, then its own


@given(st.lists(FORKS, min_size=1, max_size=6), st.integers(1, 3), st.integers(0, 3000))
def test_the_shared_length_is_the_last_step_that_enough_prompts_reach(forks, least, beyond):
    ours, *others = [[*range(trunk), *[10_000 + i] * own] for i, (trunk, own) in enumerate(forks)]
    counts = {}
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
    assert counts == {}


def test_the_order_of_tokens_counts():
    counts = {}
    Prefixes(Prompt([1, 2, *[0] * 100])).add_to(counts)
    assert Prefixes(Prompt([2, 1, *[0] * 100])).shared(counts) == 0
