"""kvfold as users install it: into a new environment, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def run(*command, cwd, **variables):
    environment = os.environ | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(ROOT / "deploy/build-wheel", folder, cwd=folder, PYTHON=sys.executable)
    (built,) = folder.glob("*.whl")
    assert "manylinux_2_34" in built.name
    run("venv/bin/pip", "install", "--only-binary=:all:", built, cwd=folder, PATH="", CC="none")


def git_url(folder):
    run("venv/bin/pip", "install", f"git+{ROOT.as_uri()}", cwd=folder)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("install", [wheel, git_url])
def test_the_demo_runs(install, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    install(tmp_path)
    run("venv/bin/python", "-c", "import kvfold.tier.copier, kvfold.tier.pod_gauges", cwd=tmp_path)
    assert "KvfoldConnector" in run("venv/bin/kvfold", "pod-flags", "--tier=ipc://t", cwd=tmp_path)
    report = json.loads(run("venv/bin/kvfold", "demo", "--json", cwd=tmp_path))
    routed, round_robin = report["outcomes"]
    assert routed["hit_ratio"] > round_robin["hit_ratio"]
