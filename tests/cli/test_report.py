import gzip
import json
import os
import subprocess

import pytest
from msgspec.structs import replace

from kvfold.decoder import records
from kvfold.decoder.log_file import LogFile
from tests.replay.report.logs import Log, words
from tests.samples import DATA
from tests.servers import KVFOLD, run_kvfold

CAPTURE = DATA / "captures/route-a-hybrid.jsonl.gz"


def saved(folder, kept):
    (file := LogFile(folder / "log.jsonl")).append(kept)
    file.close()
    return file.path


def report(*arguments):
    done = run_kvfold("report", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_text_json_and_html_agree_and_the_text_ends_in_advice(tmp_path):
    found = report(CAPTURE, "-o", page := tmp_path / "report.html")
    assert (found["hit"], found["prompt_tokens"], found["start"]) == (19_664, 32_630, 0)
    text = run_kvfold("report", CAPTURE).stdout
    assert " ".join(text.split()).endswith(" ".join(found["advice"]))
    for name in ("hit", "first_sight", "elsewhere", "evicted"):
        assert f" {found[name]:,} " in text
        assert f"<td>{found[name]:,}</td>" in page.read_text()


def test_a_trace_has_serial_numbers_and_nothing_of_the_prompts(tmp_path):
    log = Log()
    log.serve("a", words(40, 1), words(30, 2), salt="secret")
    log.serve("a", words(40, 1) + words(30, 2) + words(10, 3), salt="secret", after_s=1.5)
    log.records[-1].output_tokens = 9
    report(saved(tmp_path, log.records), "--trace", trace := tmp_path / "trace.jsonl.gz")
    both = {"time_unit": "ms", "block_size": 16}
    second = {"hash_ids": [0, 1, 3, 4, 5], "reply_blocks": 2}
    assert list(map(json.loads, gzip.decompress(trace.read_bytes()).splitlines())) == [
        {"timestamp": 0, "input_length": 40, "output_length": 0, "hash_ids": [0, 1, 2], **both},
        {"timestamp": 1500, "input_length": 80, "output_length": 9, **second, **both},
    ]


def test_scores_count_only_where_the_gateway_sent_nothing(tmp_path):
    log = Log()
    log.serve("a", words(40, 1))
    score = records.QueryRecord("m", words(40, 1), "score")
    assert report(saved(tmp_path, [*log.records, score]))["prompt_tokens"] == 40
    found = report(saved(tmp_path, [*log.records[:2], log.records[3], score, score]))
    assert (found["requests"], found["hit"]) == (2, 64)
    assert "only gave scores" in found["notes"][0]


def test_one_model_of_several_can_be_picked(tmp_path):
    log = Log()
    log.serve("a", words(40, 1))
    other = [
        records.PodRecord("b", "n"),
        replace(log.records[2], model="n", routed=records.Routed("b")),
    ]
    path = saved(tmp_path, [*log.records, *other])
    assert "The curve pools 2 models" in " ".join(report(path)["notes"])
    assert [pod["pod"] for pod in report(path, "--model", "n")["pods"]] == ["b"]
    assert "no model 'x', only 'm', 'n'" in run_kvfold("report", path, "--model", "x").stderr


def test_a_wrong_model_is_named_in_a_log_with_no_pods(tmp_path):
    path = saved(tmp_path, [records.QueryRecord("m", [1])])
    assert run_kvfold("report", path, "--model", "x").stderr.endswith("it has no model 'x'\n")


def test_a_file_that_begins_with_a_snapshot_shows_the_cache(run_gateway, a, tmp_path):
    log = tmp_path / "events.jsonl"
    with run_gateway(a.config, record=log, record_max_bytes=1 << 20) as gateway:
        a.cache(gateway, 3)
        while not any(tmp_path.glob("events.*.jsonl")):
            gateway.score([100_000] * 20_000)
    assert b'"batch"' not in log.read_bytes()
    assert report(log)["cache_tokens"] == 48


def test_a_pods_name_stays_text(tmp_path):
    log = Log([name := "<script>\x1b[2J"])
    log.serve(name, words(40, 1))
    done = run_kvfold("report", saved(tmp_path, log.records), "-o", page := tmp_path / "r.html")
    assert "<script>\\x1b[2J: 1 request" in done.stdout
    assert ("&lt;script&gt;" in page.read_text(), "<script" in page.read_text()) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("log.jsonl -o log.jsonl", "is an event log"),
        ("--trace log.jsonl missing.jsonl", "is an event log"),
        ("log.jsonl -o no/such.html", "cannot write no/such.html"),
        ("log.jsonl -o .", "not the name of a file"),
        ("log.jsonl -o old --trace ./old", "the same file"),
        ("log.jsonl --trace old", "no requests for a trace"),
        ("log.jsonl old -o old", "old, line 1"),
        ("empty -o old", "no pods or requests"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_no_file(tmp_path, arguments, said):
    saved(tmp_path, Log().records)
    (tmp_path / "old").write_text("kept\n")
    (tmp_path / "empty").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = run_kvfold("report", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True), done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = os.openpty()
    command, environment = [*KVFOLD, "report", CAPTURE], os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment, check=True)
    assert b"Reading" in os.read(ours, 9999)
    for descriptor in (ours, theirs):
        os.close(descriptor)
