"""Settings that change while a gateway runs. tests/cli/test_signals.py sends the signal."""

import ssl

import httpx
import pytest
import trustme

from kvfold.config import ConfigError, Settings
from kvfold.router.app import reload
from kvfold.router.fleet import fleet
from tests.proxying import COMPLETION, bearer, complete, never_answer, refusal, routed
from tests.scripted import ScriptedPod
from tests.servers import Client, wait_until
from tests.workers import app_for, serving


@pytest.fixture
def start(stack, enter, portal, a, monkeypatch):
    """Gives a gateway's client, with a `reload` that takes the changes from its first settings."""

    monkeypatch.setattr(fleet, "FIRST_PROBE_WAIT_S", 15)  # however busy the machine is

    def start(verify=False, **first):
        first = {"pods": [a.config], "port": 0, "admin_key": "k"} | first
        app = app_for(settings := Settings(**first))
        gateway = stack.enter_context(Client(enter(serving(settings, app)), "k", verify=verify))
        reload_from = app.state.reloader.reload_from
        gateway.reload = lambda **new: portal.call(reload_from, lambda: Settings(**first | new))
        return gateway

    return start


def outcome(gateway):
    return gateway.metric("last_reload_successful"), gateway.metric("reload_failures_total")


def issue(file):
    """Writes a certificate of a new authority, and gives a context that trusts only that."""
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    authority.configure_trust(trust)
    return trust


def test_every_setting_is_reloaded_but_those_that_parts_are_built_from():
    fixed = Settings.model_fields.keys() - reload.RELOADED
    assert {key for key in fixed if not key.startswith("k8s_")} == {
        *("host", "port", "workers", "picker_port", "events_listen", "peer", "valkey"),
        *("tokenizer", "chat_template", "models", "max_blocks_per_pod"),
        *("state_dir", "snapshot_interval_s", "record", "record_max_bytes", "record_keep"),
    }


def test_limits_and_the_admin_key_change_at_once(start, a):
    gateway = start()
    gateway.reload(max_body_bytes=10, admin_key="new")
    assert (refusal(complete(gateway)), refusal(gateway.get("/kv/v1/pods"))) == (413, 401)
    gateway.admin_key = "new"
    assert refusal(gateway.post("/kv/v1/score", json={"tokens": [1] * 20})) == 413
    a.reply = never_answer
    gateway.reload(reply_timeout_s=0.05, admin_key="new")
    assert (refusal(complete(gateway)), outcome(gateway)) == (504, (1, 0))


def test_tenants_come_and_go_but_not_by_a_file_that_has_lost_them(start):
    gateway, key = start(), "k" * 20
    gateway.reload(tenants={"t": {"keys": [key]}}, aliases={"chat": "m"})
    reply = gateway.post(
        "/v1/completions", json=COMPLETION | {"model": "chat"}, headers=bearer(key)
    )
    assert (routed(reply), refusal(complete(gateway))) == (("a", 0), 401)
    gateway.reload()
    assert (refusal(complete(gateway)), outcome(gateway)) == (401, (0, 1))
    gateway.reload(tenants={})
    assert routed(complete(gateway))


def test_settings_that_are_safe_only_after_a_restart_are_refused():
    old = Settings(host="0.0.0.0", picker_port=0, pod_api_key="p")
    new = Settings(picker_port=0, pod_api_key="p", tenants={"t": {"keys": ["k" * 20]}})
    with pytest.raises(ConfigError, match=r"only a restart changes.*picker_ca"):
        reload._merged(old, new)


def test_losing_the_admin_key_opens_nothing(start, caplog):
    (gateway := start()).reload(admin_key=None)
    assert gateway.pods()
    gateway.admin_key = None
    assert refusal(gateway.get("/kv/v1/pods")) == 401
    assert "`admin_key` takes effect only after a restart" in caplog.text


def test_one_bad_file_changes_nothing_and_shows_until_the_next_success(start, b, tmp_path):
    gateway = start()
    gateway.reload(pods=[b.config], admin_key="new", pod_ca=tmp_path / "missing.pem")
    assert ([pod["name"] for pod in gateway.pods()], outcome(gateway)) == (["a"], (0, 1))
    assert "missing.pem" in gateway.get("/kv/v1/status").json()["reload"]["problem"]
    gateway.reload()
    assert outcome(gateway) == (1, 1)


def test_a_cordon_stays_even_if_its_pod_is_changed(start, a, b):
    (gateway := start()).post("/kv/v1/pods/a/cordon")
    for pods in ([a.config], [b.config | {"name": "a"}], [], [a.config]):
        gateway.reload(pods=pods)
        assert [pod["cordoned"] for pod in gateway.pods()] == [True] * len(pods)


def test_a_posted_pod_that_the_settings_took_and_dropped_stays_gone(start, b, tmp_path):
    (gateway := start(state_dir=tmp_path)).post("/kv/v1/pods", json=b.config)
    gateway.reload()
    assert b.url in (tmp_path / "pods.json").read_text()
    gateway.reload(pods=[b.config])
    assert b.url not in (tmp_path / "pods.json").read_text()


def test_a_renewed_certificate_serves_new_connections_and_cuts_no_old_one(start, tmp_path):
    old = issue(file := tmp_path / "cert.pem")
    gateway = start(verify=old, tls_cert=file)
    assert outcome(gateway) == (1, 0)
    new = issue(file)
    gateway.reload()
    file.write_text("half written")
    gateway.reload()
    with Client(gateway.url, verify=new) as renewed:
        assert outcome(renewed) == outcome(gateway) == (0, 1)
    with Client(gateway.url, verify=old) as stale, pytest.raises(httpx.ConnectError):
        stale.get("/health")


def test_a_new_authority_for_pods_is_trusted(start, enter, start_publisher, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    gateway = start(pods=[enter(ScriptedPod("c", start_publisher()).serving(context)).config])
    assert refusal(complete(gateway)) == 503
    gateway.reload(pod_ca=tmp_path / "ca.pem")
    wait_until(lambda: gateway.pod("c")["healthy"])
    assert routed(complete(gateway)) == ("c", 0)


def test_a_prefill_call_takes_the_new_timeout(start, a, b):
    a.reply = never_answer
    gateway = start(pods=[a.config | {"role": "prefill"}, b.config | {"role": "decode"}])
    gateway.reload(reply_timeout_s=0.5)
    assert routed(complete(gateway, prompt=[5] * 600))[0] == "b"
    assert len(a.requests) == 1
