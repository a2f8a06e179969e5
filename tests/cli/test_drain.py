"""`kvfold drain` and `kvfold uncordon`, with real gateways."""

import contextlib
import subprocess

import pytest

from kvfold.cli import gateway_client
from kvfold.config import ConfigError
from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.proxying import COMPLETION, gauges, pause_streams
from tests.rolling import roll, traffic
from tests.servers import KVFOLD, run_kvfold, wait_until


@pytest.fixture
def start(stack):
    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen([*KVFOLD, *arguments], **pipes))
        stack.callback(process.kill)
        return process

    return start


def read_until(process, text):
    assert any(text in line for line in process.stdout), process.stderr.read()


def cordoned(gateway):
    return [pod["name"] for pod in gateway.pods() if pod["cordoned"]]


def test_the_manuals_script_rolls_every_pod_and_no_request_fails(
    stack, portal, start_gateway, tmp_path
):
    tokenizer, running = write_tokenizer(tmp_path), {}

    def restart(name):
        running.setdefault(name, stack.enter_context(contextlib.ExitStack())).close()
        pod = SimulatedPod(tokenizer, decode_seconds_per_token=0.02, port=int(name.split(":")[1]))
        running[name].enter_context(portal.wrap_async_context_manager(pod))

    for name in (names := [f"127.0.0.1:{port}" for port in free_ports(2)]):
        restart(name)
    gateway = start_gateway(*names)
    with traffic(gateway, tokens=30) as served:
        roll(gateway, names, restart, tmp_path)
        served.clear()
        wait_until(lambda: len(served) == 2)
    assert (cordoned(gateway), gateway.metric("retries_total")) == ([], 0)


def test_it_waits_for_an_open_stream_and_then_for_the_engines_own_work(gateway, start, a):
    a.cache(gateway, 4)
    finish_stream, a.pages["/metrics"] = pause_streams(a), gauges(running=2)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        draining = start("drain", "a", "--url", gateway.url)
        read_until(draining, "waiting: 1 in flight, 2 in its engine")
        a.pages["/metrics"] = gauges(waiting=1)
        finish_stream()
        assert stream.read().endswith(b"[DONE]\n\n")
    read_until(draining, "waiting: 1 in its engine")
    a.pages["/metrics"] = gauges()
    read_until(draining, "pod a is idle")
    assert (draining.wait(20), cordoned(gateway)) == (0, ["a"])


def test_a_timeout_leaves_the_cordon_and_losing_the_cordon_is_a_failure(gateway, start, a):
    a.pages["/metrics"] = gauges(running=1)
    done = run_kvfold("drain", "a", "--url", gateway.url, "--timeout", 0)
    assert (done.returncode, cordoned(gateway)) == (1, ["a"])
    assert "1 in its engine" in done.stderr
    read_until(draining := start("drain", "a", "--url", gateway.url), "waiting")
    gateway.post("/kv/v1/pods/a/uncordon")
    assert draining.wait(20) == 1
    assert "the cordon is gone" in draining.stderr.read()


def test_a_models_last_pod_is_drained_only_by_force(gateway):
    gateway.post("/kv/v1/pods/b/cordon")
    done = run_kvfold("drain", "a", "--url", gateway.url)
    assert (done.returncode, "last pod" in done.stderr, cordoned(gateway)) == (1, True, ["b"])
    assert run_kvfold("drain", "a", "--url", gateway.url, "--force").returncode == 0


def test_each_gateway_is_told_and_a_name_may_be_odd(start_gateway, a, b, monkeypatch):
    name = "x/../y:1?z#%2F é"
    pair = [start_gateway(a.config | {"name": name}, b.config, admin_key="k") for _ in range(2)]
    for gateway in pair:
        gateway.admin_key = "k"
    urls = [f"--url={gateway.url}" for gateway in pair]
    monkeypatch.setenv("KVFOLD_ADMIN_KEY", "k")
    assert run_kvfold("drain", name, *urls).returncode == 0
    assert [cordoned(gateway) for gateway in pair] == [[name], [name]]
    assert run_kvfold("uncordon", name, *urls).returncode == 0
    assert [cordoned(gateway) for gateway in pair] == [[], []]


def test_uncordon_can_wait_until_the_pod_is_up(gateway, start, a):
    gateway.post("/kv/v1/pods/a/cordon")
    a.pages["/health"] = 503
    read_until(waiting := start("uncordon", "a", "--wait", "--url", gateway.url), "not healthy")
    assert cordoned(gateway) == ["a"]
    a.pages["/health"] = {}
    assert (waiting.wait(20), cordoned(gateway)) == (0, [])


def test_bad_input_exits_with_2_and_changes_nothing(gateway, a, monkeypatch):
    def refusal(*arguments):
        done = run_kvfold(*arguments)
        assert (done.returncode, done.stderr.count("\n"), cordoned(gateway)) == (2, 1, [])
        return done.stderr

    url, nobody = f"--url={gateway.url}", f"--url=127.0.0.1:{free_ports(1)[0]}"
    assert "no pod named 'c'" in refusal("drain", "c", url)
    assert "no pod named 'c'" in refusal("uncordon", "c", url)
    assert "cannot reach the gateway" in refusal("drain", "a", url, nobody)
    assert "not as kvfold does" in refusal("drain", "a", "--url", a.url)
    monkeypatch.setenv("KVFOLD_ADMIN_KEY", "wrong")
    assert "refused the admin key" in refusal("drain", "a", url)


def test_the_key_file_is_only_for_this_machine(gateway):
    assert gateway_client._key_for("http://localhost:8080") == gateway.admin_key
    with pytest.raises(ConfigError, match="set KVFOLD_ADMIN_KEY"):
        gateway_client._key_for("http://gateway.invalid:8080")
