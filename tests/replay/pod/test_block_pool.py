"""The simulated cache follows vLLM's rules."""

import random
from collections import Counter

import pytest

from kvfold.replay.pod.block_pool import BlockPool, Event, Layout

BLOCK = 16


def tokens(count: int, start: int = 0) -> list[int]:
    return list(range(start, start + count))


def serve(engine: BlockPool, prompt: list[int], reply: int = 1, salt: str | None = None) -> int:
    """Run a request whose reply is all zeros; give its hit."""
    request = engine.admit(prompt, reply, salt)
    assert request is not None
    for _ in range(reply):
        engine.step(request, 0)
    engine.finish(request)
    return request.cached_tokens


def hashes(events: list[Event], kind: str) -> list[int]:
    return [name for event in events if event["type"] == kind for name in event["block_hashes"]]


def test_a_hit_is_the_whole_blocks_of_a_shared_prefix() -> None:
    engine = BlockPool()
    assert serve(engine, tokens(100)) == 0
    assert serve(engine, tokens(100)) == 96
    assert serve(engine, tokens(40) + tokens(60, 500)) == 32


def test_the_last_prompt_token_is_recomputed_so_its_block_is_stored_twice() -> None:
    engine = BlockPool()
    serve(engine, tokens(32))
    first, second = hashes(engine.take_events(), "BlockStored")
    assert serve(engine, tokens(32)) == 16
    (again,) = engine.take_events()
    assert (again["parent_block_hash"], again["block_hashes"]) == (first, [second])


@pytest.mark.parametrize(("reply", "hit"), [(12, 16), (13, 32)])
def test_a_reply_is_cached_but_for_its_last_token(reply: int, hit: int) -> None:
    engine = BlockPool()
    serve(engine, tokens(20), reply)
    assert serve(engine, tokens(20) + [0] * 20) == hit


def test_two_pods_name_one_block_differently() -> None:
    names = []
    for engine in (BlockPool(), BlockPool()):
        serve(engine, tokens(17))
        names += hashes(engine.take_events(), "BlockStored")
    assert len(set(names)) == 2


def test_a_salt_separates_caches_and_is_published_with_the_first_block() -> None:
    engine = BlockPool()
    serve(engine, tokens(40), salt="a")
    assert engine.take_events()[0]["extra_keys"] == [["a"], None]
    assert [serve(engine, tokens(40), salt=salt) for salt in (None, "b", "a")] == [0, 0, 32]


def test_the_least_recently_used_prompt_is_evicted_from_its_tail() -> None:
    engine = BlockPool(blocks=9)
    serve(engine, tokens(65))
    serve(engine, tokens(65, 100))
    older = hashes(engine.take_events(), "BlockStored")[4:]
    serve(engine, tokens(65))
    serve(engine, tokens(33, 200))
    assert hashes(engine.take_events(), "BlockRemoved") == [older[3], older[2]]


def test_running_requests_are_not_evicted() -> None:
    engine = BlockPool(blocks=8)
    running = engine.admit(tokens(80), 1)
    assert running is not None
    engine.step(running, 0)
    assert engine.admit(tokens(80, 100), 1) is None
    assert serve(engine, tokens(81)) == 80
    engine.finish(running)
    assert engine.admit(tokens(80, 100), 1) is not None


@pytest.mark.parametrize(
    ("layout", "kind", "window", "kept"),
    [("swa", "sliding_window", 128, 8), ("mamba", "mamba", None, 1)],
)
def test_a_sparse_group_lists_fewer_hashes_than_blocks(
    layout: Layout, kind: str, window: int | None, kept: int
) -> None:
    engine = BlockPool(layout)
    serve(engine, tokens(205))
    sparse, full = engine.take_events()
    assert (sparse["group_idx"], sparse["kv_cache_spec_kind"]) == (0, kind)
    assert sparse.get("kv_cache_spec_sliding_window") == window
    assert (full["group_idx"], full["kv_cache_spec_kind"]) == (1, "full_attention")
    assert sparse["token_ids"] == full["token_ids"] == tokens(192)
    assert sparse["block_hashes"] == full["block_hashes"][-kept:]


@pytest.mark.parametrize("layout", ["swa", "mamba"])
def test_a_hybrid_hits_a_shared_prefix_only_from_the_third_request(layout: Layout) -> None:
    engine = BlockPool(layout)
    hits = [serve(engine, tokens(160) + tokens(200, 1000 * n)) for n in (1, 2, 3)]
    assert hits == [0, 0, 160]


@pytest.mark.parametrize(("layout", "hit"), [("full", 64), ("swa", 16), ("mamba", 64)])
def test_a_window_group_cannot_resume_inside_a_reply(layout: Layout, hit: int) -> None:
    engine = BlockPool(layout)
    serve(engine, tokens(20), 50)
    assert serve(engine, tokens(20) + [0] * 50) == hit


@pytest.mark.parametrize("layout", ["full", "swa", "mamba"])
def test_any_request_within_the_limit_fits_and_each_copy_is_removed_once(layout: Layout) -> None:
    rng, engine = random.Random(0), BlockPool(layout, blocks=40)
    copies: Counter[tuple[int, int]] = Counter()
    for _ in range(300):
        reply = rng.randint(1, 40)
        length = rng.choice([engine.max_model_len - reply, rng.randint(1, 8) * BLOCK])
        shared = rng.randint(0, length)
        serve(engine, tokens(shared) + tokens(length - shared, 1000 * rng.randint(1, 3)), reply)
        for event in engine.take_events():
            for name in event["block_hashes"]:
                copies[event["group_idx"], name] += 1 if event["type"] == "BlockStored" else -1
                assert copies[event["group_idx"], name] >= 0
        assert copies.total() <= 40
        assert engine.pinned_blocks == 0
    assert 0 in copies.values()
