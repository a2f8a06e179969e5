"""Logs in which every query has vLLM's own answer: replayed, and fed over ZMQ to a gateway."""

import json
import re

import msgspec
import pytest
from typer.testing import CliRunner

from kvfold.cli import app
from kvfold.decoder.log import read_log
from kvfold.decoder.records import BatchRecord, PodRecord
from tests.samples import LOGS

# Where the wire does not tell enough: the least share of exact answers, and the most of high ones.
ESTIMATES = {
    "partial-blocks-v035.jsonl.gz": (0.9, 0.01),
    "reuse-report-v035.jsonl.gz": (0.84, 0.16),
    "keys-v011.jsonl.gz": (0.73, 0.02),
}


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_replay_is_exact_and_a_gateway_gives_the_same_answers(log, start_gateway, start_publisher):
    replayed = CliRunner().invoke(app, ["replay", str(log), "--check", "--json"])
    tally = re.search(r"(\d+) of (\d+) answers exact, (\d+) over", replayed.stderr)
    exact, answers, over = map(int, tally.groups())
    least_exact, most_over = ESTIMATES.get(log.name, (1, 0))
    assert exact >= least_exact * answers, replayed.stderr
    assert over <= most_over * answers, replayed.stderr
    assert replayed.exit_code == (0 if exact == answers else 1)
    expected = map(json.loads, replayed.stdout.splitlines())

    gateway, publishers, behind = start_gateway(), {}, {}
    for _, record in read_log(log):
        if isinstance(record, PodRecord):
            publisher = publishers[record.pod] = start_publisher()
            pod = {"name": record.pod, "model": record.model, "groups": record.groups or []}
            gateway.post("/kv/v1/pods", json=pod | {"events": publisher.events}).raise_for_status()
            publisher.wait_for_subscriber()
        elif isinstance(record, BatchRecord):
            behind[record.pod] = publishers[record.pod].publish(record.payload)
        else:
            while behind:
                gateway.wait_for_seq(*behind.popitem())
            reply = gateway.score(**msgspec.to_builtins(record))
            assert {"id": record.id, **reply} == next(expected)
    assert next(expected, None) is None
    assert {pod["history"] for pod in gateway.pods()} == {"complete"}
