"""Real vLLM pods: everything but the worker's arithmetic, which standin/ replaces."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import zmq

from tests.servers import free_ports, wait_until

START_TIMEOUT_S = 600


class EnginePod:
    def __init__(self, layout, ports, log):
        engine = Path(os.environ["KVFOLD_TEST_ENGINE"])
        http, events, replay = ports
        self.name = f"127.0.0.1:{http}"
        self.url = f"http://{self.name}"
        self.log = log
        self._replay = f"tcp://127.0.0.1:{replay}"
        # Given tcp://127.0.0.1 the publisher would connect, and given * it would listen everywhere.
        publisher = {
            "enable_kv_cache_events": True,
            "endpoint": f"tcp://[::ffff:127.0.0.1]:{events}",
            "replay_endpoint": self._replay,
        }
        flags = (
            f"--served-model-name smol --host 127.0.0.1 --port {http} --enforce-eager "
            "--enable-prefix-caching --enable-prompt-tokens-details "
            "--block-size 16 --max-model-len 8192 --num-gpu-blocks-override 4096"
        )
        environment = {
            "STANDIN_LAYOUT": layout,
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VLLM_CACHE_ROOT": str(engine / "cache"),
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # saves importing vLLM a second time
        }
        command = [engine / "venv/bin/vllm", "serve", engine / "model", *flags.split()]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--kv-events-config", json.dumps(publisher)],
                env=os.environ | environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def is_up(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
            pytest.fail(f"the pod has exited:\n{self.log.read_text()[-4000:]}")
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def newest_seq(self, since):
        """The number of the last batch published, from the pod's own replay socket."""
        newest = None
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 10_000
            dealer.connect(self._replay)
            dealer.send_multipart([b"", (since or 0).to_bytes(8)])
            while (seq := dealer.recv_multipart()[-2]) != b"\xff" * 8:
                newest = int.from_bytes(seq)
        return newest

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@pytest.fixture(scope="module", params=["full", "swa"])
def pods(request, tmp_path_factory):
    logs, ports = tmp_path_factory.mktemp("pods"), free_ports(6)
    with contextlib.ExitStack() as stack:
        pair = []
        for number in range(2):
            pair.append(EnginePod(request.param, ports[number::2], logs / f"{number}.log"))
            stack.callback(pair[-1].stop)
        wait_until(lambda: all(pod.is_up() for pod in pair), START_TIMEOUT_S)
        yield pair
