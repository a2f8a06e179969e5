import json

import pytest

from tests.cli.test_replay import POD, logged
from tests.servers import run_kvfold
from tests.wire import CLEARED, batch, removed, stored, tokens

LINES = [
    POD,
    logged(0, batch(stored([1, 2, 3, 4, 5, 255], tokens(6), lora_name="x\n\x1b[2J"))),
    logged(1, batch(stored([b"\xab\xcd"], tokens(1), parent=255), removed([2]), CLEARED)),
    logged(2, b"\xc1") | {"pod": "b"},
]


def inspect(*flags):
    return run_kvfold("inspect", "-", *flags, input="\n".join(map(json.dumps, LINES)))


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("", "BlockStored BlockStored BlockRemoved AllBlocksCleared Malformed"),
        ("--pod b", "Malformed"),
        ("--type cleared --type blockremoved", "BlockRemoved AllBlocksCleared"),
        ("--hash 2", "BlockStored BlockRemoved"),
        ("--hash 0xFF", "BlockStored BlockStored"),
        ("--hash ABCD --pod a", "BlockStored"),
    ],
)
def test_events_are_chosen_by_pod_type_and_hash(flags, types):
    lines = inspect("--json", *flags.split()).stdout.splitlines()
    assert [json.loads(line)["type"] for line in lines] == types.split()


def test_text_is_one_line_an_event_and_shows_the_hash_that_was_asked_for():
    first, _ = inspect("--hash", "255").stdout.splitlines()
    assert "pod a seq 0 BlockStored block_hashes=[1, 2, 3, 4, 255, ... 6 in all]" in first
    assert first.endswith(r"lora_name=x\n\x1b[2J")


@pytest.mark.parametrize(
    ("flag", "status", "said"),
    [("--type=x", 2, "none of stored"), ("--hash=x", 2, "neither"), ("--pod=x", 0, "['a', 'b']")],
)
def test_a_filter_that_cannot_match_is_explained(flag, status, said):
    done = inspect(flag)
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr
