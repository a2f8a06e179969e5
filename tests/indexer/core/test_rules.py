"""The engine's rules beyond plain blocks: lookahead, parts, guesses and slower tiers."""

import pytest

from kvfold.config import GroupConfig
from kvfold.indexer import Prompt
from tests.wire import BLOCK, CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

FULL, WINDOW, MAMBA = group(1), group(0, "sliding_window", 33), group(0, "mamba")
IDS = tokens(40)


def split(index, ids):
    return [each.by_medium for each in index.score("m", ids)]


def span(start, stop, size=BLOCK, kept=None, ahead=0, **fields):
    """A store of IDS[start:stop], in which a block's hash is where it ends."""
    ends = range(start + size, stop + 1, size) if kept is None else kept
    if ahead:
        fields["lookahead_token_ids"] = [IDS[end : end + ahead] for end in ends]
    return stored(ends, IDS[start:stop], start or None, size, **fields)


@pytest.mark.parametrize("kind", ["mla_attention", "sink_full_attention", "of_a_later_release"])
def test_other_kinds_need_every_block(pod, hit, kind):
    pod.apply(batch(span(0, 64, **group(0, kind)), removed([32])))
    assert hit(IDS) == 16


def test_an_mla_window_needs_its_last_blocks(pod, hit):
    window = group(0, "sliding_window_mla", 33)
    pod.apply(batch(span(0, 96, kept=[80, 96], **window), span(0, 96, **group(1, "mla_attention"))))
    assert (hit(IDS), hit(IDS[:96])) == (96, 0)


def test_groups_may_need_several_rounds_to_agree(pod, hit):
    window = span(0, 160, kept=[16, 32, 80, 96, 144, 160], **WINDOW)
    mamba = span(0, 160, kept=[32, 64, 128], **group(2, "mamba"))
    pod.apply(batch(window, span(0, 160, **FULL), mamba))
    assert hit(IDS) == 32  # 160, 128, 96 and 64 are each refused by one of them


@pytest.mark.parametrize("ahead", [1, 3, 20])
def test_a_block_matches_only_with_its_lookahead(index, pod, hit, ahead):
    pod.apply(batch(span(0, 32, ahead=ahead), span(32, 48, ahead=ahead)))
    assert hit(IDS[: 48 + ahead]) == 48
    assert hit(IDS[: 47 + ahead]) == hit([*IDS[: 47 + ahead], 7, 7]) == 32
    index.add_pod("plain", "m").apply(batch(span(0, 48)))
    found = index.score("m", [*IDS[: 47 + ahead], 7, 7])
    assert {each.pod.name: each.hit_tokens for each in found} == {"a": 32, "plain": 48}


def test_an_image_in_the_lookahead_is_part_of_the_block(pod, hit):
    pod.apply(batch(span(0, 32, ahead=2, extra_keys=[[["cat", 17]], [["cat", 1]]])))
    assert [hit(IDS, mm=[(name, 17)]) for name in ("cat", "dog")] == [32, 0]


def test_sglang_pairs_are_a_lookahead_within_the_prompt_less_its_last_token(pod, hit):
    pod.apply(batch(stored([1, 2], [IDS[i : i + 2] for i in range(32)])))
    assert [hit(ids) for ids in (IDS[:34], IDS[:33], [*IDS[:32], 7, 7])] == [32, 16, 16]


def test_hits_may_end_on_parts(pod, hit):
    part = [span(64, 80, **fields) for fields in (MAMBA, FULL)]
    pod.apply(batch(span(0, 64, 64, kept=[], **MAMBA), span(0, 64, 64, **FULL), *part))
    assert (hit(IDS), hit(IDS[:80])) == (80, 0)
    pod.apply(batch(removed([80], group_idx=1), span(64, 128, 64, **FULL)))
    assert (hit(IDS), hit(IDS[:100])) == (
        80,
        0,
    )  # a whole block serves a part, if all of it matches
    pod.apply(batch(removed([64], group_idx=1), part[1]))
    assert hit(IDS) == 0


def test_a_part_may_come_before_any_whole_block(pod, hit):
    for _ in range(40):
        pod.apply(batch(span(0, 16, **MAMBA), span(0, 16, **FULL)))
    pod.apply(batch(span(0, 64, 64, **MAMBA), span(0, 64, 64, **FULL)))
    assert (hit(IDS), hit(IDS[:60]), pod.ignored_events) == (64, 16, 0)


@pytest.mark.parametrize("sparse", [WINDOW, group(0)], ids=["window", "full"])
def test_without_mamba_no_hit_ends_on_a_part(pod, hit, sparse):
    pod.apply(batch(*(span(0, 64, 32, **fields) for fields in (sparse, FULL))))
    pod.apply(batch(*(span(64, 80, **fields) for fields in (sparse, FULL))))
    assert hit(IDS) == 64


def test_a_part_with_an_unannounced_parent_is_linked_when_its_block_fills(pod, hit):
    pod.apply(batch(span(0, 64, 64, kept=[], **MAMBA), span(0, 64, 64, **FULL)))
    pod.apply(batch(span(96, 112, **MAMBA), span(96, 112, **FULL)))
    assert hit(IDS) == 0
    pod.apply(batch(removed([112], group_idx=1), span(64, 128, 64, **FULL), span(96, 112, **FULL)))
    assert hit(IDS) == 112


def test_with_no_dense_group_listed_blocks_are_the_last_ones(pod, hit):
    pod.apply(batch(span(0, 256, kept=[240, 256], **WINDOW)))
    assert [hit(IDS[: n + 1]) for n in (32, 240, 256)] == [0, 0, 256]


def test_with_no_dense_group_only_the_last_window_is_guessed(pod, hit):
    pod.apply(batch(span(0, 256, kept=[48, 64, 112, 128, 240, 256], **WINDOW)))
    assert [hit(IDS[: n + 1]) for n in (192, 240, 256)] == [0, 0, 256]


def test_an_unannounced_parent_ends_the_last_step_that_listed_nothing(pod, hit):
    generated = stored([], tokens(1, start=0), parent=999, **WINDOW)
    pod.apply(batch(span(0, 64, kept=[], **WINDOW), generated))
    pod.apply(batch(span(64, 128, kept=[], **WINDOW)))
    pod.apply(batch(span(128, 192, kept=[176, 192], **WINDOW)))
    assert hit(IDS) == 192


def test_a_full_group_is_yet_to_show(pod, hit):
    pod.apply(batch(span(0, 32, **group(1, "sliding_window", 33))))
    assert hit(IDS) == 0
    pod.apply(batch(span(0, 32, **group(0))))
    assert hit(IDS) == 32


def test_a_full_group_that_lists_nothing_is_still_there(pod, hit):
    pod.apply(batch(span(0, 32, **WINDOW), span(0, 32, kept=[], **FULL)))
    assert (hit(IDS), pod.ignored_events) == (0, 1)


def test_an_offloaded_window_may_match_the_whole_prompt(index, pod):
    pod.apply(batch(span(0, 64, **WINDOW), span(0, 64, **FULL), CLEARED))
    pod.apply(batch(offloaded([32, 64], group_idx=0), offloaded([32, 64], group_idx=1)))
    assert split(index, IDS[:64]) == [{"CPU": 63}]


def test_a_hit_that_ends_inside_a_windows_chunk_needs_one_more(index, pod):
    window = group(0, "sliding_window", 32)
    pod.apply(batch(span(0, 128, 32, **window), span(0, 128, **FULL), CLEARED))
    pod.apply(batch(offloaded([128], group_idx=0), offloaded(range(16, 113, 16), group_idx=1)))
    assert split(index, IDS) == []
    pod.apply(batch(offloaded([96], group_idx=0)))
    assert split(index, IDS) == [{"CPU": 112}]


def test_a_full_group_must_gain_a_chunk_of_its_own(index, pod):
    pod.apply(batch(span(0, 128, **WINDOW), span(0, 128, 32, **FULL)))
    pod.apply(batch(offloaded(range(32, 129, 32), group_idx=0), offloaded([64], group_idx=1)))
    pod.apply(batch(removed([64, 96, 128], group_idx=1)))
    assert split(index, IDS) == [{"GPU": 32}]
    pod.apply(batch(offloaded([128], group_idx=1), removed([128], medium="CPU", group_idx=0)))
    assert split(index, IDS) == [{"GPU": 32, "CPU": 64}]


def test_offloaded_local_attention_needs_a_whole_span(index):
    local = GroupConfig(kind="chunked_local_attention", attention_chunk_size=48)
    pod = index.add_pod("a", "m", groups=[local])
    pod.apply(batch(span(0, 80), span(0, 80, **FULL), CLEARED))
    pod.apply(batch(offloaded([64, 80], group_idx=0), offloaded(range(16, 81, 16), group_idx=1)))
    assert split(index, IDS) == []  # although on the GPU those two would do
    pod.apply(batch(offloaded([48], group_idx=0)))
    assert split(index, IDS) == [{"CPU": 80}]


def test_a_tier_that_stores_what_it_had_was_emptied_by_the_reset(index, pod, hit):
    other = stored([1], tokens(1, start=0))
    pod.apply(batch(span(0, 32), other, offloaded([16, 32, 1]), CLEARED))
    assert hit(prompt(1, start=0)) == 16
    pod.apply(batch(span(0, 48), offloaded([48]), offloaded([16])))
    assert (hit(prompt(1, start=0)), pod.blocks) == (0, {"GPU": 3, "CPU": 2})


def test_chunks_that_share_a_block_show_no_reset(pod, hit):
    described = {"medium": "CPU", **group(0)}
    branch = stored([16, 9], [*IDS[:16], *tokens(1, start=0)], **described)
    pod.apply(batch(span(0, 32), span(0, 32, **described), CLEARED, branch))
    assert hit(IDS) == 32


def test_a_copy_belongs_to_its_owner(pod, hit):
    pod.apply(
        batch(span(0, 16), offloaded([16]), CLEARED, removed([16], medium="CPU", ownership="kvcr"))
    )
    assert hit(IDS) == 16
    pod.apply(batch(offloaded([16], ownership="kvcr"), removed([16], medium="CPU")))
    assert hit(IDS) == 16
    pod.apply(batch(removed([16], medium="CPU", ownership="kvcr"), offloaded([16], ownership="x")))
    assert (hit(IDS), pod.ignored_events) == (0, 1)


def lmcache(number, size=256, start=1000):
    """A chunk on its own hash chain, with the one token too many."""
    ids = tokens(40, start)[number * size : (number + 1) * size + 1]
    return stored(
        [-start - number], ids, 1 - start - number if number else None, size, medium="cpu"
    )


@pytest.mark.parametrize("sparse", [[], [WINDOW]], ids=["full", "hybrid"])
def test_own_chunks_serve_every_group(index, pod, sparse):
    on_gpu = [span(0, 64, **fields) for fields in (*sparse, group(len(sparse)))]
    pod.apply(batch(*on_gpu, lmcache(0), lmcache(1)))
    assert split(index, IDS) == [{"GPU": 64, "CPU": 448}]
    assert split(index, IDS[:256]) == [{"GPU": 64, "CPU": 191}]
    pod.apply(batch(removed([-1000], medium="CPU")))
    assert split(index, IDS) == [{"GPU": 64}]


def test_a_short_last_chunk_does_not_change_the_chunk_size(pod, hit):
    short = [stored([n], IDS[256:356], -1000, 100, medium="cpu") for n in range(9)]
    pod.apply(batch(lmcache(0), lmcache(1), *short))
    assert hit(IDS) == 512


@pytest.mark.parametrize("keys", [{"extra_keys": [["salt"], *[None] * 15]}, {"lora_name": "sql"}])
def test_where_keys_are_in_use_the_gpu_must_confirm_a_chunk(pod, hit, keys):
    plain = stored(range(1000, 1016), tokens(16, start=0))
    pod.apply(batch(span(0, 256, **keys), lmcache(0), plain, lmcache(0, start=0), CLEARED))
    assert hit(IDS) == 0
    pod.apply(batch(plain, lmcache(0, start=0)))
    pod.apply(batch(CLEARED))
    assert hit(prompt(16, start=0)) == 256


def test_sglangs_host_tier_keeps_to_pages(index, pod):
    fields = {"cache_salt": "s", "medium": "CPU_PINNED"}
    pod.apply(batch(span(0, 16, cache_salt="s"), span(0, 48, **fields)))
    assert split(index, Prompt(IDS[:48], cache_salt="s")) == [{"GPU": 16, "CPU": 16}]
    assert split(index, IDS) == []
