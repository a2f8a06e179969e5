"""Real servers on loopback, and waiting for them."""

import contextlib
import fcntl
import os
import re
import socket
import ssl
import struct
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

KVFOLD = [sys.executable, "-m", "kvfold.cli"]
WORKERS = os.environ.get("TEST_WORKERS") or "1"
SET_INTERFACE_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP, of netdevice(7)
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them outlasts many a test


def wait_until(condition, timeout=15):
    """The condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.002 + waited / 10, 0.05))
    return value


def key_in(file):
    return Path(file).read_text().strip()


def keep_to_loopback():
    """Starts this program again, in a network namespace of its own."""
    if "KVFOLD_TEST_UNSHARED" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {"KVFOLD_TEST_UNSHARED": "1"})
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def patch_processes(folder, monkeypatch, constants):
    """Sets these constants, named from `kvfold.router` on, in the processes that a test starts."""
    lines = [
        f"import kvfold.router.{name.rpartition('.')[0]}; kvfold.router.{name} = {value!r}\n"
        for name, value in constants.items()
    ]
    (folder / "sitecustomize.py").write_text("".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def run_kvfold(*arguments, **options):
    command = [*KVFOLD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


class Client(httpx.Client):
    """A client of one gateway. With `admin_key`, it sends that to /kv/ unless told otherwise."""

    def __init__(self, url, admin_key=None, **options):
        options.setdefault("verify", NO_AUTHORITIES)
        super().__init__(base_url=url, timeout=30, trust_env=False, **options)
        self.url, self.admin_key = url, admin_key

    def build_request(self, *arguments, **options):
        request = super().build_request(*arguments, **options)
        if self.admin_key and request.url.path.startswith("/kv/"):
            request.headers.setdefault("authorization", f"Bearer {self.admin_key}")
        return request

    def pods(self):
        return self.get("/kv/v1/pods").json()["pods"]

    def pod(self, name):
        return next(pod for pod in self.pods() if pod["name"] == name)

    def score(self, tokens, model="m", **fields):
        reply = self.post("/kv/v1/score", json={"model": model, "tokens": tokens, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def hits(self, tokens, **fields):
        pods = self.score(tokens, **fields)["pods"]
        return {pod["pod"]: pod["hit_tokens"] for pod in pods if pod["hit_tokens"]}

    def wait_for_seq(self, name, seq):
        wait_until(lambda: self.pod(name)["last_seq"] == seq)

    def caught_up(self, name, seq):
        """The pod's entry, once that batch is applied and no replay is under way."""
        self.wait_for_seq(name, seq)
        wait_until(lambda: self.pod(name)["history"] != "recovering")
        return self.pod(name)

    def complete(self, prompt, **fields):
        """The pod that served a completion, and the hit that was predicted there."""
        reply = self.post("/v1/completions", json={"model": "m", "prompt": prompt, **fields})
        assert reply.status_code == 200, reply.text
        return reply.headers["x-kvfold-pod"], int(reply.headers["x-kvfold-hit-tokens"])

    def decisions(self, count):
        """Oldest first, once there are so many."""
        wait_until(lambda: len(self.get("/kv/v1/decisions").json()["decisions"]) >= count)
        return self.get("/kv/v1/decisions").json()["decisions"][::-1]

    def metric(self, name, **labels):
        """The sum of the samples of `kvfold_NAME` that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == f"kvfold_{name}"]
        assert samples, f"there is no kvfold_{name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def checks(self, name, requests):
        """How the pod's replies compared with the index, once so many have been counted."""
        wait_until(lambda: self.pod(name)["checks"]["requests"] == requests)
        return self.pod(name)["checks"]


@contextlib.contextmanager
def gateway_process(log, *arguments, command="serve", stdin=None, **client_options):
    """`kvfold serve` on a free port, with its stderr in the file `log`."""
    with log.open("w") as stderr:
        workers = ["--workers", WORKERS] if command == "serve" and WORKERS != "1" else []
        line = [*KVFOLD, command, "--port", "0", *workers, *arguments]
        process = subprocess.Popen(line, stdin=stdin, stderr=stderr)
    try:
        listening = wait_until(lambda: re.search(r'listening on (\S+?)["\n]', log.read_text()), 60)
        kept = re.search(r'the admin key is in (.+?)["\n]', log.read_text())
        with Client(listening[1], kept and key_in(kept[1]), **client_options) as client:
            wait_until(lambda: all(pod["healthy"] for pod in client.pods()))
            yield client, process
    finally:
        process.kill()
        process.wait()
