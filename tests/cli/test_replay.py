import base64
import json
import os
import subprocess

import pytest

from tests.samples import LOGS
from tests.servers import KVFOLD, gateway_process, run_kvfold
from tests.wire import CLEARED, batch, group, offloaded, prompt, removed, stored, tokens

POD = {"kind": "pod", "pod": "a", "model": "m"}


def logged(seq, payload):
    encoded = base64.b64encode(payload).decode()
    return {"kind": "batch", "t": seq, "pod": "a", "seq": seq, "payload": encoded}


def query(**observed):
    line = {"kind": "query", "id": "q", "model": "m", "tokens": prompt(3)}
    return line | {"observed": {"a": observed}} if observed else line


STORE = logged(0, batch(stored([1, 2, 3], tokens(3)), offloaded([1, 2, 3]), removed([3])))


def replay(*lines, flags=()):
    return run_kvfold("replay", "-", *flags, input="\n".join(map(json.dumps, lines)))


def test_json_is_the_score_reply_and_the_id():
    result = replay(POD, STORE, query(), query() | {"model": "other"}, flags=["--json"])
    split = {"GPU": 32, "CPU": 16}
    pod = {"pod": "a", "dp_rank": 0, "hit_tokens": 48, "by_medium": split, "score": 44.8}
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"id": "q", "best": "a", "prompt_tokens": 49, "pods": [pod]},
        {"id": "q", "best": None, "prompt_tokens": 49, "pods": []},
    ]


@pytest.mark.parametrize(
    ("observed", "status", "said"),
    [
        ({"hit_tokens": 48, "gpu_tokens": 32}, 0, "1 of 1 answers exact"),
        ({"hit_tokens": 32}, 1, "line 3: query 'q', pod 'a': predicted hit_tokens 48, observed 32"),
        ({"hit_tokens": 48, "gpu_tokens": 48}, 1, "predicted gpu_tokens 32, observed 48"),
        ({}, 2, "nothing to check"),
    ],
)
def test_check_compares_with_the_engines_answer(observed, status, said):
    result = replay(POD, STORE, query(**observed), flags=["--check"])
    assert result.returncode == status
    assert said in result.stdout + result.stderr


def test_a_later_result_is_compared_with_the_answer_of_its_time():
    outcome = {"kind": "result", "id": "q", "observed": {"a": {"hit_tokens": 0}}}
    result = replay(POD, query(), STORE, outcome, flags=["--check"])
    assert (result.returncode, result.stderr) == (0, "")


def test_a_result_with_no_query_is_reported():
    result = replay(POD, {"kind": "result", "id": "q", "observed": {"a": {"hit_tokens": 0}}})
    assert "1 results had no recent query" in result.stdout


def test_ranks_have_sequences_of_their_own():
    first, second = (logged(0, batch(stored([1], tokens(1)), dp_rank=rank)) for rank in (1, 2))
    result = replay(POD, first, second, logged(7, b"\xc1"), query(), flags=["--json"])
    assert [(p["dp_rank"], p["hit_tokens"]) for p in json.loads(result.stdout)["pods"]] == [
        (1, 16),
        (2, 16),
    ]
    assert "rank 0" not in result.stderr


def test_faults_in_the_stream_are_handled_as_they_would_be_live():
    lines = [POD, STORE, logged(1, b"\xc1"), query(hit_tokens=0)]
    lines += [STORE | {"seq": 2}, query(hit_tokens=48), logged(5, batch())]
    result = replay(*lines, query(hit_tokens=0), flags=["--check"])
    assert result.returncode == 0
    assert "2 gaps, 1 malformed batches" in result.stdout


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ([STORE], "line 1: no earlier line of kind `pod` declares 'a'"),
        ([POD | {"groups": [{"kind": "swa"}]}], "line 1: groups.0.kind"),
        ([POD | {"pod": "b"}, query(hit_tokens=0)], "line 2: no earlier line of kind `pod`"),
        ([POD, "text"], "line 2"),
        ([], "no pods, batches or queries"),
    ],
)
def test_a_bad_log_is_refused_in_one_line(lines, said):
    result = replay(*lines)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr


def test_the_summary_has_blocks_lifetimes_and_predictions_for_each_pod():
    kinds = group(0), group(1, "mamba")
    store = logged(0, batch(*(stored([1, 2, 3], tokens(3), **kind) for kind in kinds)))
    later = logged(1, batch(removed([3], group_idx=0))) | {"t": 7.5}
    assert replay(POD, store, later, query(hit_tokens=16)).stdout.splitlines()[1:5] == [
        "pod 'a' rank 0: 2 batches, 0 gaps, 0 malformed batches, 0 restarts",
        "  6 blocks stored, 1 removed",
        "  GPU blocks: 2 in group 0 (full_attention), 3 in group 1 (mamba); mean lifetime 7.5 s",
        "  predicted 32 tokens, observed 16: 0 exact, 1 over, 0 under",
    ]


@pytest.mark.parametrize(
    ("until", "hits"),
    [("1800000060", [48]), ("+1m", [48]), ("+59", []), ("2027-01-15T08:02:00Z", [48, 0])],
)
def test_until_stops_at_a_time_a_span_or_a_date(until, hits):
    lines = [STORE, query(), logged(1, batch(removed([1]), removed([1], medium="CPU"))), query()]
    timed = [
        line | {"t": 1_800_000_000 + t} for line, t in zip(lines, (0, 60, 61, 120), strict=True)
    ]
    replies = replay(POD, *timed, flags=["--json", "--until", until]).stdout.splitlines()
    assert [json.loads(reply)["pods"][0]["hit_tokens"] for reply in replies] == hits


def test_other_weights_change_the_score_and_not_the_hit():
    result = replay(POD, STORE, query(), flags=["--json", "--weight", "cpu=0.25"])
    (pod,) = json.loads(result.stdout)["pods"]
    assert (pod["hit_tokens"], pod["score"]) == (48, 36)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--until=noon", "'noon' is not a time"),
        ("--weight=CPU", "MEDIUM=WEIGHT"),
        ("--weight=CPU=2", "medium_weights.CPU"),
        ("--weight=CUP=1", "did you mean 'CPU'"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line(flag, said):
    result = replay(POD, STORE, flags=[flag])
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert said in result.stderr


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = os.openpty()
    command, environment = [*KVFOLD, "replay", LOGS[0]], os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    assert (b"Replaying" in os.read(ours, 9999), b"Replaying" in done.stdout) == (True, False)
    for descriptor in (ours, theirs):
        os.close(descriptor)


def test_serve_answers_for_that_moment_and_changes_nothing(tmp_path):
    lines = [POD, STORE, query(hit_tokens=48) | {"t": 1}, logged(1, batch(CLEARED)) | {"t": 9}]
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    flags = log, "--serve", "--until", "5"
    with gateway_process(tmp_path / "stderr", *flags, command="replay") as (gateway, process):
        assert gateway.score(prompt(3))["pods"][0]["by_medium"] == {"GPU": 32, "CPU": 16}
        pod = gateway.pod("a")
        assert (pod["last_seq"], pod["blocks"]) == (0, {"GPU": 2, "CPU": 3})
        (point,) = gateway.get("/kv/v1/history").json()["points"]
        assert (point["t"], point["delivered_tokens"], point["blocks"]) == (1, 48, 5)
        assert gateway.get("/kv/v1/status").json()["replay"]["t"] == 1
        assert gateway.delete("/kv/v1/pods/a").status_code == 409
        assert gateway.post("/kv/v1/pods", json={"url": gateway.url}).status_code == 409
        assert gateway.post("/v1/completions", json={"prompt": [1]}).status_code == 409
        assert "replay" in gateway.post("/kv/compat/register", json={}).json()["error"]
        assert gateway.post("/no/such/route").status_code == 404
        assert [decision["id"] for decision in gateway.decisions(1)] == ["q"]
        process.terminate()
        assert process.wait(20) == 0


def test_a_span_counts_from_zero_in_a_log_that_begins_there():
    lines = [POD, STORE, query() | {"t": 100}, query() | {"t": 200}]
    assert "1 queries" in replay(*lines, flags=["--until", "+150s"]).stdout


def test_the_same_log_twice_gives_its_answers_twice():
    lines = [POD, query(hit_tokens=0), STORE, query(hit_tokens=48), logged(1, batch(removed([2])))]
    result = replay(*lines, POD, *lines[2:], query(gpu_tokens=16), flags=["--check"])
    assert "4 of 4 answers exact" in result.stdout


def test_a_recording_out_of_order_or_cut_inside_its_snapshot_gets_a_warning():
    start = {"kind": "start", "seed": "0" * 16}
    piece = {"kind": "snapshot", "pod": "a", "seq": 0, "data": "AA==", "more": True}
    result = replay(start | {"t": 100}, POD, start | {"t": 1}, POD, piece)
    assert "line 3: this recording is older" in result.stderr
    assert "ends inside the snapshot" in result.stderr


def test_an_answer_that_query_and_result_both_give_counts_once(tmp_path):
    asked = query(hit_tokens=48)
    outcome = {"kind": "result", "id": "q", "observed": asked["observed"]}
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, [POD, STORE, asked, outcome])))
    once = replay(POD, STORE, asked, flags=["--check"])
    assert run_kvfold("replay", log, "--check").stdout == once.stdout
    with gateway_process(tmp_path / "out", log, "--serve", command="replay") as (gateway, _):
        points = gateway.get("/kv/v1/history").json()["points"]
    assert sum(point["delivered_tokens"] for point in points) == 48


TIER_TOPIC = base64.b64encode(b"kvfold-tier@ab@16@0@0@m").decode()


def recording(first, stop):
    """Of a pod and a tier, whose block n is stored at n * n seconds and goes with the next."""
    yield from ({"kind": "start", "seed": "0" * 16}, POD, {"kind": "tier", "tier": "t"})
    for seq in range(first, stop):
        events = stored([seq + 1], tokens(1, seq)), removed([seq])
        line = logged(seq, batch(*events, ts=2e9 + seq * seq)) | {"t": 2e9 + 100}
        yield from (line, line | {"kind": "tier_batch", "tier": "t", "topic": TIER_TOPIC})


@pytest.mark.parametrize(
    "spans",
    [[(0, 4), (0, 7)], [(0, 4), (2, 7)], [(0, 4), (0, 4), (1, 7)], [(0, 5), (0, 2), (1, 7)]],
    ids=["all again", "a short buffer", "twice", "stopped among the repeats"],
)
def test_recordings_that_overlap_have_the_summary_of_one(spans):
    said = replay(*(line for span in spans for line in recording(*span))).stdout
    assert said == replay(*recording(0, 7)).stdout
    assert said.startswith("14 batches")
    assert "mean lifetime 6 s" in said
