import socket

import pytest

from kvfold.config import addresses
from kvfold.tier import location


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(addresses, "DEFAULT_TIER", f"ipc://{folder}/run/kvfold/tier")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    return folder


def test_a_user_who_cannot_make_the_node_s_socket_gets_one_of_their_own(folder, monkeypatch):
    assert location.address_to_serve() == addresses.DEFAULT_TIER
    (folder / "run").touch(0o400)  # a file, which stops root too
    assert location.address_to_serve() == f"ipc://{folder}/kvfold/tier"
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    assert location.address_to_serve() == addresses.DEFAULT_TIER


def test_a_socket_that_a_killed_tier_has_left_is_no_tier(folder):
    (folder / "kvfold").mkdir()
    with socket.create_server(str(folder / "kvfold/tier"), family=socket.AF_UNIX):
        assert location.running_tier() == f"ipc://{folder}/kvfold/tier"
    assert location.running_tier() is None
