"""No event makes a pod cost without limit, or spoils what was learned of it."""

import random

import msgpack
import pytest

from kvfold.cext.wire.batch import MAX_EVENTS
from kvfold.decoder import DecodeError
from kvfold.indexer import PrefixIndex, Prompt
from kvfold.indexer.core.cache import MAX_PAYLOAD_BYTES
from tests.wire import CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

ONE_GROUP = [group(0)]
HYBRID = [group(0, "sliding_window", 33), group(1)]


def good(groups, start):
    return [stored(range(start, start + 4), tokens(4, start), **fields) for fields in groups]


def odd(size=16, count=2, **fields):
    return stored(range(900, 900 + count), range(size * count), block_size=size, **fields)


ABSURD = {
    "a huge block": odd(2**16 + 16, 1),
    "a huge block without tokens": stored([900], block_size=2**30),
    "a larger block": odd(4096, 1),
    "larger blocks": odd(4096),
    "tiny blocks": odd(1, 64),
    "an odd block": odd(7, 1),
    "another kind": odd(**group(0, "mamba")),
    "another window": odd(**group(0, "sliding_window", 2**30)),
    "a lookahead": odd(lookahead_token_ids=[[16], [32]]),
    "a huge lookahead": odd(count=1, lookahead_token_ids=[[1] * 257]),
    "lookaheads that differ": odd(lookahead_token_ids=[[16], [32, 33]]),
    "group 64": odd(group_idx=64),
}


@pytest.mark.parametrize("groups", [ONE_GROUP, HYBRID], ids=["one group", "hybrid"])
@pytest.mark.parametrize("absurd", ABSURD.values(), ids=ABSURD)
def test_an_absurd_store_is_counted_and_changes_nothing(pod, hit, groups, absurd):
    pod.apply(batch(*good(groups, 1000)))
    pod.apply(batch(absurd))
    assert (hit(prompt(4)), hit(prompt(2)), pod.ignored_events) == (64, 32, 1)
    pod.apply(batch(*good(groups, 5000)))
    assert (hit(prompt(4, 5000)), pod.blocks) == (64, {"GPU": 8 * len(groups)})


@pytest.mark.parametrize("groups", [ONE_GROUP, HYBRID], ids=["one group", "hybrid"])
@pytest.mark.parametrize("absurd", ABSURD.values(), ids=ABSURD)
def test_an_absurd_first_store_is_overruled(pod, hit, groups, absurd):
    pod.apply(batch(absurd))
    for start in (5000, 1000):
        pod.apply(batch(*good(groups, start)))
    assert (hit(prompt(4)), hit(prompt(2))) == (64, 32)


@pytest.mark.parametrize(
    "bogus",
    [
        odd(**group(37)),
        odd(count=0, **group(5, "mamba")),
        odd(medium="CPU", **group(1)),
        odd(group_idx=1),
        odd(**group(1)),
        odd(4096, 1, **group(1, "mamba")),
        stored([], tokens(1), **group(1)),
    ],
)
def test_a_lone_store_makes_no_group(pod, hit, bogus):
    pod.apply(batch(*good(ONE_GROUP, 5000)))
    for _ in range(2):
        pod.apply(batch(bogus))
    pod.apply(batch(*good(ONE_GROUP, 1000)))
    assert hit(prompt(4)) == 64


@pytest.mark.parametrize(("beside", "patience"), [([], 32), ([odd(**group(0))], 256)])
def test_a_group_lapses_if_it_never_stores_again(pod, hit, beside, patience):
    pod.apply(batch(*beside, odd(**group(1, "mamba"))))
    for _ in range(patience):
        assert hit(prompt(4)) == 0
        pod.apply(batch(*good(ONE_GROUP, 1000)))
    assert hit(prompt(4)) == 64


def bogus_stores(pod, size, count, fields):
    """More than there are votes, each with a parent that is never announced."""
    for n in range(10**6, 10**6 + 1000, 10):
        pod.apply(
            batch(stored(range(n + 1, n + 1 + count), range(size * count), n, size, **fields))
        )


@pytest.mark.parametrize(
    "groups",
    [ONE_GROUP, HYBRID, HYBRID[::-1], [group(0), group(1, "mamba")]],
    ids=["one group", "full beside a window", "a window", "mamba"],
)
@pytest.mark.parametrize(("size", "count"), [(4, 1), (4, 3), (7, 1), (64, 1), (64, 2)])
@pytest.mark.parametrize("blocks", [1, 4])
@pytest.mark.parametrize("are_first", [True, False], ids=["before", "after"])
def test_stores_that_cannot_be_linked_change_nothing(
    pod, hit, groups, size, count, blocks, are_first
):
    if are_first:
        bogus_stores(pod, size, count, groups[-1])
    for start in (1000, 5000):
        hashes = range(start, start + blocks)
        pod.apply(batch(*(stored(hashes, tokens(blocks, start), **each) for each in groups)))
        assert hit(prompt(blocks, start)) == 16 * blocks
        bogus_stores(pod, size, count, groups[-1])
        assert hit(prompt(blocks, start)) == 16 * blocks
        pod.load(pod.save())
        bogus_stores(pod, size, count, groups[-1])
    assert (hit(prompt(blocks)), pod.block_size) == (16 * blocks, 16)
    assert pod.ignored_events + pod.orphans >= 400


@pytest.mark.parametrize("order", ["whole, part", "part, whole", "in one batch"])
def test_after_a_late_start_a_resolved_part_is_no_whole_block(pod, hit, order):
    """Unlike bogus stores, these stores of an unknown parent come for both groups."""
    groups = [group(0), group(1, "mamba")]
    whole = [stored([2, 3], tokens(8, 9000), 1, 64, **each) for each in groups]
    part = [stored([10], tokens(1, 5000), **each) for each in groups]
    batches = {"whole, part": [whole, part], "part, whole": [part, whole]}
    for events in batches.get(order, [whole + part]):
        pod.apply(batch(*events))
    pod.expect(Prompt(prompt(12)))
    pod.apply(batch(*(stored([20, 21], tokens(12)[64:], 1, 64, **each) for each in groups)))
    assert (pod.block_size, pod.ignored_events) == (64, 0)
    assert (hit(prompt(12)), hit(prompt(1, 5000))) == (192, 16)


def test_bogus_stores_do_not_keep_orphans_from_being_resolved(pod, hit):
    bogus_stores(pod, 4, 1, group(0))
    pod.expect(Prompt(prompt(4)))
    pod.apply(batch(stored([3, 4], tokens(4)[32:], parent=2, **group(0))))
    bogus_stores(pod, 4, 1, group(0))
    assert hit(prompt(4)) == 64


def test_a_batch_with_too_many_groups_adds_none(pod, hit):
    pod.apply(batch(*good(ONE_GROUP, 1000)))
    pod.apply(batch(*(odd(**group(g)) for g in range(200))))
    assert (hit(prompt(4)), pod.ignored_events) == (64, 199)


def test_stores_without_hashes_have_no_say_in_the_layout(pod, hit):
    hashless = [stored([], tokens(8), block_size=64, **fields) for fields in [{}, group(0)] * 20]
    for events in (hashless, good(ONE_GROUP, 1000), hashless):
        pod.apply(batch(*events))
    assert hit(prompt(3)) == 48


def test_full_attention_may_be_announced_late(pod, hit):
    pod.apply(batch(*good([{}], 5000)))
    pod.apply(batch(*good(ONE_GROUP, 1000)))
    assert (hit(prompt(4)), pod.ignored_events) == (64, 0)


def test_groups_that_hold_one_hash_count_whatever_their_numbers(pod, hit):
    for fields in (group(2, "mamba"), group(0)):
        pod.apply(batch(*good([fields], 1000)))
    pod.apply(batch(removed([1003], group_idx=2)))
    assert hit(prompt(4)) == 48


def test_a_pod_that_sends_no_kinds_is_not_given_one(pod, hit):
    pod.apply(batch(*good([{}], 1000), removed([1000])))
    pod.apply(batch(odd(**group(0, "mamba"))))
    assert (hit(prompt(4)), pod.ignored_events) == (0, 1)


def test_one_store_in_another_style_does_not_change_a_tiers_rule(pod, hit):
    pod.apply(batch(*good(ONE_GROUP, 1000), offloaded(range(1000, 1004), group_idx=0), CLEARED))
    pod.apply(batch(odd(256, 1, medium="CPU")))
    assert hit(prompt(4)) == 64


def test_groups_that_store_together_count_whatever_their_numbers(pod, hit):
    pod.apply(batch(stored([1], tokens(1), **group(0)), stored([], tokens(1), **group(7, "mamba"))))
    assert hit(prompt(1)) == 0


def test_one_odd_position_does_not_change_a_tiers_chunk_size(pod, hit):
    pod.apply(batch(stored(range(1, 65), tokens(64)), offloaded(range(2, 65, 2)), CLEARED))
    pod.apply(batch(offloaded([3])))
    assert hit(prompt(64)) == 1024


def test_there_is_a_limit_on_groups_and_media_together(pod):
    media = ["GPU", "CPU", "FS"]
    pod.apply(batch(*(offloaded([1], m, group_idx=g) for m in media for g in range(64))))
    assert (pod.blocks, pod.ignored_events) == ({"GPU": 64, "CPU": 64}, 64)


def test_a_payload_past_a_limit_is_refused_whole(pod, hit):
    with pytest.raises(DecodeError, match=f"the limit is {MAX_PAYLOAD_BYTES}"):
        pod.apply(batch(stored([1], tokens(1), padding=bytes(MAX_PAYLOAD_BYTES))))
    assert not pod.try_apply(msgpack.packb([1.0, [stored([1], tokens(1))] + [["x"]] * MAX_EVENTS]))
    assert hit(prompt(1)) == 0


def test_past_the_cap_a_tiers_oldest_blocks_go_and_the_gpus_stay():
    index = PrefixIndex(max_blocks_per_pod=100)
    pod = index.add_pod("a", "m")
    pod.apply(batch(stored(range(-10, 0), tokens(10, start=10**6))))
    for n in range(70_000):  # more batches than there are stamps
        pod.apply(batch(stored([n], tokens(1, n)), offloaded([n], "STORAGE"), removed([n])))
        assert sum(pod.blocks.values()) <= 100
    assert index.score("m", prompt(10, start=10**6))[0].hit_tokens == 160
    cached = [n for n in range(69_000, 70_000) if index.score("m", prompt(1, n))]
    assert cached == list(range(70_000 - pod.blocks["STORAGE"], 70_000))
    assert pod.dropped_blocks == 70_000 - len(cached)


def test_past_the_cap_the_gpus_oldest_blocks_go_too():
    index = PrefixIndex(max_blocks_per_pod=64)
    pod = index.add_pod("a", "m")
    for n in range(0, 400, 4):
        pod.apply(batch(*good(ONE_GROUP, n)))
    assert 56 <= pod.blocks["GPU"] <= 64
    assert [bool(index.score("m", prompt(4, n))) for n in (0, 300, 396)] == [False, False, True]


@pytest.mark.parametrize("medium", ["GPU", "STORAGE"])
@pytest.mark.parametrize("is_loaded", [False, True], ids=["live", "from a snapshot"])
def test_past_the_cap_a_shared_root_stays_and_its_oldest_leaves_go(medium, is_loaded):
    index = PrefixIndex(max_blocks_per_pod=100)
    pod, root = index.add_pod("a", "m"), tokens(6)

    def store(hashes, ids, parent=None):
        moved = [offloaded(hashes, medium), removed(hashes)] if medium != "GPU" else []
        pod.apply(batch(stored(hashes, ids, parent), *moved))

    store([1, 2, 3], root[:48])
    store([4, 5, 6], root[48:], parent=3)
    if is_loaded:
        pod.load(pod.save())
    for n in range(10, 1000, 5):
        store(range(n, n + 5), tokens(5, n), parent=6)
    hits = [index.score("m", root + prompt(5, n))[0].hit_tokens // 16 for n in range(10, 1000, 5)]
    assert (hits[0], hits[-1], hits) == (6, 11, sorted(hits))
    assert sum(hit - 6 for hit in hits) + 6 == pod.blocks[medium]


@pytest.mark.parametrize("seed", range(10))
def test_past_the_cap_every_block_that_stays_can_still_hit(seed):
    dice, index = random.Random(seed), PrefixIndex(max_blocks_per_pod=200)
    pod, prefixes = index.add_pod("a", "m"), {None: []}

    def usable():
        hits = {key: index.score("m", [*ids, 7]) for key, ids in prefixes.items()}
        return [key for key, hit in hits.items() if hit and hit[0].hit_tokens == len(prefixes[key])]

    for n in range(0, 1500, 10):
        parent, count = dice.choice([None, *usable()]), dice.randint(1, 9)
        prefixes |= {n + i: prefixes[parent] + tokens(i + 1, 100 * n) for i in range(count)}
        pod.apply(batch(stored(range(n, n + count), tokens(count, 100 * n), parent)))
    assert pod.dropped_blocks > 400
    assert len(usable()) == pod.blocks["GPU"]


@pytest.mark.parametrize("was_near", [False, True], ids=["long before", "near it once"])
def test_a_root_from_before_a_large_cap_was_near_stays_too(was_near):
    index = PrefixIndex(max_blocks_per_pod=1_100_000)
    pod, blank = index.add_pod("a", "m"), 0xA5A5A5A5
    passing = range(100, 60_100 if was_near else 101)
    pod.apply(batch(stored(passing, passing, block_size=1)))
    pod.apply(batch(stored([1], [1], block_size=1), removed(passing)))
    pod.apply(batch(stored([2, 3], [2, 3], parent=1, block_size=1)))
    branch = batch(stored([blank << 32 | n for n in range(5000)], [blank] * 5000, 3, block_size=1))
    for n in range(10, 240):
        pod.apply(branch.replace(blank.to_bytes(4), n.to_bytes(4)))
    hits = [index.score("m", [1, 2, 3, *[n] * 5001])[0].hit_tokens for n in (10, 239)]
    assert hits == [3, 5003]


def wild_event(dice, shapes):
    """Well formed, mostly true to a layout, and over so few values that everything collides."""
    fields, size, ahead = dice.choice(shapes)
    size = dice.choice([size] * 8 + [0, 1, 2, 4, 8])
    spanned = dice.choice([0, 1, 1, 1, 2, 3, 6])
    hashes = dice.choices(range(40), k=dice.choice([spanned, spanned, dice.randint(0, spanned), 1]))
    fields = fields | dice.choice([{}] * 6 + [{"medium": m} for m in ("CPU", "cpu_pinned", "FS")])
    if dice.random() < 0.3:
        return CLEARED if dice.random() < 0.05 else removed(hashes, **fields)
    if ahead:
        fields["lookahead_token_ids"] = [dice.choices([0, 1], k=ahead) for _ in hashes]
    if dice.random() < 0.02:
        fields["extra_keys"] = [
            dice.choice([None, ["s"], [["x", dice.randrange(9)]]]) for _ in hashes
        ]
    ids = dice.choices([0, 1], [9, 1], k=spanned * size)
    return stored(hashes, ids, dice.choice([None, dice.randrange(40)]), size, **fields)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_came_before_saving_changes_no_answer_and_clearing_leaves_nothing(seed):
    dice = random.Random(seed)
    kinds = [("full_attention", None), ("sliding_window", 5), ("mamba", None), (None, None)]
    ahead, cap = dice.choice([0, 0, 1, 5]), dice.choice([5, 30, 10**6])
    shapes = [(group(g, *dice.choice(kinds)), dice.choice([2, 4, 8]), ahead) for g in range(3)]
    shapes = [*shapes[: dice.randint(1, 3)], *[({}, 4, 0)] * dice.randint(0, 1)]
    index = PrefixIndex(max_blocks_per_pod=cap)
    pod = index.add_pod("a", "m")
    prompts = [Prompt(dice.choices([0, 1], [9, 1], k=dice.randint(0, 40))) for _ in range(30)]

    def answers():
        return pod.blocks, [[hit.by_medium for hit in index.score("m", p)] for p in prompts]

    for now in range(300):
        sent = pod.expect(dice.choice(prompts))
        pod.apply(batch(*(wild_event(dice, shapes) for _ in range(dice.randint(1, 4)))))
        pod.sent.end(sent, now)
        pod.sent.expire(now + 9)
        pod.contradict(sent, dice.randrange(50), dice.randrange(50))
        pod.reconcile()
        pod.group_that_ends_hit(sent.prompt)
        if now % 20 == 0:
            before = answers()
            pod.load(pod.save())
            assert answers() == before
        if now % 100 == 99:
            pod.clear(keep_layout=True)
            assert answers() == ({}, [[]] * len(prompts))
            assert pod.save().hashes == pod.save().dependents == b""
