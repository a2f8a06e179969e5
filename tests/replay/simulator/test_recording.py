"""What a recording says of its traffic and its fleet."""

import base64
import json

import pytest

from kvfold.decoder.lines import LogError
from kvfold.decoder.topic import TierTopic
from kvfold.replay.simulator.figures import Recorded, of_recording
from kvfold.replay.simulator.files import files_in, read_files
from kvfold.replay.simulator.formats import Options
from kvfold.replay.simulator.groups import Group, Keeps
from kvfold.replay.simulator.simulation import simulate
from tests.samples import DATA
from tests.wire import batch, group, prompt, removed, stored, tokens

START = {"kind": "start", "seed": "0" * 16}


def pod(name, model="m", **fields):
    return {"kind": "pod", "pod": name, "model": model, **fields}


def events(name, seq, *events):
    payload = base64.b64encode(batch(*events)).decode()
    return {"kind": "batch", "pod": name, "seq": seq, "payload": payload}


def served(name, t, tokens, hit=0, model="m", **result):
    query = {"kind": "query", "t": t, "id": t, "model": model, "tokens": tokens}
    answer = {"kind": "result", "t": t + 1, "id": t, "observed": {name: {"hit_tokens": hit}}}
    return [query | {"routed": {"pod": name, "hit_tokens": hit}}, answer | result]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def read(tmp_path):
    return lambda *records, **options: read_files(
        [write(tmp_path / "log", records)], Options(**options)
    )


def said(recording, words):
    return any(words in note for note in recording.notes)


OLD_CHAT = stored([1, 2, 3, 4, 5], tokens(5)), removed([5, 4, 3, 2, 1])
CHAT = [
    START,
    pod("a"),
    pod("b"),
    *served("a", 10, prompt(2), output_tokens=41, ttft_s=0.2),
    events("a", 0, stored([1, 2, 3, 4], tokens(4))),
    *served("a", 20, prompt(5), hit=64, hold_s=0.5),
]


def test_a_chat_is_reproduced_with_its_reply(read):
    recording = read(*CHAT)
    assert [(r.arrival, r.output_tokens) for r in recording.requests] == [(0, 41), (9.5, 41)]
    assert (recording.setup.pods, recording.setup.warmup, recording.is_routed) == (2, 0, True)
    ratio = round(64 / (33 + 81), 6)
    assert of_recording(recording.requests) == Recorded(2, 2, 1, ratio, 0.2, 0.2, 0.2, 0.2, 0.02)
    assert simulate(recording.requests, "kvfold", recording.setup).hit_ratio == ratio


def test_a_stream_with_no_usage_has_about_a_token_in_each_event(read):
    recording = read(START, pod("a"), *served("a", 10, prompt(2), stream_events=92))
    assert recording.requests[0].output_tokens == 90
    assert said(recording, "estimated")


def test_what_a_pod_stored_long_before_does_not_lengthen_a_reply(read):
    old = [events("a", n, e) for n, e in enumerate([stored([9], tokens(1, 50)), *OLD_CHAT])]
    reply = events("a", 3, stored([1, 2, 3], tokens(3)))
    turns = *served("a", 10, prompt(2)), reply, *served("a", 20, prompt(5), hit=48)
    assert len(read(START, pod("a"), *old, *turns).requests[0].reply) == 1


def test_rotated_files_are_one_recording(tmp_path):
    write(tmp_path / "events.000001.jsonl", CHAT[:6])
    write(tmp_path / "events.jsonl", CHAT[6:])
    first, second = read_files(files_in([tmp_path]), Options()).requests
    assert second.follows == first.reply[0]


def test_a_request_that_was_not_served_is_left_out(read):
    assert len(read(*CHAT, *served("b", 30, prompt(1), served=False)).requests) == 2


def test_only_what_still_hit_was_cached_before_the_recording(read):
    before = events("a", 0, stored([1, 2, 3, 4], tokens(4)), removed([4, 3]))
    recording = read(START, pod("a"), before, *served("a", 10, prompt(5), hit=32))
    assert [request.warm_blocks for request in recording.requests] == [2]


def filled(name, blocks):
    first = events(name, 0, stored(range(1, blocks + 1), tokens(blocks, 5000)))
    return [pod(name), first, events(name, 1, removed([blocks]))]


@pytest.mark.parametrize(
    ("pods", "size", "note"),
    [
        ([*filled("a", 100), *filled("b", 20)[:2]], 1600, None),
        ([*filled("a", 100), *filled("b", 50)], 1200, "differ, from 800 to 1,600 tokens"),
        (filled("a", 100)[:2], 1600 + 32, "No pod's cache was ever full"),
        ([pod("a")], 460_800, "No events show the size"),
    ],
    ids=["one is full", "they differ", "none is full", "no events"],
)
def test_the_size_of_a_cache_is_what_full_pods_held(read, pods, size, note):
    recording = read(START, *pods, *served("a", 10, prompt(1), output_tokens=1))
    assert recording.setup.cache_tokens == size
    assert said(recording, note) if note else not said(recording, "cache")


def test_a_pod_that_replaces_another_is_not_one_more(read):
    change = {"kind": "removed", "pod": "b"}, pod("c")
    assert read(*CHAT, *change, *served("c", 30, prompt(1))).setup.pods == 2


def test_a_tier_is_as_large_as_it_has_been(read):
    topic = base64.b64encode(bytes(TierTopic("ab", 16, 0, (0,), "m"))).decode()
    store = stored([1, 2, 3], tokens(3, 9000), medium="CPU", **group(0))
    batches = [
        events("", seq, event) | {"kind": "tier_batch", "tier": "t", "topic": topic}
        for seq, event in enumerate([store, removed([3], medium="CPU", group_idx=0)])
    ]
    setup = read(*CHAT, {"kind": "tier", "tier": "t"}, *batches).setup
    assert (setup.tier_tokens, setup.pods_per_tier) == (48, 2)


def test_a_tier_that_restarts_on_another_port_is_one_tier(read):
    topic, records = base64.b64encode(bytes(TierTopic("ab", 16, 0, (0,), "m"))).decode(), []
    for t, (tier, blocks) in enumerate([("tcp://n:1", 3), ("tcp://n:2", 1)], start=1):
        store = stored(range(blocks), tokens(blocks, 9000), medium="CPU", **group(0))
        records += [{"kind": "tier", "tier": tier}, pod("a", tier=tier), pod("b", tier=tier)]
        records += [events("", 0, store) | {"kind": "tier_batch", "tier": tier, "topic": topic}]
        records += served("a", t, prompt(2))
    setup = read(START, *records).setup
    assert (setup.tier_tokens, setup.pods_per_tier) == (48, 2)


def test_one_model_is_chosen_of_several(read):
    both = *CHAT, pod("c", "other"), *served("c", 30, prompt(1), model="other")
    recording = read(*both, model="other")
    assert (len(recording.requests), recording.setup.pods) == (1, 1)
    for model in None, "absent":
        with pytest.raises(LogError, match="'m', 'other'"):
            read(*both, model=model)


def test_scores_count_only_where_nothing_was_routed(read):
    score = {"kind": "query", "model": "m", "tokens": prompt(1)}
    assert len(read(*CHAT, score).requests) == 2
    scored = read(START, pod("a"), score, score, score)
    assert ([r.arrival for r in scored.requests], scored.is_routed) == ([0, 1, 2], False)
    assert said(scored, "only scored")
    assert said(scored, "no times")


def test_prompts_with_no_pod_and_no_time_are_placed_with_a_note(read):
    query = {"kind": "query", "model": "m", "tokens": prompt(1)}
    recording = read(pod("a"), query, query | {"t": 1.8e9}, query | {"t": 1.8e9 + 2})
    assert recording.requests[-1].arrival == 2
    assert said(recording, "which pod served 3 of the prompts")


def test_pods_with_other_block_sizes_get_a_note(read):
    other = events("b", 0, stored([9], tokens(2, 50), block_size=32))
    assert said(read(*CHAT, other), "block sizes differ")


WINDOW, MAMBA = group(0, "sliding_window", 33), group(0, "mamba")


@pytest.mark.parametrize(
    ("sparse", "of_prompt", "of_reply", "at_its_end", "keeps"),
    [
        (WINDOW, [1, 2, 3], [4], False, Keeps.ALL),
        (WINDOW, [2, 3], [], False, Keeps.CHECKPOINTS),
        (WINDOW, [2, 3], None, False, Keeps.CHECKPOINTS),
        (MAMBA, [1, 2, 3], [4], False, Keeps.ALL),
        (MAMBA, [3], [4], False, Keeps.STEP_ENDS),
        (MAMBA, [3], [], False, Keeps.CHECKPOINTS),
        (MAMBA, [3], [], True, Keeps.CHECKPOINTS_AND_REPLY),
    ],
)
def test_stores_show_what_a_group_keeps(read, sparse, of_prompt, of_reply, at_its_end, keeps):
    last = tokens(4)[48:]
    batches = [[stored(of_prompt, tokens(3), **sparse), stored([1, 2, 3], tokens(3), **group(1))]]
    if of_reply is not None:
        batches.append([stored(of_reply, last, 3, **sparse), stored([4], last, 3, **group(1))])
    if at_its_end:
        batches.append([stored([4], last, 3, **sparse)])
    cached = sum(len(event["block_hashes"]) for each in batches for event in each)
    batches.append([removed([3], group_idx=1)])
    records = (events("a", seq, *each) for seq, each in enumerate(batches))
    setup = read(START, pod("a"), *served("a", 10, prompt(1), output_tokens=1), *records).setup
    window = sparse["kv_cache_spec_sliding_window"] or 0
    assert setup.layouts == ((Group(16, window, 0, not window, keeps), Group(16)),)
    assert setup.cache_tokens == 16 * cached


def test_a_log_of_version_1_is_read():
    recording = read_files([DATA / "logs/version-1.jsonl.gz"], Options())
    assert [request.prompt_tokens for request in recording.requests] == [129, 49, 49]


def test_events_alone_are_refused(read):
    with pytest.raises(LogError, match=r"no requests.*kvfold serve --record"):
        read(START, *filled("a", 3))


def test_a_log_and_a_trace_are_refused_together(tmp_path):
    trace = {"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [0]}
    files = [write(tmp_path / "log", CHAT), write(tmp_path / "trace", [trace])]
    with pytest.raises(LogError, match="trace: recordings and traces cannot"):
        read_files(files, Options())
