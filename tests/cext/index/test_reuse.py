"""`BlockHistory`, against a plain list in order of use."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.index.reuse import BlockHistory, PromptHasher
from kvfold.indexer import Prompt

PROMPTS = st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=40)


def chain(blocks):
    return PromptHasher(1).hashes(Prompt(blocks), 1)


@given(PROMPTS, st.sampled_from([8, 40, 4000]))
def test_a_distance_is_the_place_in_the_order_of_use(prompts, max_blocks):
    history, order, last_used, ids = BlockHistory(max_blocks), [], {}, {}
    for now, hashes in enumerate(map(chain, prompts)):
        runs = history.use(hashes, "m", 16, now, ids=(given_ids := array("Q", hashes)))
        found = {
            hashes[i]: (run.distance + 16 * (i - run.start), run.time)
            for run in runs
            for i in range(run.start, run.stop)
        }
        true = {each: (16 * order.index(each), last_used[each]) for each in hashes if each in order}
        assert found.items() <= true.items()
        assert list(found) == list(hashes[: len(found)])
        for each in true.keys() - found.keys():
            assert history.has_forgotten
            assert true[each][0] >= history.remembered_tokens
        for each, number in zip(hashes, given_ids, strict=True):
            assert number == ids[each] if each in found else number not in ids.values()
            ids[each], last_used[each] = number, now
        order = [*hashes, *(each for each in order if each not in hashes)]


def test_old_blocks_are_forgotten_and_one_in_use_never_is():
    history = BlockHistory(1000)
    for number in range(1, 1000):
        history.use(chain([0, *[number] * 9]), "m", 16)
    assert history.uses(chain([0])[0], "m") == 999
    assert [history.longest(chain([0, *[n] * 9]), "m") for n in (1, 700, 900)] == [1, 1, 10]


def test_models_share_no_block_and_one_listed_twice_counts_once():
    history, twice = BlockHistory(100), array("Q", [5, 5, 6])
    assert history.use(twice, "a", 16) == history.use(twice, "b", 16) == []
    assert [(run.start, run.stop) for run in history.use(twice, "a", 16)] == [(0, 1), (2, 3)]


@pytest.mark.parametrize("ids", [array("Q", [0]), array("I", [0, 0])])
def test_ids_that_have_no_room_are_refused(ids):
    with pytest.raises(ValueError, match="with room"):
        BlockHistory(8).use(array("Q", [1, 2]), "m", 16, ids=ids)
