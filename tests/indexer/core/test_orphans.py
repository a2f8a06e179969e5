"""Resolving orphans by the prompts that were sent, and dropping those that a reply contradicts."""

import random

import pytest

from kvfold.indexer import Prompt
from kvfold.indexer.core import recent_prompts
from kvfold.replay.pod.block_pool import BlockPool
from tests.wire import CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

FULL, WINDOW, MAMBA = group(1), group(0, "sliding_window", 33), group(0, "mamba")
SYSTEM = tokens(8)


def chat(start, blocks=2):
    return SYSTEM + prompt(blocks, start)


def child(start, blocks=2, parent=8, **fields):
    """What a pod that has SYSTEM, as hashes 1 to 8, stores of a chat."""
    return stored(range(start, start + blocks), tokens(blocks, start), parent, **fields)


def serve(pod, ids, *events, **keys):
    sent = pod.expect(Prompt(ids, **keys))
    pod.apply(batch(*events))
    return sent


def test_an_orphan_is_resolved_by_its_prompt_and_brings_back_its_ancestors(pod, hit):
    serve(pod, chat(100), child(100))
    assert (hit(chat(100)), hit(chat(200)), hit(prompt(3)), pod.orphans) == (160, 128, 48, 2)
    assert hit(prompt(2, start=100)) == 0
    pod.apply(batch(child(200)))  # sent by someone else
    assert (hit(chat(200)), pod.orphans) == (160, 2)


def test_assumed_blocks_last_as_long_as_any_known_block(pod, hit):
    serve(pod, chat(100), child(100))
    serve(pod, [*tokens(4), *prompt(2, 200)], child(200, parent=4))
    pod.apply(batch(removed([101, 100, 8])))
    assert hit(chat(100)) == 64
    pod.apply(batch(removed([7, 6, 5, 201, 200, 4])))
    assert (hit(chat(100)), pod.blocks) == (0, {})


def test_a_parent_that_had_a_second_copy_comes_back(pod, hit):
    serve(pod, chat(100), child(100))
    pod.apply(batch(removed([8])))
    assert hit(chat(200)) == 0
    serve(pod, chat(200), child(200))
    assert hit(chat(100)) == 160


def test_blocks_that_are_known_stay_subject_to_their_own_removals(pod, hit):
    pod.apply(batch(stored([1, 2], tokens(2))))
    serve(pod, chat(100), child(100))
    assert pod.blocks == {"GPU": 10}
    pod.apply(batch(removed([2])))
    assert hit(chat(100)) == 16


def test_resolved_blocks_keep_their_adapter_and_salt(pod, hit):
    keys = {"lora_name": "sql", "cache_salt": "s"}
    serve(pod, chat(100), child(100), **keys)
    assert pod.blocks == {"GPU": 2}  # an event without the adapter is not of this prompt
    serve(pod, chat(200), child(200, parent=9, lora_name="sql"), **keys)
    assert [hit(chat(200), **k) for k in (keys, {"lora_name": "sql"}, {})] == [160, 0, 0]


@pytest.mark.parametrize(
    "other", [Prompt(tokens(8, 5000) + prompt(2, 100)), Prompt(chat(100), cache_salt="s")]
)
def test_tokens_that_fit_two_prefixes_are_not_resolved(pod, hit, other):
    pod.expect(other)
    serve(pod, chat(100), child(100))
    assert hit(chat(100)) == hit(other.tokens, cache_salt=other.cache_salt) == 0


def test_a_prefix_whose_hash_is_known_is_not_given_another(pod, hit):
    pod.apply(batch(stored(range(1, 9), SYSTEM)))
    serve(pod, chat(100), child(100, parent=77))
    assert hit(chat(100)) == 128


@pytest.mark.parametrize(("asked", "resolved"), [(3, False), (4, True)])
def test_a_store_may_run_on_past_a_few_last_tokens_of_the_prompt(pod, hit, asked, resolved):
    serve(pod, SYSTEM + tokens(1, 100)[:asked], child(100, 1))
    assert hit(chat(100, 1)) == (144 if resolved else 0)


def test_a_prompt_is_forgotten_soon_after_its_reply(pod, hit):
    for start, now in [
        (100, recent_prompts.FINISHED_TTL_S),
        (200, recent_prompts.FINISHED_TTL_S - 1),
    ]:
        pod.sent.end(pod.expect(Prompt(chat(start))), 0)
        pod.sent.expire(now)
        pod.apply(batch(child(start)))
    assert (hit(chat(100)), hit(chat(200))) == (128, 160)
    pod.sent.expire(recent_prompts.FINISHED_TTL_S)
    assert len(pod.sent) == 0


@pytest.mark.parametrize(("sparse", "reach"), [(WINDOW, 2), (MAMBA, 1)])
def test_a_sparse_group_is_assumed_to_have_only_what_the_hit_needed(pod, hit, sparse, reach):
    serve(pod, chat(100), stored([], tokens(2, 100), 8, **sparse), child(100, **FULL))
    assert (hit(chat(200)), hit(prompt(7))) == (128, 0)
    assert pod.blocks == {"GPU": 10 + reach}


@pytest.mark.parametrize("sparse", [WINDOW, MAMBA])
def test_what_is_presumed_of_a_sparse_group_goes_with_the_full_groups_copy(pod, sparse):
    serve(pod, chat(100), stored([], tokens(2, 100), 8, **sparse), child(100, **FULL))
    pod.load(pod.save())
    pod.apply(batch(removed([101, 100, 8], group_idx=1)))
    assert pod.blocks == {}


def test_a_store_of_a_first_known_block_is_one_more_copy_only_in_a_full_group(pod, hit):
    sent = serve(pod, chat(100), stored([], tokens(2, 100), 8, **MAMBA), child(100, **FULL))
    pod.sent.end(sent, 0, was_served=False)
    pod.apply(batch(*(stored([8], SYSTEM[-16:], 7, **fields) for fields in (MAMBA, FULL))))
    assert (hit(prompt(8)), pod.blocks) == (128, {"GPU": 12})


def test_with_no_full_group_assumed_blocks_go_once_eviction_reaches_known_ones(pod, hit):
    pod.clear(keep_layout=True)
    serve(pod, chat(100, 1), child(100, 1, **WINDOW))
    assert hit(chat(100, 1)) == 144
    pod.apply(batch(removed([100])))
    assert pod.blocks == {}


def test_a_prompt_that_the_pod_refused_places_nothing(pod, hit):
    pod.sent.end(pod.expect(Prompt(chat(100))), 0, was_served=False)
    pod.apply(batch(child(100)))
    assert hit(chat(100)) == 0


def test_a_repetitive_prompt_places_nothing(pod, hit):
    serve(pod, [7] * 5000, stored([1, 2], [7] * 32, 99))
    assert hit([7] * 5000) == 0


def test_a_partial_block_is_resolved_and_nothing_is_assumed(pod, hit):
    ids = prompt(3)
    part = [stored([3], ids[32:48], 2, **fields) for fields in (MAMBA, FULL)]
    serve(pod, ids, *part)
    assert pod.blocks == {"GPU": 2}
    pod.apply(batch(*(stored([9], tokens(4, 0), block_size=64, **f) for f in (MAMBA, FULL))))
    assert hit(ids) == 48


def test_a_salt_that_a_window_skipped_is_taken_from_the_prompt(pod, hit):
    serve(pod, prompt(8), stored([7, 8], SYSTEM, **WINDOW), cache_salt="s")
    assert (hit(prompt(8), cache_salt="s"), hit(prompt(8))) == (128, 0)


def test_a_window_that_could_be_of_either_salt_matches_neither_nor_a_plain_prompt(pod, hit):
    pod.expect(Prompt(prompt(8), cache_salt="t"))
    serve(pod, prompt(8), stored([7, 8], SYSTEM, **WINDOW), cache_salt="s")
    assert [hit(prompt(8), cache_salt=salt) for salt in ("s", "t", None)] == [0, 0, 0]


def test_lmcaches_parent_of_zero_names_no_prefix(index, pod):
    pod.apply(batch(stored(range(1, 9), SYSTEM)))
    for start in (100, 200):
        ids = chat(start, 8)
        serve(pod, ids, stored([-start], ids[128:], 0, 128, medium="cpu"))
        assert index.score("m", ids)[0].by_medium == {"GPU": 128, "CPU": 128}
    pod.apply(batch(stored([-300], tokens(8, 300), 0, 128, medium="cpu")))
    assert index.score("m", chat(300, 8))[0].by_medium == {"GPU": 128}


@pytest.mark.parametrize("layout", ["full", "swa", "mamba"])
@pytest.mark.parametrize("seed", range(3))
def test_after_a_late_start_every_second_turn_is_exact(pod, hit, layout, seed):
    dice, engine = random.Random(seed), BlockPool(layout, blocks=2000)

    def words(least, most):
        return dice.choices(range(50_000), k=dice.randint(least, most))

    def run(ids):
        request = engine.admit(ids, 30)
        for token in words(1, 30):
            engine.step(request, token)
        engine.finish(request)
        return request

    systems = [words(100, 400) for _ in range(3)]
    chats = [run(dice.choice(systems) + words(4, 200)).tokens for _ in range(12)]
    chats += [dice.choice(systems) for _ in range(12)]
    pod.clear(keep_layout=True)
    pod.apply(batch(*engine.take_events()[-4:]))  # all that the replay buffer still has
    for turn in range(3):
        for number, history in enumerate(chats):
            ids = history + words(4, 60)
            predicted, request = hit(ids), run(ids)
            contradict(
                pod, serve(pod, ids, *engine.take_events()), request.cached_tokens, predicted
            )
            assert predicted == request.cached_tokens or (
                not turn and predicted < request.cached_tokens
            )
            chats[number] = request.tokens
    assert pod.orphans


def contradict(pod, sent, cached, predicted):
    pod.contradict(sent, cached, predicted)
    pod.reconcile()


def test_contradicted_blocks_go_and_no_others(pod, hit):
    pod.apply(batch(stored(range(1, 9), SYSTEM), offloaded(range(1, 9)), child(100, parent=2)))
    contradict(pod, pod.expect(Prompt(prompt(8))), 32, 128)
    assert (hit(prompt(8)), pod.blocks) == (32, {"GPU": 4, "CPU": 7})
    pod.apply(batch(offloaded([3])))  # the tier had lost only that one
    assert hit(prompt(8)) == 128


def test_a_block_stored_again_since_the_request_stays_as_one_copy(pod, hit):
    store = stored([1, 2], tokens(2))
    pod.apply(batch(store, store))
    contradict(pod, serve(pod, prompt(2), store), 0, 32)
    assert (hit(prompt(2)), pod.blocks) == (32, {"GPU": 2})


def test_a_hybrids_surplus_copies_stop_hitting_after_a_contradiction(pod, hit):
    stores = [stored([1, 2], tokens(2), **fields) for fields in (WINDOW, FULL)]
    pod.apply(batch(*stores))
    contradict(pod, serve(pod, prompt(2), *stores), 0, 32)
    pod.apply(batch(*(removed([2, 1], group_idx=g) for g in (0, 1))))
    assert hit(prompt(2)) == 0


def test_a_contradiction_that_events_have_explained_costs_nothing(pod, hit):
    stores = [stored([1, 2], tokens(2), **fields) for fields in (WINDOW, FULL)]
    pod.apply(batch(*stores))
    contradict(pod, serve(pod, prompt(2), removed([2, 1], group_idx=0), *stores), 0, 32)
    assert (hit(prompt(2)), pod.blocks) == (32, {"GPU": 6})
    contradict(pod, serve(pod, prompt(2), CLEARED, *stores), 0, 32)
    assert (hit(prompt(2)), pod.blocks) == (32, {"GPU": 4})


def test_a_tier_that_matched_the_whole_prompt_is_contradicted_in_its_last_chunk(pod, hit):
    pod.apply(batch(stored([1, 2], tokens(2)), offloaded([1, 2]), CLEARED))
    contradict(pod, pod.expect(Prompt(tokens(2))), 16, hit(tokens(2)))
    assert hit(tokens(2)) == 16


def test_blocks_that_only_a_reply_shows_last_until_eviction_reaches_known_ones(pod, hit):
    pod.clear(keep_layout=True)
    pod.apply(batch(stored([50], tokens(1, 0))))
    contradict(pod, pod.expect(Prompt(prompt(8))), 128, 0)
    pod.apply(batch(removed([99])))
    pod.load(pod.save())
    assert hit(prompt(8)) == 128
    serve(pod, [*tokens(4), *prompt(2, 200)], child(200, parent=4))
    pod.apply(batch(removed([50])))
    assert (hit(prompt(8)), pod.blocks) == (64, {"GPU": 6})


def test_where_no_store_was_missed_a_reply_adds_nothing(pod, hit):
    pod.apply(batch(stored([50], tokens(1, 0))))
    contradict(pod, pod.expect(Prompt(prompt(8))), 128, 0)
    assert hit(prompt(8)) == 0


def test_a_hole_left_by_a_copy_that_was_never_heard_of_is_filled_by_a_reply(pod, hit):
    pod.clear(keep_layout=True)
    pod.apply(batch(stored(range(1, 9), SYSTEM), stored([50], tokens(1, 0))))
    for unheard in (2, 5):
        pod.apply(batch(removed([unheard])))
        contradict(pod, pod.expect(Prompt(prompt(8))), 128, hit(prompt(8)))
    pod.apply(batch(removed([50])))
    assert hit(prompt(8)) == 128
    pod.apply(batch(removed([8, 7, 6, 4, 3, 1])))
    assert pod.blocks == {}
