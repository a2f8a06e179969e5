"""Stopping a gateway that has a state folder, and starting it again."""

import os
import resource
import signal
import socket
import stat

import pytest
import zmq

from kvfold.indexer.core import snapshot
from kvfold.indexer.events import sequencer
from kvfold.router.fleet import prober
from tests.servers import gateway_process, run_kvfold, wait_until
from tests.wire import batch, prompt, removed, stored, tokens

BUFFER_STEPS = 4
OTHER = 5000  # the first token of another prompt


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def file(folder):
    return folder / "index.snapshot"


@pytest.fixture
def a(start_pod):
    return start_pod("a", buffer_steps=BUFFER_STEPS)


@pytest.fixture
def _saved(run_gateway, a, folder):
    with run_gateway(a.config, state_dir=folder) as gateway:
        warm_up(gateway, a)


@pytest.fixture
def serve(a, folder, tmp_path):
    def serve(interval_s):
        config = tmp_path / "kvfold.yaml"
        config.write_text(f"pods: [{a.config}]\nsnapshot_interval_s: {interval_s}")
        return gateway_process(tmp_path / "log", "--config", config, "--state-dir", folder)

    return serve


def warm_up(gateway, pod):
    """Cache four blocks, in a batch that the replay buffer then loses."""
    pod.publisher.wait_for_subscriber()
    pod.cache(gateway, 4)
    for _ in range(BUFFER_STEPS):
        pod.tell(gateway)


def wait_until_saved(file, pod):
    def saved():
        return [each.last_seq for each in snapshot.decode(file.read_bytes()).pods]

    wait_until(lambda: file.exists() and saved() == [pod.publisher.last_seq])


def status(gateway):
    return gateway.get("/kv/v1/status").json()["snapshot"]


def outcome(gateway, pod):
    """The pod's history once the gateway has caught up, and its hit on the saved prompt."""
    history = gateway.caught_up(pod.name, pod.publisher.last_seq)["history"]
    return history, gateway.hits(prompt(4)).get(pod.name, 0)


def test_a_gateway_that_was_told_to_stop_resumes(serve, a):
    with serve(interval_s=3600) as (gateway, process):
        warm_up(gateway, a)
        process.terminate()
        assert process.wait(20) == 0
    with serve(interval_s=3600) as (gateway, _):
        assert outcome(gateway, a) == ("complete", 64)


def test_a_gateway_that_was_killed_resumes_from_the_timers_snapshot(
    serve, start_gateway, a, folder, file
):
    with serve(interval_s=0.01) as (gateway, process):
        warm_up(gateway, a)
        wait_until_saved(file, a)
        process.kill()
        assert process.wait(20) == -signal.SIGKILL
    assert outcome(start_gateway(a.config, state_dir=folder), a) == ("complete", 64)


def test_batches_from_either_side_of_the_stop_apply_once(run_gateway, a, folder):
    with run_gateway(a.config, state_dir=folder) as gateway:
        warm_up(gateway, a)
        a.tell(gateway, stored([11], tokens(1, OTHER)))
    a.publish(stored([12], tokens(2, OTHER)[16:], parent=11))
    a.publish(removed([4]))
    with run_gateway(a.config, state_dir=folder) as gateway:
        assert outcome(gateway, a) == ("complete", 48)
        assert gateway.hits(prompt(2, OTHER)) == {"a": 32}
        assert a.tell(gateway, removed([11, 12]))["blocks"] == {"GPU": 3}


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize(
    ("batches", "history"),
    [(1, "complete"), (BUFFER_STEPS + 1, "partial"), (BUFFER_STEPS + 3, "partial")],
    ids=["behind the saved batch", "level with it", "past it"],
)
def test_a_pod_that_restarted_meanwhile_is_not_trusted(
    start_gateway, restart, a, folder, batches, history
):
    restart(a)
    for _ in range(batches - 1):
        a.publish()
    a.publish(stored([1], tokens(1, OTHER)))
    gateway = start_gateway(a.config, state_dir=folder)
    assert outcome(gateway, a) == (history, 0)
    assert (gateway.hits(prompt(1, OTHER)), gateway.pod("a")["restarts"]) == ({"a": 16}, 1)


@pytest.mark.usefixtures("_saved")
def test_a_pod_whose_buffer_has_moved_past_the_snapshot_is_not_trusted(start_gateway, a, folder):
    a.publish(removed([1]))
    for _ in range(BUFFER_STEPS):
        a.publish()
    assert outcome(start_gateway(a.config, state_dir=folder), a) == ("partial", 0)


@pytest.mark.usefixtures("_saved")
def test_a_pod_with_no_replay_socket_is_not_trusted(start_gateway, a, folder):
    gateway = start_gateway(a.config | {"events": a.publisher.events}, state_dir=folder)
    wait_until(lambda: gateway.pod("a")["subscribed"])
    assert gateway.hits(prompt(4)) == {}
    a.publisher.wait_for_subscriber()
    a.publish()
    assert outcome(gateway, a) == ("partial", 0)


def test_nothing_saved_is_served_before_the_pod_has_been_checked(
    run_gateway, bind, a, folder, monkeypatch
):
    monkeypatch.setattr(sequencer, "REPLAY_SILENCE_S", 60)  # however busy the machine is
    last = batch()
    with run_gateway(a.config, state_dir=folder) as gateway:
        warm_up(gateway, a)
        seq = a.publisher.publish(last)
        gateway.caught_up("a", seq)
    router, replay = bind(zmq.ROUTER)
    slow = a.config | {"events": a.publisher.events, "replay": replay}
    with run_gateway(slow, state_dir=folder) as gateway:
        client, *_ = router.recv_multipart()
        pod = gateway.pod("a")
        assert (pod["history"], pod["last_seq"], pod["blocks"]) == ("recovering", None, {})
        assert gateway.complete(prompt(4)) == ("a", 0)
        router.send_multipart([client, b"", seq.to_bytes(8), last])
        router.send_multipart([client, b"", b"\xff" * 8, b""])
        assert outcome(gateway, a) == ("complete", 64)


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("restarts", [1, 2])
def test_a_pod_that_is_down_at_the_start_resumes_when_it_answers(
    run_gateway, a, folder, monkeypatch, restarts
):
    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.02)
    a.pages["/health"] = 503
    for _ in range(restarts - 1):
        with run_gateway(a.config, state_dir=folder):
            pass
    with run_gateway(a.config, state_dir=folder) as gateway:
        assert (gateway.pod("a")["healthy"], gateway.pod("a")["blocks"]) == (False, {})
        a.pages["/health"] = 200
        assert outcome(gateway, a) == ("complete", 64)


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("restarts", [1, 2])
def test_a_pod_that_is_posted_later_resumes(run_gateway, a, folder, restarts):
    for _ in range(restarts - 1):
        with run_gateway(state_dir=folder):
            pass
    with run_gateway(state_dir=folder) as gateway:
        assert gateway.post("/kv/v1/pods", json=a.config).status_code == 201
        assert outcome(gateway, a) == ("complete", 64)


@pytest.mark.usefixtures("_saved")
def test_a_pod_whose_sockets_were_out_of_reach_for_a_whole_run_resumes(run_gateway, a, folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = dict.fromkeys(["events", "replay"], f"127.0.0.1:{closed.getsockname()[1]}")
        with run_gateway(a.config | nowhere, state_dir=folder) as gateway:
            assert (gateway.pod("a")["history"], gateway.hits(prompt(4))) == ("recovering", {})
    with run_gateway(a.config, state_dir=folder) as gateway:
        assert outcome(gateway, a) == ("complete", 64)


DAMAGE = {
    "truncated": lambda data: data[:-40],
    "bit-flipped": lambda data: data[:-60] + bytes([data[-60] ^ 1]) + data[-59:],
    "empty": lambda data: b"",
    "foreign": lambda data: b"Notes that someone kept here.\n" * 10,
}


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside_with_a_warning(run_gateway, a, folder, file, caplog, damage):
    damaged = DAMAGE[damage](file.read_bytes())
    file.write_bytes(damaged)
    with run_gateway(a.config, state_dir=folder) as gateway:
        assert outcome(gateway, a) == ("partial", 0)
    (aside,) = set(folder.iterdir()) - {file}
    assert aside.read_bytes() == damaged
    assert [record.levelname for record in caplog.records if str(aside) in record.message] == [
        "WARNING"
    ]


def test_a_file_that_was_set_aside_is_never_replaced_or_deleted(run_gateway, folder, file):
    folder.mkdir()
    for content in (b"first", b"second"):
        file.write_bytes(content)
        with run_gateway(state_dir=folder):
            pass
    assert {path.read_bytes() for path in folder.iterdir() if path != file} == {b"first", b"second"}


def test_an_unusable_folder_exits_with_2_and_one_line(folder):
    folder.write_text("a file")
    result = run_kvfold("serve", "--port", 0, "--state-dir", folder)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"cannot use {folder}" in result.stderr


def test_a_second_gateway_on_the_folder_exits_with_2_and_touches_nothing(run_gateway, folder):
    with run_gateway(state_dir=folder):
        (being_written := folder / "index.snapshot.x.unfinished").touch()
        result = run_kvfold("serve", "--port", 0, "--state-dir", folder)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert "another gateway is using it" in result.stderr
        assert list(folder.iterdir()) == [being_written]


def test_only_the_owner_can_read_the_state(run_gateway, stack, folder, file):
    stack.callback(os.umask, os.umask(0))
    with run_gateway(state_dir=folder):
        pass
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]}
    assert modes == {folder: 0o700, file: 0o600}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs to limit another process")
def test_a_write_that_fails_leaves_the_last_snapshot_and_is_tried_again(
    serve, a, folder, file, tmp_path
):
    with serve(interval_s=0.01) as (gateway, process):
        warm_up(gateway, a)
        wait_until_saved(file, a)
        last, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, limits[1]))
        a.tell(gateway, stored(range(10, 2010), tokens(2000, OTHER)))
        wait_until(lambda: f"cannot write {file}" in (tmp_path / "log").read_text())
        assert file.read_bytes() == last
        assert wait_until(lambda: status(gateway)["problem"]) == "File too large"
        assert gateway.metric("snapshot_up") == 0
        assert gateway.complete(prompt(8, OTHER)) == ("a", 128)

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until_saved(file, a)
        assert list(folder.iterdir()) == [file]
        wait_until(lambda: gateway.metric("snapshot_up") == 1)
        failures = gateway.metric("snapshot_failures_total")
        assert failures > 0
        assert status(gateway) == {"file": str(file), "problem": None, "failures": failures}
