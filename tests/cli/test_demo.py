"""`kvfold demo`, run as a user runs it. Timings vary with the machine, so none is compared."""

import asyncio
import itertools
import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from kvfold.replay.demo.traffic import TrafficError, make_chats, send_chats
from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports

DEMO = [sys.executable, "-m", "kvfold.cli", "demo"]


@pytest.fixture(autouse=True)
def _leaves_its_report_in(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_the_demo_ends_by_itself_with_a_table_labelled_as_simulated() -> None:
    done = subprocess.run(DEMO, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[0] == "Simulated:"
    rates = dict(re.findall(r"^(\S+) +([\d.]+)%(?: +\d+ ms){3}$", done.stdout, re.MULTILINE))
    assert float(rates["kvfold"]) > float(rates["round-robin"]) + 10
    assert re.search(r"exactly for \d+ of \d+ requests", done.stdout)
    assert "Sending" in done.stderr
    page = Path(done.stdout.splitlines()[-1].partition("file://")[2]).read_text()
    assert f"The KV cache hit rate is {rates['kvfold']}%" in page
    assert "were simulated" in page


def test_a_kept_demo_answers_its_curl_line_and_stops_cleanly() -> None:
    (port,) = free_ports(1)
    command = [*DEMO, "--keep", "--json", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            report = json.loads(process.stdout.readline())
            # Sent with httpx, since curl may not be installed.
            _, _, url, _, header, _, body = shlex.split(report["curl"])
            name, value = header.split(": ")
            reply = httpx.post(url, headers={name: value}, content=body, trust_env=False)
            process.send_signal(signal.SIGTERM)
            assert process.wait(timeout=20) == 0
            assert process.stdout.read() == ""
        finally:
            process.kill()

    assert report["url"] == f"http://127.0.0.1:{port}"
    assert reply.json()["choices"][0]["message"]["content"]
    assert reply.headers["x-kvfold-hit-tokens"] == "0"
    routed, rotated = report["outcomes"]
    assert report["simulated"] is True
    assert (routed["policy"], rotated["policy"]) == ("kvfold", "round-robin")
    assert routed["prompt_tokens"] == rotated["prompt_tokens"]
    assert routed["hit_ratio"] > 0.75 > rotated["hit_ratio"] > 0.3
    assert report["exact_predictions"] > 0.8 * routed["requests"]


def test_one_refused_request_fails_the_traffic(tmp_path: Path) -> None:
    async def scenario() -> None:
        async with SimulatedPod(write_tokenizer(tmp_path), blocks=8) as pod:
            await send_chats(make_chats(3), "sim", itertools.repeat(pod.url))

    with pytest.raises(TrafficError, match=r"answered 400: .*maximum context length"):
        asyncio.run(scenario())
