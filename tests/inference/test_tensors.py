"""Runs round_trips.py where torch and vLLM are."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.inference.pods import ENVIRONMENT

HERE = Path(__file__).parent


@pytest.mark.timeout(600)
@pytest.mark.parametrize("chosen", ["not cuda", "cuda"], ids=["cpu", "cuda"])
def test_pages_survive_a_round_trip(chosen):
    python = Path(os.environ["KVFOLD_TEST_ENGINE"], "venv/bin/python")
    command = [
        python,
        "-m",
        "pytest",
        "--noconftest",
        "-qrs",
        "-k",
        chosen,
        HERE / "round_trips.py",
    ]
    run = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    if skipped := re.search(r"^SKIPPED .*?: (.*)", run.stdout, re.MULTILINE):
        pytest.skip(skipped[1])
