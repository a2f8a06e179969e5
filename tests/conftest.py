import contextlib
import gc
import os

import pytest
import zmq
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, settings

from kvfold.config import Settings
from kvfold.router.fleet import fleet
from kvfold.router.rendering import loader, remote
from tests.ports import free_ports
from tests.publishing import ScriptedPublisher
from tests.scripted import ScriptedPod
from tests.servers import Client, key_in
from tests.workers import serving

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection():
    gc.set_threshold(20_000)  # as in the `kvfold` command


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every module and every test


@pytest.fixture(autouse=True, scope="session")
def key_file(tmp_path_factory):
    """Where gateways keep the admin key that they make."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(home := tmp_path_factory.mktemp("state")))
        yield home / "kvfold/admin.key"


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(f"KVFOLD_{name.upper()}", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def portal(stack):
    """An event loop in another thread."""
    return stack.enter_context(start_blocking_portal(backend_options={"use_uvloop": True}))


@pytest.fixture
def enter(stack, portal):
    """Keeps an async context manager open."""
    return lambda manager: stack.enter_context(portal.wrap_async_context_manager(manager))


@pytest.fixture
def run_gateway(portal, monkeypatch, key_file):
    """A gateway for the length of a `with` block."""
    monkeypatch.setattr(fleet, "FIRST_PROBE_WAIT_S", 15)  # however busy the machine is
    monkeypatch.setattr(loader, "BUDGET_S", loader.MAX_BUDGET_S)  # likewise
    monkeypatch.setattr(remote, "BUDGET_S", max(remote.BUDGET_S, loader.MAX_BUDGET_S))
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # loading the system's outlasts many a test

    @contextlib.contextmanager
    def run(*pods, **options):
        server = serving(Settings(pods=list(pods), port=0, **options))
        with portal.wrap_async_context_manager(server) as url, Client(url) as client:
            if "admin_key" not in options and key_file.exists():
                client.admin_key = key_in(key_file)
            yield client

    return run


@pytest.fixture
def start_gateway(stack, run_gateway):
    return lambda *pods, **options: stack.enter_context(run_gateway(*pods, **options))


@pytest.fixture
def start_publisher(stack):
    def start(**options):
        events, replay = (f"tcp://127.0.0.1:{port}" for port in free_ports(2))
        return stack.enter_context(
            ScriptedPublisher(**{"events": events, "replay": replay} | options)
        )

    return start


@pytest.fixture
def restart(start_publisher):
    """Gives a scripted pod a new publisher at the old one's addresses."""

    def restart(pod):
        old = pod.publisher
        old.close()
        addresses = {"events": old.events, "replay": old.replay}
        pod.publisher = start_publisher(buffer_steps=old.buffer_steps, **addresses)

    return restart


@pytest.fixture
def bind(stack):
    """Gives a bare ZMQ socket and its endpoint."""
    context = stack.enter_context(zmq.Context())

    def bind(kind):
        socket = stack.enter_context(context.socket(kind))
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.bind("tcp://127.0.0.1:0")
        return socket, socket.last_endpoint.decode()

    return bind


@pytest.fixture
def start_pod(enter, start_publisher):
    return lambda name, **options: enter(ScriptedPod(name, start_publisher(**options)).serving())


@pytest.fixture
def a(start_pod):
    return start_pod("a")


@pytest.fixture
def b(start_pod):
    return start_pod("b")


@pytest.fixture
def gateway(start_gateway, a, b):
    client = start_gateway(a.config, b.config)
    for pod in (a, b):
        pod.publisher.wait_for_subscriber()
    return client
