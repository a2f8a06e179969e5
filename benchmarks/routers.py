"""The routers that live.py compares. Each gives the URLs that a client should take in turn."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import httpx

from benchmarks.measure import PEERS, key_kept_in
from kvfold.replay.demo.traffic import TrafficError
from tests.engine.chats import catch_up, pod_flags
from tests.engine.pods import EnginePod
from tests.ports import free_ports
from tests.servers import gateway_process, wait_until

MODEL = "smol"
START_TIMEOUT_S = 60
SMG = "smg launch --backend vllm --disable-tokenizer-autoload"


@contextlib.contextmanager
def kvfold(pods: Sequence[EnginePod], log: Path) -> Iterator[list[str]]:
    with key_kept_in(log.parent), gateway_process(log, *pod_flags(pods)) as (gateway, _):
        wait_until(lambda: "loaded the tokenizer" in log.read_text(), START_TIMEOUT_S)
        catch_up(gateway, pods)
        yield [gateway.url]


@contextlib.contextmanager
def round_robin(pods: Sequence[EnginePod], log: Path) -> Iterator[list[str]]:
    """By the client, which spares it the hop that the others pay for."""
    yield [pod.url for pod in pods]


@contextlib.contextmanager
def peer(pods: Sequence[EnginePod], log: Path, start: str, policy: str) -> Iterator[list[str]]:
    """At its defaults. `cache_aware` goes by the text that it has sent, `kv_aware` by KV events."""
    port, metrics_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    flags = (
        f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 "
        f"--prometheus-port {metrics_port} --policy {policy} --log-level error --worker-urls"
    )
    program, *words = f"{start} {flags}".split()
    command = [PEERS / program / "bin" / program, *words, *(pod.url for pod in pods)]
    if policy == "kv_aware":
        command += ["--kv-event-model", MODEL]
        for pod in pods:
            command += ["--kv-event-source", f"{pod.url}={pod.events}"]
            command += ["--kv-event-replay-source", f"{pod.url}={pod.replay}"]

    def is_up() -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
            raise TrafficError(f"it has exited:\n{log.read_text()}")
        try:
            return httpx.get(f"{url}/readiness", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(is_up, START_TIMEOUT_S)
        yield [url]
    finally:
        process.kill()
        process.wait()


ROUTERS = {
    "kvfold": kvfold,
    "round-robin": round_robin,
    "smg": partial(peer, start=SMG, policy="cache_aware"),
    "vllm-router": partial(peer, start="vllm-router", policy="cache_aware"),
    "vllm-router-kv": partial(peer, start="vllm-router", policy="kv_aware"),
}
