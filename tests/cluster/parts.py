"""The real servers, on loopback."""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import trustme
import yaml

from tests.ports import free_ports
from tests.servers import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
DESTINATION = "x-gateway-destination-endpoint"
START_S = 120


def program(name):
    folder = Path(os.environ["KVFOLD_TEST_CLUSTER"])
    return folder / ("envoy" if name == "envoy" else "conda") / "bin" / name


class Server:
    def __init__(self, name, flags, folder, is_up):
        self._command, self._is_up = [program(name), *map(str, flags)], is_up
        self._log = folder / f"{name}.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, start_new_session=True
            )
        try:
            wait_until(self._answers, START_S)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _answers(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.05)
            raise AssertionError(self._log.read_text()[-3000:])
        with contextlib.suppress(OSError, httpx.TransportError):
            return self._is_up()
        return False


def _accepts(port):
    socket.create_connection(("127.0.0.1", port)).close()
    return True


def valkey_server(folder):
    (port,) = free_ports(1)
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    server = Server("valkey-server", flags, folder, lambda: _accepts(port))
    server.url = f"redis://127.0.0.1:{port}"
    return server


def envoy(folder, picker, subset=None, other_picker=None, tls=None, **modes):
    """With the file in deploy/, but other ports, and perhaps a subset hint, TLS or other modes."""
    (port,) = free_ports(1)
    text = (DEPLOY / "envoy.yaml").read_text()
    config = yaml.safe_load(text.replace(" 10000}", f" {port}}}").replace("9002}", f"{picker}}}"))
    (manager,) = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"]
    filters = manager["typed_config"]["http_filters"]
    filters[0]["typed_config"]["processing_mode"] |= modes
    if other_picker:
        (pickers,) = config["static_resources"]["clusters"][0]["load_assignment"]["endpoints"]
        address = {"socket_address": {"address": "127.0.0.1", "port_value": other_picker}}
        pickers["lb_endpoints"].append({"endpoint": {"address": address}})
    if tls:
        config["static_resources"]["clusters"][0]["transport_socket"] = tls
    if subset is not None:
        kind = "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config"
        hint = {"metadata_namespace": "envoy.lb.subset_hint"}
        hint["value"] = {f"{DESTINATION}-subset": subset}
        filters.insert(0, {"name": "hint", "typed_config": {"@type": kind, "metadata": [hint]}})
    (file := folder / f"{port}.json").write_text(json.dumps(config))

    flags = ["-c", file, "--concurrency", 1, "--disable-hot-restart", "-l", "warn"]
    server = Server("envoy", flags, folder, lambda: _accepts(port))
    server.port = port
    return server


class Kubernetes(contextlib.ExitStack):
    """etcd and API servers, with no controller and no node."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.ca_file, authority = folder, folder / "ca.pem", trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
        certificate.private_key_pem.write_to_path(folder / "key.pem")
        (folder / "tokens").write_text("admin,admin,1,system:masters\n")
        self._etcd, peers = (f"http://127.0.0.1:{port}" for port in free_ports(2))
        flags = (
            f"--data-dir {folder}/etcd --listen-client-urls {self._etcd} --advertise-client-urls "
            f"{self._etcd} --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} "
            f"--initial-cluster default={peers}"
        )

        def is_up():
            return httpx.get(f"{self._etcd}/health", trust_env=False).is_success

        self.enter_context(Server("etcd", flags.split(), folder, is_up))

    def api_server(self):
        (port,), folder = free_ports(1), self.folder
        url, trust = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=self.ca_file)
        headers = {"Authorization": "Bearer admin"}
        client = httpx.Client(base_url=url, verify=trust, headers=headers, trust_env=False)
        flags = (
            f"--etcd-servers={self._etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            f"--secure-port={port} --endpoint-reconciler-type=none --authorization-mode=RBAC "
            f"--tls-cert-file={folder}/tls.pem --tls-private-key-file={folder}/key.pem "
            f"--service-cluster-ip-range=10.96.0.0/24 --token-auth-file={folder}/tokens "
            f"--service-account-issuer=https://test --service-account-key-file={folder}/key.pem "
            f"--service-account-signing-key-file={folder}/key.pem --watch-cache=false"
        )
        is_up = lambda: client.get("/readyz").is_success  # noqa: E731
        server = self.enter_context(Server("kube-apiserver", flags.split(), folder, is_up))
        server.url, server.client = url, self.enter_context(contextlib.closing(client))
        client.timeout = 60
        return server

    def command(self, server, name, *arguments, **options):
        """kubectl or helm, with this cluster as the only one that it knows."""
        cluster = {"server": server.url, "certificate-authority": str(self.ca_file)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (file := self.folder / "kubeconfig").write_text(json.dumps(config))
        environment = {"KUBECONFIG": str(file), "HOME": str(self.folder)}
        return subprocess.run(
            [program(name), *map(str, arguments)],
            env=environment,
            capture_output=True,
            text=True,
            timeout=100,
            **options,
        )
