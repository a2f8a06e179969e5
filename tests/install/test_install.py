"""kvfold as users install it: into a new environment, away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", source(tmp_path), cwd=tmp_path)
    report = json.loads(run("venv/bin/kvfold", "demo", "--json", cwd=tmp_path))
    routed, round_robin = report["outcomes"]
    assert routed["hit_ratio"] > round_robin["hit_ratio"]
