import contextlib

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, settings

from kvfold.config import Settings
from kvfold.replay.publisher import Publisher
from kvfold.router import fleet
from kvfold.router.server import serving
from tests.servers import Client

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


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
def enter(stack):
    """Keeps an async context manager open, on an event loop in another thread."""
    portal = stack.enter_context(start_blocking_portal(backend_options={"use_uvloop": True}))
    return lambda manager: stack.enter_context(portal.wrap_async_context_manager(manager))


@pytest.fixture
def start_gateway(enter, stack, monkeypatch):
    monkeypatch.setattr(fleet, "FIRST_PROBE_WAIT_S", 15)  # however busy the machine is

    def start(*pods, **options):
        url = enter(serving(Settings(pods=list(pods), port=0, **options)))
        return stack.enter_context(Client(url))

    return start


@pytest.fixture
def start_publisher(stack):
    return lambda **options: stack.enter_context(Publisher(**options))
