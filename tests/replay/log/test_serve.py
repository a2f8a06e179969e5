"""`kvfold replay --serve` shows what happened, at any moment of the log."""

import gzip
import json
import subprocess
import threading

import pytest

from kvfold.config import Settings
from kvfold.decoder.log import read_log
from kvfold.indexer.core import snapshot
from kvfold.replay.log import served_player
from kvfold.replay.log.player import Player
from kvfold.replay.log.publishers import THE_LOG
from kvfold.replay.log.rereading import RereadableLog
from kvfold.replay.log.serve import serving_replay
from kvfold.replay.log.timeline import Timeline
from kvfold.router.telemetry.decisions import KEPT_DECISIONS
from kvfold.router.telemetry.token_classes import TokenClasses
from tests.proxying import answer, complete, pause_streams, send_and_stay
from tests.samples import HYBRID, LOGS, queries_in
from tests.servers import Client, gateway_process, run_kvfold, wait_until
from tests.wire import prompt


@pytest.fixture
def serve(stack, enter):
    def serve(*logs, **options):
        settings = Settings(port=0, **options)
        (timeline := Timeline(settings, list(logs))).play(None, int, lambda _: None)
        return stack.enter_context(Client(*enter(serving_replay(settings, timeline))))

    return serve


def status(gateway):
    return gateway.get("/kv/v1/status").json()["replay"]


def seek(gateway, t):
    assert gateway.post("/kv/v1/replay", json={"t": t}).status_code == 202
    wait_until(lambda: status(gateway)["seeking"] is None)
    return status(gateway)


def total(gateway, key):
    return sum(point[key] for point in gateway.get("/kv/v1/history").json()["points"])


def assert_it_shows_the_capture_up_to(gateway, t):
    queries = [each for each in queries_in(HYBRID) if each.t <= t]
    shown = [(d["id"], d["pod"], d["delivered_tokens"]) for d in gateway.decisions(len(queries))]
    assert shown == [(each.id, each.pod, each.hit) for each in queries]
    assert total(gateway, "prompt_tokens") == sum(each.tokens for each in queries)
    for key in ("hit_tokens", "delivered_tokens"):
        assert total(gateway, key) == sum(each.hit for each in queries)


def test_the_classes_are_the_reports(serve):
    report = json.loads(run_kvfold("report", HYBRID, "--json").stdout)
    gateway = serve(HYBRID)
    shown = [total(gateway, f"{name}_tokens") for name in TokenClasses._fields]
    assert shown == [report[name] for name in TokenClasses._fields]
    assert (shown[0], sum(shown), total(gateway, "hypothetical_requests")) == (19_664, 32_630, 0)


def test_every_route_follows_the_moment_back_and_forth(serve):
    gateway = serve(HYBRID)
    at_the_end = gateway.pods()
    for t in (20, 5, 30):
        assert seek(gateway, t)["t"] == t
        assert_it_shows_the_capture_up_to(gateway, t)
        saved = snapshot.decode(gateway.get("/kv/v1/snapshot").content).pods
        assert [each.last_seq for each in saved] == [pod["last_seq"] for pod in gateway.pods()]
        assert gateway.pods() != at_the_end
    assert seek(gateway, 1e9)["t"] == status(gateway)["end"]
    assert gateway.pods() == at_the_end


def test_the_snapshot_has_the_blocks_of_the_index(serve):
    gateway, player = serve(HYBRID), Player()
    seed, saved = snapshot.decode(gateway.get("/kv/v1/snapshot").content)
    player.publishers.start(seed)
    for each in saved:
        cache = player.publishers.indexer.follow(each.name, 0, each.model, THE_LOG).cache
        cache.load(each.blocks)
        assert cache.blocks == gateway.pod(each.name)["blocks"]
    assert len(saved) == 2


@pytest.mark.parametrize("bytes_ahead", [served_player.MAX_BYTES_AHEAD, 5000])
def test_each_listed_request_has_the_blocks_of_its_own_time(serve, monkeypatch, bytes_ahead):
    monkeypatch.setattr(served_player, "MAX_BYTES_AHEAD", bytes_ahead)
    gateway = serve(HYBRID, HYBRID.with_name("route-a.jsonl.gz"))
    decisions = gateway.decisions(KEPT_DECISIONS)
    for each in decisions:
        first = gateway.get(f"/kv/v1/decisions/{each['number']}/blocks").json()["blocks"][0]
        assert (first["pod"], first["hit_tokens"]) == (each["pod"], each["predicted_tokens"])
    assert gateway.get(f"/kv/v1/decisions/{decisions[0]['number'] - 1}/blocks").status_code == 404


@pytest.mark.parametrize("log", LOGS[::4], ids=lambda log: log.name)
def test_every_layouts_hit_is_explained_by_a_missing_range(log):
    player = served_player.ServedPlayer(Settings(), lambda _: None)
    player.play_all(read_log(log))
    said = [pod.explanation for d in player.log.decisions for pod in player.blocks_of(d).blocks]
    assert any("not cached" in each for each in said)
    assert [each for each in said if "a block of those" in each] == []


def test_a_recording_shows_failures_and_what_was_open(stack, run_gateway, serve, a, tmp_path):
    with run_gateway(a.config, record=(log := tmp_path / "log")) as live:
        finish = pause_streams(a)
        send_and_stay(stack, live, {"prompt": prompt(2), "stream": True})
        wait_until(lambda: a.running)
        live.score(prompt(1))
        a.reply = answer(500)
        complete(live)
        live.decisions(1)
        finish()
        live.decisions(2)
    gateway = serve(log)
    stream, failed = gateway.decisions(2)
    assert (total(gateway, "requests"), total(gateway, "failed_requests")) == (1, 1)
    assert failed["error"] == "not_served"
    seek(gateway, (stream["t"] + failed["t"]) / 2)
    listed = gateway.get("/kv/v1/decisions").json()
    assert ([each["id"] for each in listed["open"]], listed["decisions"]) == ([stream["id"]], [])


def test_standard_input_can_be_played_again(tmp_path):
    with subprocess.Popen(["cat", HYBRID], stdout=subprocess.PIPE) as cat:
        flags = "-", "--serve", "--until", "30"
        serving = gateway_process(tmp_path / "log", *flags, command="replay", stdin=cat.stdout)
        with serving as (gateway, _):
            for asked, shown in ((10, 10), (20, 20), (40, 30)):
                seek(gateway, asked)
                assert_it_shows_the_capture_up_to(gateway, shown)


def test_a_log_that_grows_stays_as_it_was_and_one_that_is_replaced_is_named(serve, tmp_path):
    (log := tmp_path / "log").write_bytes(gzip.decompress(HYBRID.read_bytes()))
    gateway = serve(log)
    with log.open("a") as file:
        file.write(json.dumps({"kind": "query", "model": "smol", "tokens": [1], "t": 1}) + "\n")
    seek(gateway, 10)
    end = seek(gateway, 99)["t"]
    assert_it_shows_the_capture_up_to(gateway, end)
    log.rename(tmp_path / "rotated")
    log.write_bytes(b"\n" * 10**6)
    after = seek(gateway, 10)
    assert (after["t"], "moved or replaced" in after["problem"]) == (end, True)
    assert_it_shows_the_capture_up_to(gateway, end)


def test_it_answers_during_a_seek_and_the_last_moment_asked_for_wins(serve, monkeypatch):
    gateway, go_on, reread = serve(HYBRID), threading.Event(), RereadableLog.reread
    monkeypatch.setattr(RereadableLog, "reread", lambda log: go_on.wait(60) and reread(log))
    for t in (30, 10):
        gateway.post("/kv/v1/replay", json={"t": t})
        assert (status(gateway)["seeking"], total(gateway, "requests")) == (t, 120)
    go_on.set()
    wait_until(lambda: status(gateway)["t"] == 10)
    assert_it_shows_the_capture_up_to(gateway, 10)


def test_a_seek_needs_the_key_and_a_number(serve):
    gateway = serve(HYBRID, admin_key="k")
    wrong = {"authorization": "Bearer wrong"}
    assert gateway.post("/kv/v1/replay", json={"t": 1}, headers=wrong).status_code == 401
    for body in ("{}", '{"t": "1"}', '{"t": NaN}', "[]"):
        assert gateway.post("/kv/v1/replay", content=body).status_code == 400
    assert status(gateway)["t"] == status(gateway)["end"]
