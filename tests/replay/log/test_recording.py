"""What a gateway records replays to the answers that it gave."""

import json
import os
import random
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web

from kvfold.decoder import records
from kvfold.decoder.log import read_log
from kvfold.indexer.storage import recorder
from kvfold.replay.log.player import Player
from tests.scripted import source_of
from tests.servers import KVFOLD, gateway_process, run_kvfold, wait_until
from tests.wire import batch, group, prompt, removed, stored, tokens


def played(*logs):
    player = Player()
    replies = list(player.play(placed for log in logs for placed in read_log(log)))
    return player, [{k: v for k, v in reply.items() if k != "id"} for reply in replies]


def kinds_in(log):
    return [type(record) for _, record in read_log(log)]


def recording(gateway):
    return gateway.get("/kv/v1/status").json()["recording"]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.jsonl.gz"


def test_routed_requests_replay_with_check(run_gateway, a, b, log):
    with run_gateway(a.config, b.config, record=log) as gateway:
        a.cache(gateway, 3)
        a.report(48)
        assert gateway.complete(prompt(3)) == ("a", 48)
        gateway.checks("a", 1)
    done = run_kvfold("replay", log, "--check")
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 of 1 answers exact" in done.stdout
    assert "1 of 1 predictions as given live" in done.stdout


def test_gaps_restarts_and_removals_replay_as_they_happened(run_gateway, start_pod, restart, log):
    pod, live = start_pod("a", buffer_steps=1), []
    config = pod.config | {"groups": [{"kind": "sliding_window", "sliding_window": 17}]}
    with run_gateway(config, record=log) as gateway:
        pod.publisher.wait_for_subscriber()
        pod.tell(gateway, stored([1, 2, 3], tokens(3)), removed([1]))
        live.append(gateway.score(prompt(3)))  # only a window would hit
        pod.publish(lose=True)
        pod.publish(lose=True)
        assert pod.cache(gateway, 1)["gaps"] == 1
        live.append(gateway.score(prompt(3)))
        restart(pod)
        wait_until(lambda: gateway.pod("a")["restarts"])
        live.append(gateway.score(prompt(3)))
        pod.cache(gateway, 2)
        live.append(gateway.score(prompt(3)))
        gateway.delete("/kv/v1/pods/a")
    player, replies = played(log)
    assert [reply["pods"][0]["hit_tokens"] for reply in live] == [48, 16, 0, 32]
    assert replies == live
    assert not list(player.publishers.ranks())


def test_replay_corrects_nothing_that_the_gateway_left_unchecked(
    run_gateway, start_publisher, a, log
):
    """A data-parallel pod may serve a response on another rank than the one that was chosen."""

    async def no_hit(request):
        details = {"input_tokens": 65, "input_tokens_details": {"cached_tokens": 0}}
        return web.json_response({"usage": details})

    a.pages["/kv_event_sources"]["1"], a.reply = source_of(start_publisher()), no_hit
    a.pages["/v1/responses/render"] = {"token_ids": prompt(4)}
    with run_gateway(a.config, record=log) as gateway:
        a.publisher.wait_for_subscriber()
        a.cache(gateway, 4)
        reply = gateway.post("/v1/responses", json={"input": "Hi"})
        assert reply.headers["x-kvfold-hit-tokens"] == "64"
        assert gateway.decisions(1)[0]["delivered_tokens"] == 0
        live = gateway.score(prompt(4))
    player, replies = played(log)
    assert (replies[-1], live["pods"][0]["hit_tokens"], player.tally.answers) == (live, 64, 0)


def test_replay_learns_from_routed_prompts_as_the_gateway_did(run_gateway, a, log):
    with run_gateway(a.config, record=log) as gateway:
        a.cache(gateway, 4)
        a.report(16)
        assert gateway.complete(prompt(4)) == ("a", 64)
        wait_until(lambda: gateway.hits(prompt(4)) == {"a": 16})
        assert gateway.complete(prompt(4)) == ("a", 16)
        a.report(32, stored([13], tokens(3, 5000)[32:], parent=12))  # its prefix was never told
        gateway.complete(prompt(3, 5000))
        wait_until(lambda: gateway.hits(prompt(3, 5000)) == {"a": 48})
        a.report(48)
        assert gateway.complete(prompt(3, 5000)) == ("a", 48)
        gateway.checks("a", 4)
    player, _ = played(log)
    assert (player.counts["as_live"], player.counts["routed"]) == (4, 4)
    assert (player.tally.exact, player.tally.over, player.tally.under) == (2, 1, 1)


def test_each_rotated_file_replays_alone_and_all_of_them_together(run_gateway, a, log):
    live = []
    with run_gateway(a.config, record=log, record_max_bytes=1) as gateway:
        for turn in range(4):
            hashes = range(1 + 3000 * turn, 3001 + 3000 * turn)
            kinds = group(0), group(1, "mamba")
            before = len(list(log.parent.iterdir()))
            a.tell(gateway, *(stored(hashes, tokens(3000, turn), **kind) for kind in kinds))
            wait_until(lambda: len(list(log.parent.iterdir())) > before)  # noqa: B023
            live += [gateway.score(prompt(4, earlier)) for earlier in range(4)]
    files = sorted(log.parent.glob("events*"))
    assert sum(reply["pods"][0]["hit_tokens"] for reply in live) == 10 * 64
    assert [reply for file in files for reply in played(file)[1]] == played(*files)[1] == live
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert "24000 blocks stored" in run_kvfold("replay", *files).stdout


@pytest.mark.parametrize("buffer_steps", [2, 100])
def test_a_recorder_that_starts_again_counts_each_block_once(
    run_gateway, start_pod, restart, log, buffer_steps
):
    pod = start_pod("a", buffer_steps=buffer_steps)
    for run in range(4):
        if run == 3:
            restart(pod)
        with run_gateway(pod.config, record=log) as gateway:
            pod.publisher.wait_for_subscriber()
            if run in (1, 2):
                gateway.caught_up("a", pod.publisher.last_seq)
            for n in range(3):
                pod.tell(gateway, stored([n, n + 10], tokens(2, n)), removed([n + 10]))
    said = run_kvfold("replay", *sorted(log.parent.glob("events*"))).stdout
    assert said.startswith("12 batches")
    assert "12 batches, 0 gaps" in said
    assert "24 blocks stored, 12 removed" in said


def test_an_idle_recording_is_not_rotated(run_gateway, a, log):
    with run_gateway(a.config, record=log, record_max_bytes=1) as gateway:
        a.cache(gateway, 3)
        time.sleep(8 * recorder.FLUSH_S)
    assert len(list(log.parent.iterdir())) <= 3


def test_a_pod_that_resumes_from_the_state_folder_is_recorded_whole(run_gateway, start_pod, log):
    pod, state = start_pod("a", buffer_steps=1), log.parent / "state"
    with run_gateway(pod.config, state_dir=state) as gateway:
        pod.cache(gateway, 3)
        pod.tell(gateway)
    with run_gateway(pod.config, state_dir=state, record=log) as gateway:
        gateway.caught_up("a", 1)
        live = gateway.score(prompt(3))
    assert live["pods"][0]["hit_tokens"] == 48
    assert played(log)[1] == [live]


def test_a_pod_with_no_events_is_left_out_of_the_check(run_gateway, a, log):
    del a.pages["/kv_event_sources"]
    with run_gateway(a.config, record=log) as gateway:
        a.report(16)
        gateway.complete(prompt(3))
        gateway.checks("a", 1)
    player, replies = played(log)
    assert (len(replies), player.tally.answers) == (1, 0)


def test_a_request_that_failed_is_in_no_hit_rate(run_gateway, a, log):
    async def fail(request):
        return web.Response(status=500)

    with run_gateway(a.config, record=log) as gateway:
        a.cache(gateway, 3)
        gateway.complete(prompt(3, 9))
        a.reply = fail
        gateway.post("/v1/completions", json={"prompt": prompt(3)})
        gateway.decisions(2)
    player, _ = played(log)
    assert (player.counts["prompt_tokens"], player.counts["hit_tokens"]) == (49, 0)
    assert [each.error for each in player.log.decisions] == [None, "not_served"]


def test_a_gateway_that_cannot_listen_leaves_the_last_recording_alone(a, log):
    log.write_text("mine")
    assert run_kvfold("serve", "--port", a.url.split(":")[2], "--record", log).returncode == 2
    assert [file.read_text() for file in log.parent.iterdir()] == ["mine"]


def test_a_stalled_disk_stops_no_request_and_is_marked(run_gateway, a, log, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MAX_WAITING_BYTES", 200_000)
    os.mkfifo(pipe := log.with_name("pipe"))
    copying = threading.Thread(target=lambda: log.write_bytes(pipe.read_bytes()), daemon=True)
    with run_gateway(a.config, record=pipe) as gateway:
        a.cache(gateway, 3)
        wait_until(lambda: gateway.complete(prompt(400)) and recording(gateway)["problem"])
        assert gateway.metric("recording_up") == 0
        a.cache(gateway, 5)  # while nothing is kept
        assert gateway.complete(prompt(5)) == ("a", 80)
        copying.start()
        wait_until(lambda: not recording(gateway)["problem"])
        live = gateway.score(prompt(5))
        assert gateway.metric("recording_losses_total") == 1
    copying.join(10)
    assert "records are being lost" in caplog.text
    player, replies = played(log)
    assert (replies[-1], player.last_loss.cause) == (live, "the disk is too slow")
    assert "the recorder lost records 1 times" in run_kvfold("replay", log).stdout


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
def test_a_full_disk_is_reported_and_marked_and_recording_resumes(a, tmp_path, name):
    log, stderr, most = tmp_path / name, tmp_path / "stderr", resource.RLIM_INFINITY
    with gateway_process(stderr, "--pod", a.url, "--record", log) as (gateway, process):
        a.name = gateway.pods()[0]["name"]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, most))
        a.tell(gateway, stored(range(1, 401), noise := random.sample(range(99_999), 6400)))
        assert wait_until(lambda: recording(gateway)["problem"]) == "File too large"
        assert gateway.complete([*noise, 7]) == (a.name, 6400)
        wait_until(lambda: records.LostRecord in kinds_in(log))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (most, most))
        wait_until(lambda: records.SnapshotRecord in kinds_in(log))
        live = gateway.score([*noise, 7])
        wait_until(lambda: played(log)[1][-1:] == [live])
    assert f"cannot write {log}: File too large" in stderr.read_text()


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.gz", "log.jsonl.zst"])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_record_takes_the_replay_buffer_and_then_the_live_events(a, tmp_path, name, stop):
    log = tmp_path / name
    a.publish(stored([1], tokens(1)))
    command = [*KVFOLD, "record", "--pod", a.url.removeprefix("http://") + "/v1/", "-o", log]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            a.publisher.wait_for_subscriber(60)
            a.publisher.publish(batch(stored([2], tokens(2)[16:], parent=1)))
            wait_until(lambda: kinds_in(log).count(records.BatchRecord) == 2)
        finally:
            process.send_signal(stop)
        assert ("recorded up to batch 1" in process.stderr.read()) == (stop == signal.SIGINT)
    assert process.returncode == (0 if stop == signal.SIGINT else -stop)
    events = map(json.loads, run_kvfold("inspect", log, "--json").stdout.splitlines())
    assert [event["block_hashes"] for event in events] == [[1], [2]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [([], "nothing to record"), (["--pod", "127.0.0.1:9", "--max-bytes", "x"], "record_max_bytes")],
)
def test_record_refuses_bad_flags_before_it_makes_a_file(log, flags, said):
    done = run_kvfold("record", "-o", log, *flags)
    assert (done.returncode, done.stderr.count("\n"), log.exists()) == (2, 1, False)
    assert said in done.stderr


def test_a_recording_of_version_1_still_replays():
    """Its hits come only from its snapshots, a tier's included, and from what follows them."""
    player, replies = played(Path(__file__).parents[2] / "data/logs/version-1.jsonl.gz")
    best = [(reply["best"], reply["pods"][0]["by_medium"]) for reply in replies]
    assert best[-1] == ("b", {"GPU": 16})
    assert ("a", {"CPU": 128}) in best
    assert ("b", {"GPU": 48}) in best
    assert player.tally.exact == player.tally.answers == 3
