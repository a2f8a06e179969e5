"""What a report finds, on logs whose right answers are known."""

from collections import OrderedDict

import pytest
from msgspec.structs import replace

from kvfold.decoder import records
from kvfold.decoder.log import read_log
from kvfold.replay.log import requests, stores
from kvfold.replay.report.analysis import analyse
from kvfold.replay.report.html import as_html
from kvfold.replay.report.text import as_text
from tests.replay.report.logs import Log, classes, words
from tests.samples import LOGS


def test_each_class_gets_its_tokens():
    log, first = Log("ab", blocks=12), words(100, 1)
    log.serve("a", first)
    log.serve("a", first)
    log.serve("b", first)
    assert classes(log.findings()) == (96, 108, 96, 0)
    for pod in "ab":
        log.serve(pod, words(190, pod))
    log.serve("a", first[:70] + words(30, 2), after_s=100)
    found = log.findings()
    assert classes(found) == (96, 108 + 380 + 36, 96, 64)
    assert (found.prompt_tokens, found.not_yet_stored, found.is_full) == (780, 0, True)
    times = [(each.up_to_s, each.tokens, each.missed_tokens) for each in found.return_times]
    assert [each for each in times if each[1]] == [(1, 192, 96), (180, 64, 64)]


@pytest.mark.parametrize("layout", ["full", "swa", "mamba"])
@pytest.mark.parametrize("block_size", [16, 48])
def test_first_sight_is_what_an_unlimited_cache_would_miss(layout, block_size):
    unlimited = Log(blocks=10_000, block_size=block_size).chats(150, reply_tokens=40)
    log = Log("abc", layout, 1600 // block_size, block_size).chats(150, reply_tokens=40)
    found = log.findings()
    assert found.first_sight == found.prompt_tokens - unlimited.hit_tokens
    assert found.hit == log.hit_tokens == sum(pod.hit for pod in found.pods)
    assert min(classes(found)) > 0
    assert found.curve[-1].hit_ratio == pytest.approx(1 - found.first_sight / found.prompt_tokens)
    assert found.curve[-1].without_replies < found.curve[-1].hit_ratio - 0.03


def test_a_reply_that_was_evicted_is_no_first_sight_and_another_text_is():
    for repeated, expected in ((words(65, 2), 128), (words(65, 3), 64)):
        log = Log(blocks=12)
        log.serve("a", words(64, 1), words(65, 2))
        log.serve("a", words(190, 4))
        log.serve("a", words(64, 1) + repeated)
        assert log.findings().evicted == expected


def test_another_salt_adapter_or_model_is_a_first_sight():
    query = records.QueryRecord("m", words(40, 1))
    others = ({"cache_salt": "s"}, {"lora_name": "l"}, {"model": "n"})
    found = analyse(("", each) for each in [query, *(replace(query, **other) for other in others)])
    assert classes(found) == (0, 160, 0, 0)


def test_an_attempt_that_failed_does_not_make_its_retry_an_eviction():
    log = Log("ab")
    failed = records.QueryRecord("m", words(100, 1), "x", routed=records.Routed("b"))
    log.records += [failed, records.ResultRecord("x", served=False)]
    log.serve("a", words(100, 1))
    found = log.findings()
    assert (found.requests, classes(found)) == (1, (0, 100, 0, 0))
    assert "Attempts that no pod served are left out: 1." in found.notes


def test_requests_that_come_together_are_not_told_to_buy_cache():
    log = Log("ab")
    for pod in "ab":
        log.serve(pod, words(100, 1))
    log.records.insert(4, log.records.pop(6))  # the second query, before the first one's events
    found = log.findings()
    assert (found.evicted, found.not_yet_stored) == (96, 96)
    assert "more cache will not help" in found.advice[1]


def test_a_prefix_that_was_cached_before_the_recording_is_evicted_like_any_other():
    log = Log(blocks=12)
    log.serve("a", words(100, 1))
    del log.records[2:]
    for length, seed in ((100, 1), (190, 2), (190, 3), (100, 1)):
        log.serve("a", words(length, seed))
    found = log.findings()
    assert (found.hit, found.evicted, found.not_yet_stored) == (96, 96, 0)
    assert found.advice[1].startswith("Eviction loses")


def test_misses_with_no_eviction_are_not_told_to_buy_cache():
    log = Log()
    for _ in range(2):
        log.serve("a", words(100, 1))
        log.records.append(records.RestartRecord(pod="a"))
        log.pools, log.seqs = Log().pools, {"a": 0}
    assert (found := log.findings()).evicted == 96
    assert "the log shows no eviction" in found.advice[1]
    assert "the log shows no eviction" in without(log, records.QueryRecord).advice[0]


def without(log, *kinds):
    return analyse(("", each) for each in log.records if not isinstance(each, kinds))


def test_pods_with_no_events_are_listed_and_their_misses_get_no_cause():
    log = Log("ab", blocks=60).chats(100)
    whole, found = log.findings(), without(log, records.PodRecord, records.BatchRecord)
    traffic = [sorted((p.pod, p.requests, p.hit) for p in each.pods) for each in (whole, found)]
    assert traffic[0] == traffic[1]
    assert (found.evicted > 0, found.not_yet_stored) == (True, 0)
    assert "record again with the pods' KV events" in found.advice[1]

    found = analyse(("", each) for each in log.records if getattr(each, "pod", None) != "b")
    assert found.cache_tokens == whole.pods[0].cache_tokens
    assert (found.is_full, found.not_yet_stored) == (False, 0)
    assert "show no stored block: 1." in " ".join(found.notes)


def test_prompts_alone_claim_no_hit_rate():
    found = analyse([("", records.QueryRecord("m", words(40, 1)))] * 2)
    assert found.advice[0].startswith("The hit rate is not in this log, but no cache could take")
    assert "hit rate is 0" not in as_html(found)
    assert next(as_text(found)) == "2 requests with 80 prompt tokens."


def test_what_makes_the_figures_doubtful_is_said():
    log = Log("ab")
    log.pools["b"] = Log("b", block_size=48).pools["b"]
    for pod in "ab":
        log.serve(pod, words(100, 1), after_s=100)
    log.records += [records.QueryRecord("m", words(9, 2))]
    del log.records[0]  # so that it is no score
    log.records += [records.StartRecord("1" * 16, t=1)]
    notes = " ".join(log.findings().notes)
    for words_of_note in ("differ in block size", "which pod served 1 of 3", "out of order"):
        assert words_of_note in notes


def test_prompts_are_remembered_across_recordings_with_other_seeds():
    log, later = Log(), Log()
    for each in (log, later):
        each.serve("a", words(100, 1))
    log.records += [records.StartRecord("1" * 16), *later.records[1:]]
    found = log.findings()
    assert (classes(found), found.cache_tokens) == ((0, 104, 0, 96), 96)
    assert found.not_yet_stored == 0
    assert "several recordings" in without(log, records.QueryRecord).notes[1]


def lru_hits(prompts, blocks):
    cache, hits = OrderedDict(), 0
    for number, prompt in enumerate(prompts):
        keys = [tuple(prompt[:end]) for end in range(16, len(prompt) + 1, 16)]
        hits += 16 * sum(key in cache for key in keys[: (len(prompt) - 1) // 16])
        for key in reversed(keys + [number] * bool(len(prompt) % 16)):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits


def test_the_curve_is_that_of_a_real_cache_at_every_size():
    log = Log("ab", blocks=60).chats(120)
    found = log.findings()
    prompts = [each.tokens for each in log.records if isinstance(each, records.QueryRecord)]
    for point in found.curve:
        expected = lru_hits(prompts, point.cache_tokens // 16) / found.prompt_tokens
        assert point.hit_ratio == pytest.approx(expected, abs=1e-6), point
    (today,) = (point.cache_tokens for point in found.curve if point.today)
    assert 2 * 58 * 16 <= today == found.cache_tokens <= 2 * 60 * 16
    assert f"{found.point_at(2 * today).hit_ratio:.1%} at twice that" in " ".join(found.advice)


def test_the_hottest_prefixes_have_their_exact_counts():
    log = Log()
    for number in range(30):
        system = words(32, 0) + (words(64, 1) if number % 3 else words(160, 2))
        log.serve("a", system + words(20, 100 + number))
    log.serve("a", system + words(20, 129) + words(40, 3))  # which follows with no branch
    hottest = [(each.tokens, each.requests) for each in log.findings().hottest_prefixes]
    assert hottest == [(32, 31), (96, 21), (192, 10), (112, 2)]


@pytest.mark.parametrize("position", [0, 5, 16, 200])
@pytest.mark.parametrize("equal", [60, 900])
def test_a_timestamp_is_found_where_it_is(position, equal):
    log = Log()
    for number in range(40):
        stamp = [number, *[7] * (number % 4), 100 + number]
        system = words(position, number % 2) + stamp + words(equal, 2 + number % 2)
        log.serve("a", system + words(50, 100 + number))
    found = log.findings()
    (place,) = found.differences
    assert (place.position, place.lost_tokens) == (position, place.requests * equal)
    assert place.requests >= 30
    assert f"after the first {position}" in found.advice[1]


def test_an_images_placeholders_are_no_equal_text():
    def query(number):
        tokens = words(10 + number, number) + [60_000] * 500 + words(100, -1)
        return "", records.QueryRecord("m", tokens, mm=[records.Image(str(number), 10 + number)])

    assert analyse(map(query, range(10))).differences == []


def test_a_prompt_that_repeats_itself_differs_from_nothing():
    assert analyse([("", records.QueryRecord("m", [1, 2, 3] * 300))]).differences == []


def test_ordinary_chats_have_no_such_place():
    found = Log().chats(200, reply_tokens=40).findings()
    assert found.differences == []
    assert "would hardly raise it" in found.advice[1]


def test_events_alone_tell_what_was_computed_again():
    log = Log("ab", blocks=12)
    for pod, seed in (("a", 1), ("b", 1), ("b", 2), ("b", 1)):
        log.serve(pod, words(190, seed), after_s=5)
    kinds = records.QueryRecord, records.ResultRecord
    found = analyse(("", each) for each in log.records if not isinstance(each, kinds))
    stored = found.stored
    assert (stored.first_time, stored.same_pod, stored.other_pod) == (352, 176, 176)
    assert (classes(found), found.curve, found.cache_tokens) == ((None,) * 4, [], 352)
    assert [each.up_to_s for each in found.return_times if each.tokens] == [10]
    assert "cannot tell the hit rate" in found.notes[0]


def test_forgetting_keeps_the_hits_and_is_said(monkeypatch):
    log = Log("ab", blocks=60).chats(300)
    whole = log.findings()
    for module in (requests, stores):
        monkeypatch.setattr(module, "REMEMBERED_BLOCKS", 64)
    found = log.findings()
    assert (found.hit, found.elsewhere) == (whole.hit, whole.elsewhere)
    assert found.first_sight > whole.first_sight
    assert ["bound the memory" in " ".join(each.notes) for each in (whole, found)] == [False, True]


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.name)
def test_the_hit_is_the_engines_own_count(path):
    queries = [each for _, each in read_log(path) if isinstance(each, records.QueryRecord)]
    found = analyse(read_log(path))
    assert found.hit == sum(max(each.hit_tokens for each in q.observed.values()) for q in queries)
    assert sum(classes(found)) == found.prompt_tokens == sum(len(q.tokens) for q in queries)
    ratios = [point.hit_ratio for point in found.curve]
    assert ratios == sorted(ratios)
    assert len(found.advice) in (2, 3)
