import random
import sys
import threading
from array import array

import pytest

from kvfold.config import GroupConfig, MediumWeights
from kvfold.decoder import DecodeError
from kvfold.indexer import PrefixIndex, Prompt
from tests.wire import CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

FULL, WINDOW, MAMBA = group(1), group(0, "sliding_window", 33), group(0, "mamba")


def hits(index, ids, **keys):
    return {hit.pod.name: hit.hit_tokens for hit in index.score("m", Prompt(ids, **keys))}


def test_the_last_token_is_always_recomputed(index, pod):
    pod.apply(batch(stored([1, 2], tokens(2))))
    assert [hits(index, prompt(2)[:n]) for n in (0, 16, 32, 33)] == [{}, {}, {"a": 16}, {"a": 32}]


def test_tokens_may_be_any_sequence_of_ids(index, pod):
    pod.apply(batch(stored([1], tokens(1))))
    for ids in (array("I", prompt(1)), array("q", prompt(1)), range(1000, 1017)):
        assert [hit.hit_tokens for hit in index.score("m", ids)] == [16]
    with pytest.raises(ValueError, match="token ids"):
        index.score("m", [-1])


def test_pods_match_whatever_their_hashes_and_block_sizes(index, pod):
    pod.apply(batch(stored(range(131), tokens(131))))
    index.add_pod("b", "m").apply(batch(stored([b"x" * 32], tokens(131), block_size=2096)))
    index.add_pod("c", "other").apply(batch(stored(range(131), tokens(131))))
    assert hits(index, prompt(131)) == {"a": 2096, "b": 2096}


def test_a_block_matches_only_after_its_own_prefix(index, pod):
    pod.apply(batch(stored([1, 2, 3, 4], tokens(4)), removed([3])))
    assert hits(index, prompt(4)) == {"a": 32}
    assert hits(index, tokens(1, start=1016) + prompt(1)) == {}
    pod.apply(batch(stored([3], tokens(1, start=1032), parent=2)))
    assert hits(index, prompt(4)) == {"a": 64}


def test_copies_are_counted(index, pod):
    pod.apply(batch(*[stored([1], tokens(1))] * 300, removed([1] * 299), removed([99])))
    assert (hits(index, prompt(1)), pod.blocks) == ({"a": 16}, {"GPU": 1})
    pod.apply(batch(removed([1, 1])))
    assert (hits(index, prompt(1)), pod.blocks) == ({}, {})


def test_two_hashes_of_one_prefix_are_counted_apart(index, pod):
    pod.apply(batch(stored([1], tokens(1)), stored([2], tokens(1)), removed([1])))
    assert hits(index, prompt(1)) == {"a": 16}
    pod.apply(batch(removed([2])))
    assert hits(index, prompt(1)) == {}


@pytest.mark.parametrize("removal", [-2, 2**64 - 2, b"digest" + b"\xff" * 7 + b"\xfe"])
def test_a_hash_is_the_same_signed_unsigned_or_as_bytes(index, pod, removal):
    pod.apply(batch(stored([0, -2], tokens(2)), removed([removal])))
    assert hits(index, prompt(2)) == {"a": 16}


def test_adapters_salts_and_images_keep_equal_tokens_apart(index, pod):
    keys = [["x", "x"], ["x", ["image", 3]], ["x", ["image", -13]]]
    pod.apply(batch(stored([1, 2, 3], tokens(3), lora_name="x", extra_keys=keys)))
    same = {"lora_name": "x", "cache_salt": "x", "mm": [("image", 19)]}
    assert hits(index, prompt(3), **same) == {"a": 48}
    for mm in ([], [("other", 19)], [("image", 20)]):
        assert hits(index, prompt(3), **same | {"mm": mm}) == {"a": 16}
    for other in ({"lora_name": None}, {"lora_name": "y"}, {"cache_salt": None}):
        assert hits(index, prompt(3), **same | other) == {}


@pytest.mark.parametrize(
    "fields", [{"lora_id": 3}, {"extra_keys": [[b"embeds digest"]]}, {"extra_keys": [[1.5]]}]
)
def test_a_block_with_a_key_that_no_request_can_give_never_matches(index, pod, fields):
    pod.apply(batch(stored([1], tokens(1), **fields)))
    assert (hits(index, prompt(1)), pod.blocks) == ({}, {"GPU": 1})


def test_a_salt_may_come_as_a_field_of_every_event(index, pod):
    child = stored([2], tokens(1, start=1016), parent=1, cache_salt="s")
    pod.apply(batch(stored([1], tokens(1), cache_salt="s"), child))
    assert (hits(index, prompt(2)), hits(index, prompt(2), cache_salt="s")) == ({}, {"a": 32})


def test_an_orphan_is_never_taken_for_a_root(index, pod):
    pod.apply(batch(stored([2], tokens(1, start=1016), parent=1)))
    assert (hits(index, prompt(1, start=1016)), pod.orphans) == ({}, 1)
    pod.apply(batch(stored([1, 2], tokens(2)), removed([2])))
    assert hits(index, prompt(2)) == {"a": 32}  # by the copy that was an orphan


def test_a_child_may_come_before_its_parent_in_a_batch(index, pod):
    pod.apply(batch(stored([2], tokens(1, start=1016), parent=1), stored([1], tokens(1))))
    assert (hits(index, prompt(2)), pod.orphans) == ({"a": 32}, 0)


def test_window_needs_its_last_blocks(index, pod):
    pod.apply(
        batch(stored([1, 2, 7, 8], tokens(8), **WINDOW), stored(range(1, 9), tokens(8), **FULL))
    )
    assert [hits(index, prompt(n))["a"] for n in (1, 2, 7, 8)] == [16, 32, 32, 128]
    pod.apply(batch(removed([7], group_idx=0)))
    assert hits(index, prompt(8)) == {"a": 32}
    pod.apply(batch(removed([1], group_idx=1)))
    assert hits(index, prompt(8)) == {}


def test_mamba_needs_the_last_state(index, pod):
    pod.apply(batch(stored([3], tokens(4), **MAMBA), stored([1, 2, 3, 4], tokens(4), **FULL)))
    assert (hits(index, prompt(2)), hits(index, prompt(4))) == ({}, {"a": 48})
    assert pod.group_that_ends_hit(Prompt(prompt(4))) == 0
    assert pod.group_that_ends_hit(Prompt(prompt(3))) is None


def test_chunked_local_needs_its_current_chunk(index):
    local = GroupConfig(kind="chunked_local_attention", attention_chunk_size=32)
    pod = index.add_pod("a", "m", groups=[local])
    pod.apply(batch(stored([1, 2, 3, 4, 5], tokens(5)), removed([1, 3])))
    assert [hits(index, prompt(n)) for n in (1, 3, 5)] == [{}, {"a": 32}, {"a": 80}]


def test_speculative_decoding_drops_the_last_block(index):
    pod = index.add_pod("a", "m", groups=[GroupConfig(drop_last_block=True)])
    pod.apply(batch(stored([1, 2, 3], tokens(3))))
    assert [hits(index, prompt(n)) for n in (1, 2, 9)] == [{}, {"a": 16}, {"a": 32}]


@pytest.mark.parametrize("spanned", [2, 0])
def test_a_group_that_lists_no_hashes_still_counts(index, pod, spanned):
    pod.apply(batch(stored([], tokens(spanned), **WINDOW), stored([1, 2], tokens(2), **FULL)))
    assert hits(index, prompt(2)) == {}


@pytest.mark.parametrize("sparse", [MAMBA, group(0, "sliding_window", 17)])
def test_smaller_blocks_are_linked_only_within_a_window(index, pod, sparse):
    dense = stored([2, 4, 6], tokens(6), block_size=32, **FULL)
    pod.apply(batch(stored([1, 3, 6], tokens(6), **sparse), dense))
    assert (hits(index, prompt(5)), hits(index, prompt(6))) == ({}, {"a": 96})


def test_a_tier_that_leaves_out_salts_does_not_name_blocks_where_they_are_in_use(index, pod):
    pod.apply(batch(stored([1], tokens(1), extra_keys=[["salt"]])))
    pod.clear(keep_layout=True)
    pod.apply(batch(stored([1], tokens(1), medium="CPU")))
    assert hits(index, prompt(1)) == {}


def test_the_blocks_inside_a_chunk_do_not_pass_for_chunks(index, pod):
    described = {"medium": "CPU", **group(0)}
    pod.apply(batch(stored([3, 4], tokens(2, start=1032), parent=2, **described)))
    pod.apply(
        batch(stored([1, 2, 3, 4], tokens(4)), stored([1, 2], tokens(2), **described), CLEARED)
    )
    assert (hits(index, prompt(3)), hits(index, prompt(4))) == ({"a": 32}, {"a": 64})


def test_only_what_follows_a_batchs_last_clear_stays(index, pod):
    pod.apply(batch(*(e for i in range(3) for e in (CLEARED, stored([i], tokens(1, start=i))))))
    assert [hits(index, prompt(1, start=i)) for i in range(3)] == [{}, {}, {"a": 16}]


def test_a_slower_tier_extends_the_hit_at_its_weight():
    index = PrefixIndex(MediumWeights(CPU=0.5))
    pod = index.add_pod("a", "m")
    pod.apply(batch(stored([1, 2, 3, 4], tokens(4)), offloaded([2, 3]), offloaded([3, 4], "fs")))
    pod.apply(batch(removed([2, 3, 4])))
    (hit,) = index.score("m", prompt(4))
    assert (hit.hit_tokens, hit.by_medium) == (64, {"GPU": 16, "CPU": 32, "STORAGE": 16})
    assert hit.score == pytest.approx(16 + 0.5 * 32 + 0.3 * 16)
    pod.apply(batch(removed([2], medium="cpu")))
    assert hits(index, prompt(4)) == {"a": 16}


def test_offloaded_window_needs_whole_chunks(index, pod):
    hashes = [1, 2, 3, 4, 5]
    pod.apply(batch(stored(hashes, tokens(5), **WINDOW), stored(hashes, tokens(5), **FULL)))
    pod.apply(batch(offloaded(hashes, group_idx=1), offloaded([4, 5], group_idx=0), CLEARED))
    assert hits(index, prompt(5)) == {}  # 33 tokens take two blocks on the GPU, but three chunks
    pod.apply(batch(offloaded([3], group_idx=0)))
    assert hits(index, prompt(5)) == {"a": 80}


def test_a_tier_may_announce_its_copy_after_the_gpu_has_let_go(index, pod):
    for event in (stored([1, 2], tokens(2)), removed([1, 2]), offloaded([1, 2])):
        pod.apply(batch(event))
    assert [hit.by_medium for hit in index.score("m", prompt(2))] == [{"CPU": 32}]


def test_a_clear_empties_one_pods_gpu_and_nothing_else(index, pod):
    b = index.add_pod("b", "m")
    for each in (pod, b):
        each.apply(batch(stored([1, 2], tokens(2)), offloaded([1])))
    pod.apply(
        batch(stored([3], tokens(1), lora_name="x"), CLEARED, stored([4], tokens(1, start=0)))
    )
    assert hits(index, prompt(2)) == {"a": 16, "b": 32}
    assert hits(index, prompt(2), lora_name="x") == {}
    assert pod.blocks == {"GPU": 1, "CPU": 1}


@pytest.mark.parametrize(
    "odd",
    [
        stored([5], tokens(1), parent=5),
        stored([5], tokens(1)[:7], extra_keys=[[["image", 0]]]),
        stored([5, 6], tokens(1)),
        stored([5], tokens(1), block_size=0),
        stored([5], tokens(1), block_size=2**30),
        stored([5], tokens(1), group_idx=64),
        stored([5], tokens(1), extra_keys=[None, ["salt"]]),
        ["BlockMoved", [5]],
    ],
)
def test_an_odd_event_is_counted_and_the_rest_of_its_batch_applies(index, pod, odd):
    pod.apply(batch(odd, stored([1], tokens(1, start=0))))
    assert (pod.ignored_events, pod.blocks) == (1, {"GPU": 1})
    assert (hits(index, prompt(1)), hits(index, prompt(1, start=0))) == ({}, {"a": 16})


def test_a_malformed_batch_applies_nothing(index, pod):
    pod.apply(batch(stored([1], tokens(1))))
    with pytest.raises(DecodeError, match=r"event 2 \(BlockRemoved\), field block_hashes"):
        pod.apply(batch(CLEARED, stored([], tokens(1), **group(5)), removed([None])))
    assert hits(index, prompt(1)) == {"a": 16}


def test_a_declared_block_size_that_events_contradict_is_reported(index, caplog):
    index.add_pod("a", "m", groups=[GroupConfig(block_size=32)]).apply(
        batch(stored([1], tokens(1)))
    )
    assert "declared with block_size 32, but its events have 16" in caplog.text


def test_a_removed_pod_leaves_nothing_to_the_next_in_its_slot(index, pod):
    index.add_pod("b", "m")
    pod.apply(batch(stored([1], tokens(1))))
    index.remove_pod(pod)
    c = index.add_pod("c", "m")
    c.apply(batch(stored([1], tokens(1, start=0))))
    pod.apply(batch(stored([1], tokens(1))))
    index.remove_pod(pod)
    assert (hits(index, prompt(1)), hits(index, prompt(1, start=0))) == ({}, {"c": 16})


def test_tables_keep_every_block_as_they_grow_and_shrink(index, pod):
    hashes = {start: range(start, start + 100) for start in range(0, 50_000, 100)}
    for start, chain in hashes.items():
        pod.apply(batch(stored(chain, tokens(100, start))))
    kept = set(random.Random(0).sample(sorted(hashes), 20))
    for start in hashes.keys() - kept:
        pod.apply(batch(removed(hashes[start])))
    for start in hashes:
        assert hits(index, prompt(100, start)) == ({"a": 1600} if start in kept else {})


def test_scores_see_whole_batches_while_another_thread_applies_without_the_gil(index, pod):
    store, ids = stored(range(2000), tokens(2000)), array("I", prompt(2000))
    again, enough = batch(removed(range(2000)), store), threading.Event()
    pod.apply(batch(store))

    def write():
        for _ in range(20_000):
            if not enough.is_set():
                pod.apply(again)

    writer, interval = threading.Thread(target=write), sys.getswitchinterval()
    sys.setswitchinterval(100)  # so this thread runs only when the writer lets go by itself
    try:
        writer.start()
        assert writer.is_alive()
        sys.setswitchinterval(1e-5)
        for _ in range(500):
            assert hits(index, ids) == {"a": 32_000}
    finally:
        sys.setswitchinterval(interval)
        enough.set()
        writer.join()


def test_weights_and_groups_may_be_plain_mappings():
    index = PrefixIndex({"gpu": 0.5})
    pod = index.add_pod("a", "m", groups=[{"drop_last_block": True}])
    pod.apply(batch(stored([1, 2, 3], tokens(3))))
    assert [(hit.hit_tokens, hit.score) for hit in index.score("m", prompt(3))] == [(32, 16)]
