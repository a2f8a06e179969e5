"""Traces as they are published, and as people have saved them."""

import gzip
import json

import pytest

from kvfold.decoder.lines import LogError
from kvfold.replay.simulator import trace as trace_module
from kvfold.replay.simulator.files import files_in, read_files
from kvfold.replay.simulator.formats import Options


def line(timestamp, length, ids, output=5, **fields):
    counts = {"input_length": length, "output_length": output}
    return {"timestamp": timestamp, **counts, "hash_ids": list(ids), **fields}


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def turn(t, length, ids):
    return {"t": t, "type": "n", "model": "m", "in": length, "out": 7, "hash_ids": list(ids)}


def shape(requests):
    """Each request's time, lengths and blocks, which are numbered in order of first use."""
    numbers = {}
    return [
        (*request[:3], [numbers.setdefault(block, len(numbers)) for block in request.blocks])
        for request in requests
    ]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = content if isinstance(content, str | bytes) else lines(content)
        (path := tmp_path / "t").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_files([path], Options(**options)).requests

    return read


MOONCAKE = [line(1000, 1100, [7, 8, 9]), line(3500, 1600, [7, 5, 8, 6], 0)]
SAVED = {
    "as published": lines(MOONCAKE),
    "by Windows": "\ufeff" + lines(MOONCAKE).replace("\n", "\r\n\r\n"),
    "in UTF-16": lines(MOONCAKE).encode("utf-16"),
    "compressed": gzip.compress(lines(MOONCAKE).encode()),
    "with floats": lines(MOONCAKE).replace("00,", "00.0,").replace("7,", "7.0,"),
    "as an array": json.dumps(MOONCAKE),
    "as an indented array": json.dumps(MOONCAKE, indent=2),
    "as indented objects": "\n".join(json.dumps(each, indent=2) for each in MOONCAKE),
    "in reverse": lines(MOONCAKE[::-1]),
    "with huge ids": lines(MOONCAKE).replace("7,", f"{-(2**70) - 1},"),
}


@pytest.mark.parametrize("form", SAVED)
def test_mooncakes_format_is_read_however_it_was_saved(read, form):
    assert shape(read(SAVED[form])) == [(0, 1100, 5, [0, 1]), (2.5, 1600, 1, [0, 2, 3])]


def test_bailians_is_in_seconds_with_an_id_for_each_blocks_own_tokens(read):
    chat = {"chat_id": 0, "parent_chat_id": -1, "type": "text", "turn": 1}
    requests = read([line(0.25, 40, [1, 2, 3], **chat), line(0.75, 33, [4, 2, 3], **chat)])
    assert shape(requests) == [(0, 40, 5, [0, 1]), (0.5, 33, 5, [2, 3])]
    assert {request.block_size for request in requests} == {16}


@pytest.mark.parametrize("size", [1, 16, 64, 528])
def test_the_block_size_follows_from_the_lengths(read, size):
    requests = read([line(100 * n, size * n + size // 2, range(n + (size > 1))) for n in (9, 90)])
    assert [(each.block_size, len(each.blocks)) for each in requests] == [(size, 9), (size, 90)]


@pytest.mark.parametrize(
    ("stamps", "fields", "flag", "seconds"),
    [
        ((0, 2), {}, "s", 2),
        ((0, 2), {}, "ms", 0.002),
        ((0, 2), {"time_unit": "s"}, None, 2),
        ((0, 2), {"time_unit": "ms"}, None, 0.002),
        ((0, 2000), {"chat_id": 1}, "ms", 2),
        ((0, 2000), {"chat_id": 1}, None, 2),
        ((0, 2000), {"requests": 1}, None, 2),
        ((0.5, 2000.5), {}, None, 2),
        ((1.8e9, 1.8e9 + 2), {}, None, 2),
        ((1.8e12, 1.8e12 + 2000), {}, None, 2),
        ((1.8e15, 1.8e15 + 2e6), {}, None, 2),
    ],
)
def test_the_unit_of_time_is_the_flags_or_the_files(read, stamps, fields, flag, seconds):
    requests = read([line(t, 1100, [1, 2, 3], **fields) for t in stamps], time_unit=flag)
    assert requests[1].arrival == seconds


def test_dates_tell_the_unit_in_bailians_format_too(read):
    assert read([line(1.8e12 + t, 40, [1, 2, 3], chat_id=1) for t in (0, 2000)])[1].arrival == 2


@pytest.mark.parametrize(
    ("second", "is_said"), [(30, True), (300.5, True), (300, False), (0, False)]
)
def test_a_unit_that_is_in_doubt_is_named(tmp_path, second, is_said):
    (path := tmp_path / "t").write_text(lines(line(t, 1100, [1, 2, 3]) for t in (0, second)))
    assert any("--time-unit s" in note for note in read_files([path], Options()).notes) == is_said


@pytest.mark.parametrize(("scope", "second"), [("local", 3), ("global", 0)])
@pytest.mark.parametrize("inner", [(0, 2), (10, 12)], ids=["from its start", "from the parent's"])
def test_a_folder_of_kv_cache_testers_has_a_conversation_in_each_file(
    tmp_path, scope, second, inner
):
    agent = {"t": 10, "type": "subagent", "requests": [turn(t, 70, [3]) for t in inner]}
    about = {"id": "a", "models": ["m"], "block_size": 64, "hash_id_scope": scope}
    first = about | {"requests": [turn(0, 130, [1, 2]), agent]}
    (tmp_path / "trace_1.json").write_text(json.dumps(first, indent=1))
    (tmp_path / "trace_2.json").write_text(json.dumps(about | {"requests": [turn(0, 64, [1])]}))
    (tmp_path / "rates.txt").write_text("not a trace")
    trace = read_files(files_in([tmp_path]), Options())
    expected = [(0, 130, 7, [0, 1]), (10, 70, 7, [2]), (12, 70, 7, [2]), (120, 64, 7, [second])]
    assert shape(trace.requests) == expected
    assert trace.notes == ["Conversations are taken to start 120 s apart."]
    parent, one, two, other = (request.follows for request in trace.requests)
    assert (one, len({parent, two, other})) == (trace.requests[2].reply_id, 3)


EXPORTED = {"time_unit": "ms", "block_size": 16}


def test_an_exported_trace_links_a_reply_to_the_prompt_that_repeats_it(read):
    first, other, second = read(
        [
            line(0, 40, [0, 1, 2], 30, **EXPORTED),
            line(1, 40, [0, 1, 3], 2, **EXPORTED),  # whose reply is too short to be that one
            line(2, 90, [0, 1, 4, 5, 6, 7], 0, reply_blocks=2, **EXPORTED),
        ]
    )
    assert (list(first.reply), other.reply) == (list(second.blocks[2:4]), ())
    assert (second.follows, second.warm_blocks, second.output_tokens) == (first.reply[0], 0, 16)


def test_cached_blocks_that_are_no_reply_were_there_before(read):
    (request,) = read([line(0, 90, range(6), reply_blocks=4, **EXPORTED)])
    assert (request.warm_blocks, request.follows) == (4, None)


def test_one_model_is_chosen_of_several(read):
    both = [line(0, 40, [0, 1, 2], model="a"), line(50, 41, [3, 4, 5], model="b")]
    assert [request.prompt_tokens for request in read(both, model="b")] == [41]
    for model in None, "c":
        with pytest.raises(LogError, match=r"--model.* 'a', 'b'"):
            read(both, model=model)


def test_long_prompts_in_a_large_trace_get_larger_blocks(read, monkeypatch):
    monkeypatch.setattr(trace_module, "MERGE_BEYOND", 1000)
    ids = [[*range(202), *range(1000 * n, 1000 * n + 100)] for n in range(1, 20)]
    requests = read([line(100 * n, 16 * 302, each) for n, each in enumerate(ids)])
    assert {(request.block_size, len(request.blocks)) for request in requests} == {(64, 75)}
    assert len(set(requests[0].blocks) & set(requests[-1].blocks)) == 50


def test_a_trace_that_is_too_large_is_refused_where_it_becomes_so(read, monkeypatch):
    monkeypatch.setattr(trace_module, "MAX_BLOCKS", 4)
    with pytest.raises(LogError, match=r"line 2: at most .* can be simulated"):
        read(MOONCAKE * 2)


def test_arrivals_that_share_a_timestamp_are_spread_in_order_up_to_the_next(read):
    values = [line(stamp, 600 + i, [0, i]) for i, stamp in enumerate([5000, 5000, 5000, 8000])]
    a, b, c, d = trace = read(values)
    assert 0 < a.arrival < b.arrival < c.arrival < d.arrival == 3
    assert [r.prompt_tokens for r in trace] == [600, 601, 602, 603]
    assert read(values) == trace != read(values, seed=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "only lengths.*share a prefix.*Bailian's"),
        ("2023-11-16 18:15:46.6805900,374,44\n", "it is a CSV"),
        ([line(t, 40, [0, 1, 2]) for t in (0, 12.5, 40.25)], "give --time-unit s"),
        ([{"timestamp": 0, "input_length": 9}], "line 1: it has no `hash_ids`.*These work"),
        ("# a comment\n" + lines(MOONCAKE), "line 1: it is not a JSON object"),
        (json.dumps([line(float("nan"), 9, [0])]), r"object 1: Expected `float` >= 0"),
        ([line(0, 900, [])], "`hash_ids` are empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ([line(t, 600, [0, 1]) for t in (0, 0.5, 3)], "within 3 ms; give --time-unit s"),
        ([*MOONCAKE, line(4000, 1100, range(69))], "line 3: 69 hash_ids for 1100 tokens, not 1 "),
        ([line(0, 1100, [1])], "give --block-size"),
        ([line(0, 1100.5, [1, 2, 3])], "line 1: Expected `int`.*input_length"),
        (json.dumps(MOONCAKE)[:-1], "the array is cut short"),
        (json.dumps(MOONCAKE, indent=1).replace("1600", "x"), "object 2: Expecting value"),
        ("[1]", "object 1: Expected `object`"),
        ("[]", "it has no requests"),
        ([{"requests": [{"in": 64}]}], r"missing required field `t` - at `\$.requests\[0\]`"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(LogError, match=cause):
        read(content)
