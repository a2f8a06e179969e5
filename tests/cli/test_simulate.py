import gzip
import json

import pytest

from kvfold.decoder.lines import zstd
from kvfold.replay.simulator.baselines import POLICIES
from tests.servers import run_kvfold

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
    assert result.stdout.splitlines()[-1].startswith("round-robin")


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
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_is_refused_in_one_line(trace, flags, cause):
    result = run_kvfold("simulate", "-", *flags, input=trace)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in message
