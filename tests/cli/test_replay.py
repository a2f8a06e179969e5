import base64
import json

import pytest

from tests.servers import run_kvfold
from tests.wire import batch, offloaded, prompt, removed, stored, tokens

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
    lines = [POD, STORE, logged(1, b"\xc1"), query(hit_tokens=48), logged(5, batch())]
    result = replay(*lines, query(hit_tokens=0), flags=["--check"])
    assert result.returncode == 0
    assert "1 gaps, 1 malformed batches" in result.stdout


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
