"""SIGHUP and SIGTERM, sent to a real `kvfold serve`."""

import json
import signal
import ssl
import subprocess

import httpx
import pytest
import trustme

from tests.proxying import COMPLETION, complete, pause_streams, routed
from tests.servers import gateway_process, wait_until
from tests.wire import prompt


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def reloadable(stack, tmp_path, log, a, b):
    """A gateway on pods a and b, and a function that gives it another file."""
    file = tmp_path / "settings.yaml"
    file.write_text(json.dumps({"pods": [a.config, b.config]}))
    gateway, process = stack.enter_context(gateway_process(log, "--config", file))

    def reload(settings):
        before = log.read_text().count("reloaded")
        file.unlink()
        if settings is not None:
            file.write_text(settings if isinstance(settings, str) else json.dumps(settings))
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: log.read_text().count("reloaded") > before)

    return gateway, reload


def urls(gateway):
    return {pod["name"]: pod["url"] for pod in gateway.pods()}


def test_a_reload_changes_the_files_pods_and_weights_and_keeps_the_rest(
    reloadable, start_pod, log, a, b
):
    (gateway, reload), c, posted = reloadable, start_pod("c"), start_pod("posted")
    gateway.post("/kv/v1/pods", json=posted.config)
    for pod in (a, b):
        pod.publisher.wait_for_subscriber()
    a.cache(gateway, 2, medium="CPU")
    b.cache(gateway, 4)
    finish_stream = pause_streams(b)
    with gateway.stream("POST", "/v1/completions", json=COMPLETION) as stream:
        pods = [a.config | {"api_key": "new"}, c.config]
        reload({"pods": pods, "medium_weights": {"CPU": 0.5}, "max_blocks_per_pod": 1})
        finish_stream()
        assert stream.read().endswith(b"[DONE]\n\n")
    assert urls(gateway) == {"a": a.url, "c": c.url, "posted": posted.url}
    assert all(pod["healthy"] for pod in gateway.pods())
    assert gateway.score(prompt(4))["pods"][0]["score"] == 16
    assert "`max_blocks_per_pod` takes effect only after a restart" in log.read_text()

    reload({"pods": [{"name": "a", "url": b.url}]})
    assert urls(gateway) == {"a": b.url, "posted": posted.url}
    wait_until(lambda: gateway.hits(prompt(4)) == {"a": 64})


def test_a_bad_file_changes_nothing(reloadable, log, a, b):
    gateway, reload = reloadable
    for bad in (
        "pods: [",
        "",
        {"pods": [a.config], "medium_weights": {"CPU": 7}},
        {"pods": [a.config, a.config]},
        {"pods": [], "chat_template": "missing.jinja"},
        {"pods": [], "tokenizer": "~no-such-user/model"},
        None,
    ):
        reload(bad)
        assert "nothing was reloaded" in log.read_text().splitlines()[-1]
        assert urls(gateway) == {"a": a.url, "b": b.url}
    assert routed(complete(gateway))
    wait_until(lambda: gateway.metric("reload_failures_total") == 7)
    assert gateway.metric("last_reload_successful") == 0


def test_a_reload_changes_the_logs_format_and_what_it_has(reloadable, log, a):
    gateway, reload = reloadable
    reload({"pods": [a.config], "log_format": "json", "log_requests": True})
    assert json.loads(log.read_text().splitlines()[-1])["message"].startswith("reloaded")
    routed(complete(gateway))
    wait_until(lambda: '"status": 200' in log.read_text())


def test_an_open_stream_finishes_after_the_signal_to_stop(a, log):
    finish_stream = pause_streams(a)
    with (
        gateway_process(log, "--pod", a.url) as (gateway, process),
        gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply,
    ):
        process.send_signal(signal.SIGHUP)
        process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        finish_stream()
        assert (reply.read(), process.wait(20)) == (b"data: 1\n\ndata: [DONE]\n\n", 0)


def test_a_stream_that_outlasts_the_drain_is_cut(a, log, monkeypatch):
    monkeypatch.setenv("KVFOLD_DRAIN_S", "0.2")
    pause_streams(a)
    with (
        gateway_process(log, "--pod", a.url) as (gateway, process),
        gateway.stream("POST", "/v1/completions", json=COMPLETION) as reply,
    ):
        process.terminate()
        with pytest.raises(httpx.TransportError):
            reply.read()
        assert process.wait(20) == 0
    assert "drain_s" in log.read_text()
    assert "ERROR" not in log.read_text()


def test_an_idle_tls_client_does_not_use_up_the_drain(log, tmp_path):
    authority, trust, file = trustme.CA(), ssl.create_default_context(), tmp_path / "cert.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    authority.configure_trust(trust)
    with gateway_process(log, "--tls-cert", file, verify=trust) as (_, process):
        process.terminate()
        assert process.wait(20) == 0
