"""Memory follows what is cached now, however much has passed through."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.proxying import never_answer, send_and_stay
from tests.servers import gateway_process, wait_until
from tests.wire import batch, offloaded, prompt, removed, stored, tokens

MIB = 1 << 20
BLANK = 0xA5A5A5A5  # in hashes and tokens; rewriting it is far quicker than encoding a batch anew


@pytest.fixture(autouse=True)
def no_quarantine(monkeypatch):
    """AddressSanitizer holds freed memory back, which would count as a gateway's growth."""
    monkeypatch.setenv("ASAN_OPTIONS", os.getenv("ASAN_OPTIONS", "") + ":quarantine_size_mb=0")


def resident_bytes(process):
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)]))


def test_memory_levels_off_while_a_million_suffixes_come_and_go(start_pod, tmp_path):
    a = start_pod("a", buffer_steps=20)
    a.name = a.url.removeprefix("http://")
    hashes = [BLANK << 32 | n for n in range(1000)]
    stores = batch(*(stored([h], [BLANK, n, *[0] * 14], parent=4) for n, h in enumerate(hashes)))
    removals = batch(removed(hashes))

    def churn(rounds):
        for number in rounds:
            store, removal = (
                payload.replace(BLANK.to_bytes(4), number.to_bytes(4))
                for payload in (stores, removals)
            )
            seq = a.publisher.publish(store)
            if number % 10 == 0:  # which also keeps the sockets' queues short
                gateway.wait_for_seq(a.name, seq)
                assert gateway.hits([*tokens(4), number, 999, *[0] * 15]) == {a.name: 80}
            seq = a.publisher.publish(removal)
        return gateway.caught_up(a.name, seq)

    with gateway_process(tmp_path / "log", "--pod", a.url) as (gateway, process):
        a.publisher.wait_for_subscriber()
        a.cache(gateway, 4)
        churn(range(1, 101))
        warm = resident_bytes(process)
        pod = churn(range(101, 1001))
        # Keeping only the hash and the name of each later suffix would take 14 MiB.
        assert resident_bytes(process) - warm < 6 * MIB
        assert (pod["blocks"], pod["dropped_blocks"], pod["gaps"]) == ({"GPU": 4}, 0, 0)
        assert gateway.hits(prompt(4)) == {a.name: 64}


@pytest.mark.parametrize("medium", ["GPU", "STORAGE"])
def test_stores_with_no_removals_keep_to_the_cap_and_the_oldest_go(start_gateway, a, medium):
    gateway = start_gateway(a.config, max_blocks_per_pod=100)
    for start in range(0, 500, 10):
        hashes = range(start, start + 10)
        offload = [offloaded(hashes, medium), removed(hashes)] if medium != "GPU" else []
        pod = a.tell(gateway, stored(hashes, tokens(10, start)), *offload)
        assert pod["blocks"][medium] <= 100
    assert pod["blocks"][medium] + pod["dropped_blocks"] == 500
    assert [gateway.hits(prompt(10, start)) for start in (0, 490)] == [{}, {"a": 160}]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs a peak from /proc")
def test_a_huge_message_is_never_in_memory_and_events_go_on(a, tmp_path):
    def peak_bytes():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    a.name = a.url.removeprefix("http://")
    with gateway_process(tmp_path / "log", "--pod", a.url) as (gateway, process):
        a.publisher.wait_for_subscriber()
        a.cache(gateway, 1)
        before = peak_bytes()
        a.publisher.publish(bytes(128 * MIB))
        a.cache(gateway, 2)
        assert gateway.hits(prompt(2)) == {a.name: 32}
        assert peak_bytes() - before < 32 * MIB


def test_finished_requests_leave_no_record_behind(a, tmp_path):
    def serve(numbers):
        for number in numbers:
            gateway.complete(prompt(64, start=1000 + number))
        return resident_bytes(process)

    with gateway_process(tmp_path / "log", "--pod", a.url) as (gateway, process):
        warm = serve(range(270))  # the last 256 are kept for a while, as their events may be late
        # Keeping the later prompts would take 10 MiB.
        assert serve(range(270, 540)) - warm < 5 * MIB
        assert gateway.pods()[0]["in_flight"] == 0


def test_bodies_that_a_pod_has_received_are_not_kept_past_the_limit(
    a, stack, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVFOLD_MAX_BODY_BYTES", str(21 * MIB))
    monkeypatch.setenv("KVFOLD_MAX_BUFFERED_BYTES", str(42 * MIB))
    a.reply, body = never_answer, {"model": "m", "prompt": [1], "user": "x" * (20 * MIB)}
    with gateway_process(tmp_path / "log", "--pod", a.url) as (gateway, process):
        before = resident_bytes(process)
        for sent in range(1, 13):
            send_and_stay(stack, gateway, body)
            wait_until(lambda: a.running == sent)  # noqa: B023
        assert resident_bytes(process) - before < 200 * MIB  # the bodies make 240
