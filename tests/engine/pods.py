"""Real vLLM pods. In this folder's environment, standin/ replaces the worker's arithmetic."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import zmq

from tests.ports import free_ports
from tests.servers import wait_until

START_TIMEOUT_S = 600


class EnginePod:
    def __init__(self, layout, ports, log):
        self.layout, self.log = layout, log
        self._http, self._events, replay = ports
        self.name = f"127.0.0.1:{self._http}"
        self.url = f"http://{self.name}"
        self.events = f"tcp://127.0.0.1:{self._events}"
        self.replay = f"tcp://127.0.0.1:{replay}"

    def start(self, buffer_steps=10_000, flags=(), environment=(), model="model", **changes):
        """Returns before it is up. It keeps `buffer_steps` batches for replay.

        `changes` are to its --kv-events-config.
        """
        engine = Path(os.environ["KVFOLD_TEST_ENGINE"])
        self.buffer_steps = buffer_steps
        # Given tcp://127.0.0.1 the publisher would connect, and given * it would listen everywhere.
        publisher = {
            "enable_kv_cache_events": True,
            "endpoint": f"tcp://[::ffff:127.0.0.1]:{self._events}",
            "replay_endpoint": self.replay,
            "buffer_steps": buffer_steps,
            **changes,
        }
        usual = (
            f"--served-model-name smol --host 127.0.0.1 --port {self._http} --enforce-eager "
            "--enable-prefix-caching --enable-prompt-tokens-details "
            "--block-size 16 --max-model-len 8192 --num-gpu-blocks-override 4096"
        )
        environment = {
            "STANDIN_LAYOUT": self.layout,
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VLLM_CACHE_ROOT": str(engine / "cache"),
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # saves importing vLLM a second time
            **dict(environment),
        }
        command = [engine / "venv/bin/vllm", "serve", engine / model, *usual.split(), *flags]
        with self.log.open("a") as output:
            self._process = subprocess.Popen(
                self.command_line(command, publisher),
                env=os.environ | environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def command_line(self, command, publisher):
        return [*command, "--kv-events-config", json.dumps(publisher)]

    def is_up(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
            pytest.fail(f"the pod has exited:\n{self.log.read_text()[-4000:]}")
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def metrics(self):
        return httpx.get(f"{self.url}/metrics", trust_env=False, timeout=30).text

    def metric(self, name):
        """The sum over its labels."""
        samples = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.metrics(), re.MULTILINE)
        assert samples, f"{self.url}/metrics has no vllm:{name}"
        return sum(map(float, samples))

    def newest_seq(self, since=None):
        """The number of the last batch published, from the pod's own replay socket."""
        newest = None
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 10_000
            dealer.connect(self.replay)
            dealer.send_multipart([b"", (since or 0).to_bytes(8)])
            while (seq := dealer.recv_multipart()[-2]) != b"\xff" * 8:
                newest = int.from_bytes(seq)
        return newest

    @contextlib.contextmanager
    def asleep(self, level=0):
        """It aborts the requests that it has. This needs VLLM_SERVER_DEV_MODE=1."""
        options = {"trust_env": False, "timeout": 60}
        httpx.post(f"{self.url}/sleep?level={level}", **options).raise_for_status()
        try:
            yield
        finally:
            httpx.post(f"{self.url}/wake_up", **options).raise_for_status()

    @contextlib.contextmanager
    def frozen(self, *, only_engine=False):
        """With only its engine's process stopped, it still answers /health."""
        target = self._engine_pid() if only_engine else -self._process.pid
        os.kill(target, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(target, signal.SIGCONT)

    def pids(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(process.name)) == self._process.pid:
                    found.append(int(process.name))
        return found

    def _engine_pid(self):
        for pid in self.pids():
            with contextlib.suppress(OSError):
                if b"EngineCore" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid
        raise AssertionError("the pod has no engine process")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def wait_until_up(*pods):
    wait_until(lambda: all(pod.is_up() for pod in pods), START_TIMEOUT_S)


@contextlib.contextmanager
def running_pods(layouts, logs, flags=(), first_flags=(), kind=EnginePod, **options):
    """Only the first pod gets `first_flags`."""
    ports = free_ports(3 * len(layouts))
    with contextlib.ExitStack() as stack:
        pods = []
        for number, layout in enumerate(layouts):
            pods.append(kind(layout, ports[number :: len(layouts)], logs / f"{number}.log"))
            pods[-1].start(flags=[*flags, *(() if number else first_flags)], **options)
            stack.callback(pods[-1].kill)
        wait_until_up(*pods)
        yield pods
