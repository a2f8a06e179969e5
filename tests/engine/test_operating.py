"""`kvfold doctor`, `record` and `replay`, with real vLLM pods."""

import contextlib
import json
import random
import signal
import subprocess

import pytest

from tests.engine.chats import Chat, catch_up, openai_client, pod_flags, prose
from tests.engine.pods import EnginePod, wait_until_up
from tests.ports import free_ports
from tests.router.rendering.tiny_model import write_model
from tests.servers import KVFOLD, gateway_process, run_kvfold, wait_until

pytestmark = pytest.mark.timeout(900)

SMALL = ["--num-gpu-blocks-override", "600", "--max-model-len", "4096"]  # so that it evicts


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    logs, ports = tmp_path_factory.mktemp("pods"), iter(free_ports(16))
    starts = {
        "good": {"flags": SMALL},
        "no replay": {"flags": SMALL, "replay_endpoint": None},
        "events off": {"enable_kv_cache_events": False},
        "connecting": {"endpoint": f"tcp://127.0.0.1:{next(ports)}"},
        "caching off": {"flags": ["--no-enable-prefix-caching"]},
    }
    with contextlib.ExitStack() as stack:
        pods = {}
        for name, options in starts.items():
            layout = "swa" if name == "good" else "full"
            pods[name] = EnginePod(layout, [next(ports) for _ in range(3)], logs / name)
            pods[name].start(**options)
            stack.callback(pods[name].kill)
        wait_until_up(*pods.values())
        yield pods


def doctor(pod, *flags):
    done = run_kvfold("doctor", "--json", "--pod", pod.url, *flags)
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(found) == 9, done.stderr
    return done.returncode, [each for each in found if each["status"] != "ok"]


def test_doctor_passes_a_good_pod(fleet):
    assert doctor(fleet["good"]) == (0, [])


@pytest.mark.parametrize(
    ("name", "check", "cause", "fix", "unknown"),
    [
        ("events off", "events_enabled", "events are off", '"enable_kv_cache_events":true', 5),
        ("connecting", "publisher_listening", "rather than listening", '"endpoint":"tcp://*:', 1),
        ("no replay", "replay", "no replay socket", '"replay_endpoint":"tcp://*:', 0),
        ("caching off", "prefix_caching", "caching is off", "--enable-prefix-caching", 3),
        ("good", "tokens", "tokenizer", "--tokenizer", 0),
    ],
)
def test_doctor_names_the_fault_and_no_other(fleet, tmp_path, name, check, cause, fix, unknown):
    flags = ["--tokenizer", write_model(tmp_path)] if check == "tokens" else []
    status, found = doctor(fleet[name], *flags)
    (failure,) = [each for each in found if each["status"] == "fail"]
    assert (status, failure["check"], len(found) - 1) == (1, check, unknown), found
    assert "127.0.0.1:" in failure["endpoint"]
    assert cause in failure["detail"]
    assert fix in failure["fix"]


def test_recorded_traffic_replays_to_the_answers_given_live(fleet, tmp_path):
    pods, dice, stderr = [fleet["good"]], random.Random(5), tmp_path / "stderr"
    systems = [prose(dice, 300, 500) for _ in range(4)]
    chats = [Chat(random.Random(i), systems[i % 4], stream=i % 2) for i in range(16)]
    (config := tmp_path / "kvfold.yaml").write_text("record_max_bytes: 20kB")
    flags = [*pod_flags(pods), "--record", tmp_path / "log.jsonl.zst", "--config", config]
    with gateway_process(stderr, *flags) as (gateway, process), openai_client(gateway) as client:
        wait_until(lambda: "loaded the tokenizer" in stderr.read_text())
        for chat in chats * 4:
            catch_up(gateway, pods)
            chat.go_on(client)
        live = [(each["pod"], each["predicted_tokens"]) for each in gateway.decisions(64)]
        assert gateway.metric("pod_removed_blocks_total") > 0
        assert gateway.metric("delivered_tokens_total") == gateway.metric("predicted_tokens_total")
        process.terminate()
        assert process.wait(60) == 0

    logs = sorted(tmp_path.glob("log*.zst"))
    done = run_kvfold("replay", *logs, "--check", "--json")
    assert (done.returncode, len(logs) > 2) == (0, True), done.stderr
    assert "64 of 64 answers exact" in done.stderr
    best = [json.loads(line)["pods"][0] for line in done.stdout.splitlines()]
    assert [(each["pod"], each["hit_tokens"]) for each in best] == live
    assert sum(hit > 0 for _, hit in live) > 32
    alone = "".join(run_kvfold("replay", log, "--json").stdout for log in logs)
    assert alone == done.stdout


def test_record_alone_gets_all_that_the_replay_buffer_has(fleet, tmp_path):
    pod, log = fleet["good"], tmp_path / "log.gz"
    doctor(pod)
    newest = pod.newest_seq()
    with subprocess.Popen([*KVFOLD, "record", "--pod", pod.url, "-o", log]) as process:
        try:
            wait_until(
                lambda: f" {newest + 1} batches, 0 gaps" in run_kvfold("replay", log).stdout, 60
            )
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
