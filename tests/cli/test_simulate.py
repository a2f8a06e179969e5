import gzip
import json

import pytest

from kvfold.decoder.lines import zstd
from kvfold.replay.simulator.baselines import POLICIES
from tests.samples import DATA
from tests.servers import run_kvfold

CAPTURES = DATA / "captures"
LINE = {"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]}
TRACE = "".join(json.dumps(LINE | {"timestamp": 500 * i}) + "\n" for i in range(20))


def test_json_is_a_line_a_policy_and_the_same_from_compressed_traces(tmp_path):
    outputs = set()
    for name, compress in {"t": bytes, "t.gz": gzip.compress, "t.zst": zstd.compress}.items():
        (tmp_path / name).write_bytes(compress(TRACE.encode()))
        outputs.add(run_kvfold("simulate", str(tmp_path / name), "--json").stdout)
    (output,) = outputs
    lines = [json.loads(line) for line in output.splitlines()]
    assert [(line["policy"], line["requests"]) for line in lines] == [(p, 16) for p in POLICIES]
    assert lines[0].keys() >= {"hit_ratio", "ttft_mean", "ttft_p50", "ttft_p99", "tpot_mean"}


def test_with_no_trace_it_generates_one_and_prints_a_table():
    result = run_kvfold("simulate", "--policy", "round-robin")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Simulated: 8 pods")
    assert "The traffic is generated" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("round-robin")


def simulated(*arguments, **options):
    done = run_kvfold("simulate", *arguments, "--json", check=True, **options)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_recording_is_reproduced_beside_its_own_figures():
    first, *others = simulated(CAPTURES / "route-a.jsonl.gz")
    assert [first["policy"], *(line["policy"] for line in others)] == ["as-recorded", *POLICIES]
    assert (first["pods"], first["block_size"], first["requests"]) == (2, 16, 120)
    assert first["recorded"]["hit_ratio"] == pytest.approx(0.735, abs=0.001)
    assert first["hit_ratio"] == pytest.approx(first["recorded"]["hit_ratio"], abs=0.005)


def test_flags_change_the_recorded_fleet():
    flags = "--pods", "3", "--cache-tokens", "2x", "--tier-tokens", "1.5M", "--policy", "kvfold"
    (line,) = simulated(CAPTURES / "route-a.jsonl.gz", *flags)
    assert (line["pods"], line["tier_tokens"], line["recorded"]["pods"]) == (3, 1_500_000, 2)
    assert line["cache_tokens"] == 2 * line["recorded"]["cache_tokens"]


def test_the_table_has_the_recorded_row_and_says_what_a_hybrid_cache_counts():
    lines = run_kvfold("simulate", CAPTURES / "route-a-hybrid.jsonl.gz").stdout.splitlines()
    assert "(recorded) 60.3% - - - -" in [" ".join(line.split()) for line in lines]
    assert any("its size counts the blocks of all groups" in line for line in lines)


@pytest.mark.parametrize("name", ["route-a-hybrid", "route-b-hybrid"])
def test_a_hybrid_recording_is_reproduced(name):
    (line,) = simulated(CAPTURES / f"{name}.jsonl.gz", "--policy", "as-recorded")
    assert line["hit_ratio"] == pytest.approx(line["recorded"]["hit_ratio"], abs=0.005)


@pytest.mark.parametrize(
    ("flags", "warns"), [([], True), (["--json"], True), (["--pods", "2"], False)]
)
def test_a_run_that_is_not_reproduced_says_so(flags, warns):
    query = {
        "kind": "query",
        "model": "m",
        "tokens": [7] * 33,
        "observed": {"a": {"hit_tokens": 0}},
    }
    log = "\n".join(map(json.dumps, [{"kind": "pod", "pod": "a", "model": "m"}, query, query]))
    done = run_kvfold("simulate", "-", *flags, input=log, check=True)
    assert ("48.5 points from the recorded one" in done.stdout + done.stderr) == warns


def test_a_flag_for_reading_files_needs_one():
    done = run_kvfold("simulate", "--time-unit", "s")
    assert (done.returncode, "without a file" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("size", "tokens"), [("512k", 512_000), ("4Ki", 4096), ("460,800", 460_800)]
)
def test_sizes_take_units(size, tokens):
    (line,) = simulated("-", "--cache-tokens", size, "--policy", "smg", input=TRACE)
    assert line["cache_tokens"] == tokens


def test_the_usual_cache_grows_to_hold_the_largest_request():
    huge = LINE | {"input_length": 512_000, "hash_ids": list(range(1000))}
    (line,) = simulated("-", "--policy", "smg", input=json.dumps(huge))
    assert line["cache_tokens"] == 512_512


@pytest.mark.parametrize(
    ("trace", "flags", "cause"),
    [
        ("", [], "it has no requests"),
        (TRACE + "{", [], "line 21: "),
        (json.dumps(LINE | {"input_length": -1}), [], "line 1: Expected `int` >= 1"),
        (json.dumps(LINE | {"hash_ids": [1]}), [], "line 1: 1 hash_ids for 1100 tokens"),
        (TRACE, ["--cache-tokens", "1200"], "line 1: a request needs 1536 tokens of cache"),
        (TRACE, ["--policy", "best"], "'best' is not one of kvfold, "),
        (TRACE, ["--speed", "nan"], "--speed"),
        (TRACE, ["--warmup", "1"], "--warmup"),
        (TRACE, ["--pods", "0"], "--pods"),
        (TRACE, ["--cache-tokens", "40GB"], "'40GB' is not a number of tokens, such as"),
        (TRACE, ["--cache-tokens", "2x"], "'2x' is not a size, since none was recorded"),
        (TRACE, ["--policy", "as-recorded"], "not possible without the recorded pods"),
        (TRACE, ["--time-unit", "h"], "'h' is not s, ms or us"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_is_refused_in_one_line(trace, flags, cause):
    result = run_kvfold("simulate", "-", *flags, input=trace)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in message
