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


@pytest.mark.parametrize(("mode", "other_user"), [(0o1777, 0), (0o770, 0), (0o700, 1)])
def test_a_runtime_folder_that_others_can_write_to_is_not_used(
    folder, monkeypatch, mode, other_user
):
    """As with XDG_RUNTIME_DIR=/tmp, or one that `su` has kept."""
    (folder / "kvfold").mkdir()
    (folder / "run").touch(0o400)
    folder.chmod(mode)
    monkeypatch.setattr("os.geteuid", lambda: folder.stat().st_uid + other_user)
    with socket.create_server(str(folder / "kvfold/tier"), family=socket.AF_UNIX):
        assert location.running_tier() is None
    assert location.address_to_serve() == addresses.DEFAULT_TIER
