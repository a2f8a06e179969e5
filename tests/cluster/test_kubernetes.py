"""Discovery and the chart, with a real kube-apiserver and etcd."""

import asyncio
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from kvfold.config import Settings
from kvfold.router.discovery import kubernetes
from tests.cluster.parts import DEPLOY, Kubernetes
from tests.scripted import port_of
from tests.servers import wait_until
from tests.wire import prompt

pytestmark = pytest.mark.timeout(400)

NUMBERS = itertools.count()
CHART = DEPLOY / "chart"
DISK_AND_PULLS = (
    "tier.enabled=true,tier.disk.hostPath=/mnt/kv,tier.disk.size=1Gi,tier.disk.writesPerDay=2Gi,"
    "tier.pull.enabled=true,tier.pull.peers={192.0.2.0/24,2001:db8::/64}"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("k8s")) as cluster:
        cluster.admins, cluster.watched = cluster.api_server(), cluster.api_server()
        yield cluster


class Namespace:
    """With the chart installed, so that kvfold has only the rights that the chart gives it."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{next(NUMBERS)}"
        self._client, self._path = cluster.admins.client, f"/api/v1/namespaces/{self.name}"
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        body = {"metadata": {"name": self.name, "labels": labels}}
        self._client.post("/api/v1/namespaces", json=body).raise_for_status()
        self.call("POST", "serviceaccounts", {"metadata": {"name": "default"}})
        self.succeed("helm", "install", "kvfold", CHART)

    def run(self, name, *arguments, **options):
        return self.cluster.command(
            self.cluster.admins, name, "-n", self.name, *arguments, **options
        )

    def succeed(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, method, path, body=None):
        kind = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        reply = self._client.request(method, f"{self._path}/{path}", json=body, headers=kind)
        assert reply.is_success, reply.text
        return reply.json()

    def token(self):
        return self.call("POST", "serviceaccounts/kvfold/token", {"spec": {}})["status"]["token"]

    def add(self, name, pod, *, ready=True, app="vllm", **annotations):
        said = {"port": port_of(pod.url), **annotations}
        metadata = {
            "name": name,
            "labels": {"app": app},
            "annotations": {f"kvfold/{k.replace('_', '-')}": str(v) for k, v in said.items()},
        }
        spec = {"nodeName": "node", "containers": [{"name": "vllm", "image": "vllm"}]}
        self.call("POST", "pods", {"metadata": metadata, "spec": spec})
        self.set_status(name, ready, phase="Running", podIP="127.0.0.1", hostIP="127.0.0.1")

    def set_status(self, name, ready, **fields):
        conditions = [{"type": "Ready", "status": str(ready)}]
        self.call("PATCH", f"pods/{name}/status", {"status": {"conditions": conditions, **fields}})

    def delete(self, name, seconds=0):
        self.call("DELETE", f"pods/{name}?gracePeriodSeconds={seconds}")


@pytest.fixture
def space(cluster):
    return Namespace(cluster)


@pytest.fixture
def discover(cluster, space, start_gateway, tmp_path):
    def discover():
        (tmp_path / "token").write_text(space.token())
        gateway = start_gateway(
            k8s_selector="app=vllm",
            k8s_namespace=space.name,
            k8s_api_url=cluster.watched.url,
            k8s_token_file=tmp_path / "token",
            k8s_ca_file=cluster.ca_file,
        )
        wait_until(lambda: not status_of(gateway)["problem"], 30)
        return gateway

    return discover


def status_of(gateway):
    return gateway.get("/kv/v1/status").json()["kubernetes"]


def becomes(gateway, **healthy):
    wait_until(lambda: {pod["name"]: pod["healthy"] for pod in gateway.pods()} == healthy, 60)


def test_ready_pods_with_the_label_join_as_they_are_annotated(space, discover, a, b, monkeypatch):
    monkeypatch.setattr(kubernetes, "PAGE_PODS", 1)
    space.add("listed", a, role="decode", events_port=port_of(a.publisher.events))
    space.add("starting", b, ready=False)
    space.add("other", b, app="web")
    space.add("odd", b, role="both ways")
    gateway = discover()
    becomes(gateway, listed=True)
    assert gateway.pod("listed")["role"] == "decode"
    assert "role" in status_of(gateway)["refused"]["odd"]
    space.set_status("starting", True)
    becomes(gateway, listed=True, starting=True)
    b.name = "starting"
    b.cache(gateway, 3)
    assert gateway.complete(prompt(3)) == ("starting", 48)


@pytest.mark.parametrize("change", ["unready", "terminating", "failed", "relabelled"])
def test_a_pod_on_its_way_out_gets_nothing_new_and_finishes_the_rest(space, discover, a, b, change):
    gateway, may_answer = discover(), asyncio.Event()
    for pod in (a, b):
        space.add(pod.name, pod)
    becomes(gateway, a=True, b=True)
    a.cache(gateway, 3)

    async def slowly(request):
        await may_answer.wait()
        return await a.say_ok(request)

    a.reply = slowly
    with ThreadPoolExecutor() as pool:
        open_request = pool.submit(gateway.complete, prompt(3))
        try:
            wait_until(lambda: a.running)
            {
                "unready": lambda: space.set_status("a", False),
                "terminating": lambda: space.delete("a", 300),
                "failed": lambda: space.set_status("a", False, phase="Failed"),
                "relabelled": lambda: space.succeed("kubectl", "label", "pod", "a", "app-"),
            }[change]()
            becomes(gateway, b=True, **({"a": False} if change == "unready" else {}))
            assert gateway.complete(prompt(3)) == ("b", 0)
        finally:
            a.call_soon(may_answer.set)
    assert open_request.result() == ("a", 48)
    if change == "unready":
        assert "not ready" in gateway.pod("a")["problem"]
        space.set_status("a", True)
        becomes(gateway, a=True, b=True)
        assert gateway.complete(prompt(3)) == ("a", 48)


def test_what_happened_while_the_api_server_was_down_is_caught_up(
    cluster, space, discover, start_pod
):
    pods = {name: start_pod(name) for name in ("gone", "kept", "reborn", "new")}
    for name in ("gone", "kept", "reborn"):
        space.add(name, pods[name], events_port=port_of(pods[name].publisher.events))
    gateway = discover()
    becomes(gateway, gone=True, kept=True, reborn=True)
    for name in ("gone", "kept", "reborn"):
        wait_until(lambda: gateway.pod(name)["subscribed"])  # noqa: B023
        pods[name].publisher.wait_for_subscriber()
        pods[name].cache(gateway, 3)

    cluster.watched.kill()
    try:
        wait_until(lambda: status_of(gateway)["problem"])
        space.delete("gone")
        space.delete("reborn")  # the same name and address, but another pod
        space.add("reborn", pods["reborn"], events_port=port_of(pods["reborn"].publisher.events))
        space.add("new", pods["new"])
        assert gateway.metric("connected", part="kubernetes") == 0
        assert gateway.complete(prompt(3))[1] == 48
    finally:
        cluster.watched.start()
    becomes(gateway, kept=True, reborn=True, new=True)
    pods["gone"].publish()
    assert gateway.hits(prompt(3)) == {"kept": 48}
    assert "gone" not in [pod["name"] for pod in gateway.pods()]


def test_a_watch_that_falls_silent_is_given_up(cluster, space, discover, a, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_S", 2)
    monkeypatch.setattr(kubernetes, "GRACE_S", 1)
    space.add("a", a)
    gateway = discover()
    becomes(gateway, a=True)
    cluster.watched.process.send_signal(signal.SIGSTOP)
    try:
        space.delete("a")
        wait_until(lambda: status_of(gateway)["problem"], 60)
    finally:
        cluster.watched.process.send_signal(signal.SIGCONT)
    becomes(gateway)


def test_a_replaced_token_is_read(space, discover, a, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_S", 1)
    gateway = discover()
    (tmp_path / "token").write_text("expired")
    wait_until(lambda: "401" in (status_of(gateway)["problem"] or ""), 30)
    space.add("a", a)
    (tmp_path / "token").write_text(space.token())
    becomes(gateway, a=True)


@pytest.mark.parametrize(
    ("values", "is_restricted"),
    [
        ("replicas=2", True),
        ("replicas=1,picker.enabled=true,eventsListen.enabled=true,state.persistent=true", True),
        ("adminKey.existingSecret=mine,env[0].name=A,env[0].value=b,settings.drain_s=99", True),
        ("picker.enabled=true,secrets={keys,picker.tls},settings.picker_tls_cert=/secrets/x", True),
        ("tier.enabled=true,serviceMonitor.enabled=true", False),
        (DISK_AND_PULLS, False),
    ],
)
def test_the_chart_passes_a_server_side_dry_run(space, values, is_restricted):
    if "serviceMonitor" in values:
        define(space, "ServiceMonitor", "monitoring.coreos.com", "v1")
    made = space.succeed("helm", "template", "dry", CHART, "--set", values)
    apply = "kubectl", "apply", "--dry-run=server", "-f", "-"
    space.succeed(*apply, input=made)
    assert (space.run(*apply, "--warnings-as-errors", input=made).returncode == 0) == is_restricted
    (config,) = (each for each in yaml.safe_load_all(made) if each and each["kind"] == "ConfigMap")
    assert Settings(**yaml.safe_load(config["data"]["kvfold.yaml"])).k8s_namespace == space.name


def test_the_chart_lets_only_the_tiers_reach_the_ports_of_pulls(space):
    def made(values):
        text = space.succeed("helm", "template", "kvfold", CHART, "--set", values)
        return {each["kind"]: each for each in yaml.safe_load_all(text) if each}

    assert "NetworkPolicy" not in made("tier.enabled=true")
    objects = made(DISK_AND_PULLS)
    policy, pod = objects["NetworkPolicy"]["spec"], objects["DaemonSet"]["spec"]["template"]
    (container,), tiers = pod["spec"]["containers"], {"matchLabels": pod["metadata"]["labels"]}
    assert "hostNetwork" not in pod["spec"]
    assert [port["hostPort"] for port in container["ports"] if "hostPort" in port] == [5600, 5601]
    assert policy == {
        "podSelector": tiers,
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {"from": [{"podSelector": tiers}]},
            {"ports": [{"port": port} for port in (5600, 5601, 5602)]},
        ],
        "egress": [{"to": [{"podSelector": tiers}]}],
    }
    assert {"--disk-size=1Gi", "--pull-peers=192.0.2.0/24,2001:db8::/64"} < set(container["args"])
    narrowed = made(f"{DISK_AND_PULLS},tier.pull.ingressFrom[0].ipBlock.cidr=192.0.2.0/28")
    only = policy["ingress"][1] | {"from": [{"ipBlock": {"cidr": "192.0.2.0/28"}}]}
    assert narrowed["NetworkPolicy"]["spec"]["ingress"] == [policy["ingress"][0], only]
    for values in ("tier.pull.enabled=true", "tier.disk.hostPath=/mnt"):
        refused = space.run("helm", "template", CHART, "--set", f"tier.enabled=true,{values}")
        assert "is needed" in refused.stderr


def test_the_chart_scales_the_pods_by_their_backlog_only_if_asked(space):
    define(space, "ScaledObject", "keda.sh", "v1alpha1")
    assert "ScaledObject" not in space.succeed("helm", "template", "kvfold", CHART)
    values = {"enabled": "true", "name": "vllm", "model": "org/m", "prometheus": "http://p:9090"}

    def upgrade(**changes):
        flags = (f"--set=autoscaling.{key}={value}" for key, value in (values | changes).items())
        return space.run("helm", "upgrade", "kvfold", CHART, *flags)

    assert "autoscaling.model is needed" in upgrade(model="").stderr
    assert "at least 1" in upgrade(minReplicas=0).stderr
    assert upgrade().returncode == 0
    spec = yaml.safe_load(space.succeed("kubectl", "get", "scaledobject/kvfold", "-oyaml"))["spec"]
    labels = f'namespace="{space.name}",service="kvfold",model="org/m"'
    assert spec["scaleTargetRef"] == {"kind": "Deployment", "name": "vllm"}
    assert spec["triggers"][0]["metadata"] == {
        "serverAddress": "http://p:9090",
        "query": f"sum(avg_over_time(kvfold_backlog_seconds{{{labels}}}[1m]))",
        "threshold": "2",
        "ignoreNullValues": "false",
    }


def test_the_chart_gives_few_rights_and_keeps_its_admin_key(space):
    account = f"--as=system:serviceaccount:{space.name}:kvfold"
    asked = ("watch pods", "get pods", "delete pods", "list secrets")
    may = [
        space.run("kubectl", "auth", "can-i", *each.split(), account).returncode for each in asked
    ]
    assert may == [0, 1, 1, 1]
    key = space.call("GET", "secrets/kvfold")["data"]
    space.succeed("helm", "upgrade", "kvfold", CHART, "--set", "replicas=3")
    assert space.call("GET", "secrets/kvfold")["data"] == key


def define(space, kind, group, version):
    """Only its name: the schema that its operator gives it is not checked."""
    plural, schema = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [served | {"schema": {"openAPIV3Schema": {"type": "object", **schema}}}],
        },
    }
    space.succeed("kubectl", "apply", "-f", "-", input=yaml.safe_dump(definition))
    wait_until(lambda: space.run("kubectl", "get", plural).returncode == 0, 60)
