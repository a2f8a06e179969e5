"""A real Envoy, with the manual's TLS settings, before a picker that serves TLS."""

import json
import re
import signal

import pytest
import trustme
import yaml

from tests.cluster import parts
from tests.servers import Client, gateway_process, wait_until


class Authority:
    """Writes its certificate, and one each for the picker and for Envoy, into a folder."""

    def __init__(self, folder):
        self.folder, authority = folder, trustme.CA()
        folder.mkdir(exist_ok=True)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        for name in ("kvfold", "client"):
            issued = authority.issue_cert(name)
            issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
            issued.private_key_pem.write_to_path(folder / f"{name}.key")
            issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.both")

    def transport_socket(self, client):
        """Envoy's, which trusts this authority, and has a certificate from `client`."""
        page = (parts.DEPLOY.parent / "docs/deployment.md").read_text()
        (text,) = re.findall(r"```yaml\n(transport_socket:.*?)```", page, re.DOTALL)
        text = text.replace("/etc/envoy/client", f"{(client or self).folder}/client")
        socket = yaml.safe_load(text.replace("/etc/envoy", str(self.folder)))["transport_socket"]
        if client is None:
            del socket["typed_config"]["common_tls_context"]["tls_certificates"]
        return socket


@pytest.fixture
def status_through_envoy(tmp_path):
    def status(gateway, tls):
        port = gateway.get("/kv/v1/status").json()["picker_port"]
        with (
            parts.envoy(tmp_path, port, tls=tls) as envoy,
            Client(f"http://127.0.0.1:{envoy.port}") as client,
        ):
            return client.post("/v1/completions", json={"prompt": [1]}).status_code

    return status


def test_it_serves_only_tls(start_gateway, status_through_envoy, a, tmp_path):
    own, both = Authority(tmp_path), tmp_path / "kvfold.both"
    gateway = start_gateway(a.config, picker_port=0, drain_s=0, picker_tls_cert=both)
    assert status_through_envoy(gateway, own.transport_socket(None)) == 200
    assert (status_through_envoy(gateway, None), len(a.requests)) == (500, 1)


def test_only_the_authoritys_clients_are_served_and_a_reload_renews_all(
    status_through_envoy, a, tmp_path
):
    own, other, log = Authority(tmp_path), Authority(tmp_path / "other"), tmp_path / "log"
    files = {"picker_tls_cert": "kvfold.pem", "picker_tls_key": "kvfold.key", "picker_ca": "ca.pem"}

    def configure(authority):
        paths = {key: str(authority.folder / name) for key, name in files.items()}
        (tmp_path / "settings").write_text(json.dumps({"pods": [a.url], "picker_port": 0} | paths))

    configure(own)
    with gateway_process(log, "--config", tmp_path / "settings") as (gateway, process):
        sockets = [own.transport_socket(client) for client in (own, other, None)]
        assert [status_through_envoy(gateway, each) for each in sockets] == [200, 500, 500]
        configure(other)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded the settings" in log.read_text())
        sockets = [other.transport_socket(client) for client in (other, own)]
        assert [status_through_envoy(gateway, each) for each in sockets] == [200, 500]
    assert len(a.requests) == 2
