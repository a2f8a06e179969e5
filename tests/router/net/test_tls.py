"""Certificates and keys, towards pods and towards clients."""

import socket
import ssl
import time

import httpx
import pytest
import trustme
from aiohttp import web

from kvfold.config import ConfigError, Settings
from tests.proxying import complete, refusal, routed
from tests.scripted import ScriptedPod
from tests.servers import Client, gateway_process, patch_processes, run_kvfold
from tests.workers import serving


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def test_an_https_pod_works_once_its_authority_is_trusted(
    authority, enter, start_publisher, start_gateway, tmp_path
):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    pod = enter(ScriptedPod("a", start_publisher()).serving(context))
    wary = start_gateway(pod.config)
    assert refusal(complete(wary)) == 503
    assert "certificate" in wary.pod("a")["problem"]
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    assert routed(complete(start_gateway(pod.config, pod_ca=tmp_path / "ca.pem"))) == ("a", 0)


@pytest.mark.parametrize("one_file", [False, True])
def test_kvfold_serves_https(authority, enter, a, tmp_path, one_file):
    issued, files = authority.issue_cert("127.0.0.1"), {"tls_cert": tmp_path / "cert.pem"}
    if one_file:
        issued.private_key_and_cert_chain_pem.write_to_path(files["tls_cert"])
    else:
        issued.cert_chain_pems[0].write_to_path(files["tls_cert"])
        issued.private_key_pem.write_to_path(files.setdefault("tls_key", tmp_path / "key.pem"))
    url = enter(serving(Settings(pods=[a.config], port=0, **files)))
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with Client(url, verify=trust) as gateway:
        assert (url[:8], routed(complete(gateway))) == ("https://", ("a", 0))
    with Client(url.replace("https", "http")) as plain, pytest.raises(httpx.TransportError):
        complete(plain)


def test_a_stop_lets_a_handshake_finish(authority, a, tmp_path, monkeypatch):
    patch_processes(tmp_path, monkeypatch, {"net.uvicorn_adapter.server.LAST_REQUEST_S": 20})
    pem, trust = tmp_path / "cert.pem", ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    flags = "--pod", a.url, "--tls-cert", pem
    with gateway_process(tmp_path / "log", *flags, verify=trust) as (gateway, process):
        gateway.close()
        plain = socket.create_connection(("127.0.0.1", gateway.base_url.port), 15)
        options = {"server_hostname": "127.0.0.1", "do_handshake_on_connect": False}
        with trust.wrap_socket(plain, **options) as client:
            with Client(gateway.url, verify=trust) as later:  # which is accepted after it
                assert later.get("/health").is_success
            process.terminate()
            time.sleep(0.6)
            client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert client.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("tls_cert: missing.pem", "missing.pem"),
        ("tls_cert: settings.yaml", "PEM"),
        ("tls_key: key.pem", "`tls_cert`"),
        ("pod_ca: settings.yaml", "pod_ca"),
        ('pod_api_key: "sec\\nret"', "pod_api_key"),
    ],
)
def test_a_bad_certificate_or_key_is_refused_at_the_start(tmp_path, settings, named):
    (tmp_path / "settings.yaml").write_text(settings)
    ran = run_kvfold("serve", "--port", 0, "--config", "settings.yaml", cwd=tmp_path)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert named in ran.stderr


@pytest.mark.parametrize(
    ("setting", "file", "said"),
    [
        ("picker_tls_cert", "missing.pem", "missing.pem"),
        ("picker_tls_key", "other.pem", "`picker_tls_cert` and `picker_tls_key` must be"),
        ("picker_ca", "other.pem", "picker_ca: no PEM certificate"),
    ],
)
def test_a_bad_file_of_the_pickers_is_named(
    authority, start_gateway, tmp_path, setting, file, said
):
    own, other = (authority.issue_cert("127.0.0.1") for _ in range(2))
    own.private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    other.private_key_pem.write_to_path(tmp_path / "other.pem")
    files = {"picker_tls_cert": tmp_path / "own.pem", setting: tmp_path / file}
    with pytest.raises(ConfigError, match=said):
        start_gateway(picker_port=0, **files)


def test_kvfolds_own_calls_carry_the_pods_key_and_no_client_gets_its_use(start_gateway, a, b):
    def guard(pod, key):
        async def models(request):
            is_known = request.headers.get("authorization") == f"Bearer {key}"
            return web.json_response({"data": [{"id": "m"}]}, status=200 if is_known else 401)

        pod.pages["/v1/models"] = models

    guard(a, "common")
    guard(b, "its own")
    assert "pod_api_key" in start_gateway(a.config).pod("a")["problem"]
    gateway = start_gateway(a.config, b.config | {"api_key": "its own"}, pod_api_key="common")
    assert [pod["healthy"] for pod in gateway.pods()] == [True, True]
    assert (complete(gateway).status_code, a.requests + b.requests) == (401, [])
    gateway.headers["authorization"] = "Bearer common"
    assert {routed(complete(gateway, prompt=[n]))[0] for n in range(2)} == {"a", "b"}
    sent = [request.headers["authorization"] for request, _ in a.requests + b.requests]
    assert sent == ["Bearer common"] * 2
    assert "its own" not in gateway.get("/kv/v1/pods").text
