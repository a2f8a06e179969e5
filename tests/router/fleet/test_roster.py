"""Posted pods and cordons, across a restart of the gateway."""

import shutil

import pytest

from kvfold.config import ConfigError
from tests.field.test_discovery_and_replicas import described
from tests.proxying import need_key, refusal
from tests.samples import DATA
from tests.servers import wait_until

V1 = DATA / "rosters/v1.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pods.json"


def cordons(gateway):
    return {pod["name"]: pod["cordoned"] for pod in gateway.pods()}


def test_a_state_folder_keeps_them_from_the_moment_of_the_reply(run_gateway, a, b, file, tmp_path):
    need_key(b, "its own")
    (crashed := tmp_path / "crashed").mkdir()
    with run_gateway(a.config, state_dir=tmp_path) as gateway:
        assert not file.exists()
        gateway.post("/kv/v1/pods", json=b.config | {"api_key": "its own"})
        gateway.post("/kv/v1/pods", json=a.config | {"name": "gone"})
        for name in ("a", "gone"):
            gateway.post(f"/kv/v1/pods/{name}/cordon")
        gateway.delete("/kv/v1/pods/gone")
        assert refusal(gateway.post("/kv/v1/pods", json=a.config)) == 409
        shutil.copy(file, crashed)
    assert file.stat().st_mode & 0o777 == 0o600
    with run_gateway(a.config, state_dir=crashed) as gateway:
        assert cordons(gateway) == {"a": True, "b": False}
        assert (gateway.pod("b")["healthy"], gateway.pod("b")["model"]) == (True, "m")
    with run_gateway(a.config) as gateway:
        assert cordons(gateway) == {"a": False}


def test_a_posted_pod_gets_its_index_back(run_gateway, start_pod, tmp_path):
    pod = start_pod("a", buffer_steps=2)
    with run_gateway(state_dir=tmp_path) as gateway:
        gateway.post("/kv/v1/pods", json=pod.config)
        pod.cache(gateway, 3)
        for _ in range(3):  # until the replay buffer no longer has it
            last = pod.tell(gateway)["last_seq"]
    with run_gateway(state_dir=tmp_path) as gateway:
        assert gateway.caught_up("a", last)["blocks"] == {"GPU": 3}


def test_the_settings_take_a_posted_pods_name_for_good(run_gateway, a, b, tmp_path):
    with run_gateway(state_dir=tmp_path) as gateway:
        gateway.post("/kv/v1/pods", json=a.config)
    with run_gateway(b.config | {"name": "a"}, state_dir=tmp_path) as gateway:
        assert gateway.pod("a")["url"] == b.url
    with run_gateway(state_dir=tmp_path) as gateway:
        assert gateway.pods() == []


def test_version_1_opens_and_a_cordon_waits_for_its_pod(start_gateway, a, b, file, tmp_path):
    """`b` plays Kubernetes' API server."""
    shutil.copy(V1, file)
    listed = b.pages["/api/v1/namespaces/n/pods"] = {"metadata": {}, "items": []}
    kubernetes = {"k8s_selector": "app=vllm", "k8s_namespace": "n", "k8s_api_url": b.url}
    gateway = start_gateway(state_dir=tmp_path, **kubernetes)
    assert (cordons(gateway), gateway.pod("watched")["role"]) == ({"watched": True}, "decode")
    a.name = "away"
    listed["items"].append(described(a))
    wait_until(lambda: len(gateway.pods()) == 2, 30)
    assert cordons(gateway) == {"watched": True, "away": True}
    listed["items"].clear()
    wait_until(lambda: len(gateway.pods()) == 1, 30)
    assert gateway.post("/kv/v1/pods/away/uncordon").json() == {"pods": []}
    assert "away" not in file.read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [("]\n}", ""), ('"version": 1', '"version": 2'), ("decode", "odd"), ("cordoned", "other")],
)
def test_a_damaged_file_stops_the_start_and_is_left_as_it_is(start_gateway, file, old, new):
    file.write_text(text := V1.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=r"pods\.json is damaged or of a later version") as raised:
        start_gateway(state_dir=file.parent)
    assert (file.read_text(), "secret" in str(raised.value)) == (text, False)


def test_a_change_that_cannot_be_saved_is_not_made(start_gateway, a, b, file):
    gateway = start_gateway(a.config, state_dir=file.parent)
    file.mkdir()
    assert refusal(gateway.post("/kv/v1/pods", json=b.config)) == 507
    assert refusal(gateway.post("/kv/v1/pods/a/cordon")) == 507
    assert cordons(gateway) == {"a": False}
    file.rmdir()
    assert gateway.post("/kv/v1/pods", json=b.config).status_code == 201
