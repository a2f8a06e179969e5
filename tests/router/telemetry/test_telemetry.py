"""Metrics, decisions, history and logs."""

import asyncio
import json
import re
from pathlib import Path

import pytest
import yaml
import zmq
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from kvfold.router.telemetry.decisions import MAX_POINTS, Decision, DecisionLog
from tests.ports import free_ports
from tests.servers import gateway_process, wait_until
from tests.wire import group, offloaded, prompt, removed, stored, tokens

DEPLOY = Path(__file__).parents[3] / "deploy"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"


def samples_of(gateway):
    families = text_string_to_metric_families(gateway.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_events_and_blocks_are_counted_by_pod_and_tier(gateway, a):
    a.tell(gateway, stored([1, 2], tokens(2)), offloaded([1]), removed([2]), removed([9]))
    a.tell(gateway, stored([8], tokens(1), parent=7))
    names = ("received_events", "stored_blocks", "removed_blocks", "orphans", "gaps")
    assert [gateway.metric(f"pod_{name}_total", pod="a") for name in names] == [5, 4, 2, 1, 0]
    assert [gateway.metric("pod_blocks", pod="a", medium=m) for m in ("GPU", "CPU")] == [2, 1]
    assert gateway.metric("pod_history", pod="a", state="complete") == 1
    gateway.delete("/kv/v1/pods/a")
    assert {sample.labels.get("pod") for sample in samples_of(gateway)} == {None, "b"}


def test_a_stream_is_timed_to_its_first_token_and_an_unstreamed_reply_is_not(start_gateway, a):
    gateway = start_gateway(a.config)
    gateway.complete(prompt(1))

    async def stream(request):
        await (reply := web.StreamResponse()).prepare(request)
        await reply.write(b": still here\n\n")
        await asyncio.sleep(0.06)
        await reply.write(b"data: {}\n\n")
        return reply

    a.reply = stream
    gateway.complete(prompt(1), stream=True)
    whole, streamed = gateway.decisions(2)
    assert (whole["ttft_s"], streamed["ttft_s"] > 0.05) == (None, True)
    counts = [gateway.metric(f"{name}_seconds_count") for name in ("ttft", "hold", "routing")]
    assert counts == [1, 2, 2]
    assert gateway.metric("prompt_tokens_total", reported="false") == 34
    points = gateway.get("/kv/v1/history").json()["points"]
    assert [sum(point[key] for point in points) for key in ("requests", "timed_requests")] == [2, 1]


def test_what_clients_send_makes_no_new_series(gateway):
    def send(number):
        headers = {"x-request-id": f"r{number}"}
        for body in ({"model": f"no{number}", "prompt": [1]}, {"prompt": f"text {number}"}):
            gateway.post("/v1/completions", json=body, headers=headers)
        gateway.post("/v1/completions", content=f"junk {number}")
        gateway.get(f"/nowhere/{number}")
        gateway.decisions(3 * number + 3)
        return {(each.name, *each.labels.items()) for each in samples_of(gateway)}

    assert send(0) == send(1) == send(2)
    assert gateway.metric("requests_total", model="", status="404", reason="refused") == 3
    assert gateway.metric("fallbacks_total", reason="no_tokenizer") == 3


def test_a_pods_name_stays_text_in_a_label(start_gateway, a):
    name = 'a"} 1 \\ {{x}}'
    assert start_gateway(a.config | {"name": name}).metric("pod_healthy", pod=name) == 1


def test_a_hit_on_a_pod_that_is_down_was_not_available(gateway, a):
    a.cache(gateway, 3)
    a.stop()
    assert gateway.complete(prompt(3)) == ("b", 0)
    assert gateway.decisions(1)[0]["available_tokens"] == 0


@pytest.mark.parametrize(
    ("given", "is_kept"), [("mine-1", True), ("a b", False), ("x" * 129, False)]
)
def test_a_request_has_an_id_and_its_traceparent_passes_through(start_gateway, a, given, is_kept):
    gateway, headers = start_gateway(a.config), {"x-request-id": given, "traceparent": TRACEPARENT}
    replies = [
        gateway.post("/v1/completions", json={"model": model, "prompt": [1]}, headers=headers)
        for model in "mx"
    ]
    ids = [reply.headers["x-kvfold-request-id"] for reply in replies]
    assert [(d["id"], d["trace_id"]) for d in gateway.decisions(2)] == [(i, TRACE) for i in ids]
    assert (ids[0] == given) == is_kept
    assert {key: a.requests[0][0].headers[key] for key in headers} == headers


@pytest.mark.parametrize("style", ["text", "json"])
def test_the_log_has_a_line_a_request_and_no_prompt_or_salt(a, tmp_path, style):
    log, flags = tmp_path / "log", ["--pod", a.url, "--log-requests", "--log-format", style]
    a.pages["/v1/models"] = {"data": [{"id": "m\nforged"}]}
    with gateway_process(log, *flags) as (gateway, _):
        for body in ({"prompt": "hush"}, {"prompt": [31337] * 40}, {"prompt": {"hush": 1}}):
            body |= {"cache_salt": "hush"}
            gateway.post("/v1/completions", json=body, headers={"x-request-id": "r1"})
        wait_until(lambda: log.read_text().count("request_id") == 3)
        shown = log.read_text() + json.dumps(gateway.decisions(3)) + gateway.get("/metrics").text
    assert not re.search("hush|31337, ?31337|^forged", shown, re.MULTILINE)
    if style == "json":
        last = [json.loads(line) for line in log.read_text().splitlines()][-1]
        assert (last["request_id"], last["status"], last["model"]) == ("r1", 200, "m\nforged")
    else:
        assert ' INFO request request_id="r1" status=200 ' in log.read_text()


def test_blocks_shows_what_each_group_holds_even_with_no_hit(gateway, a):
    full, mamba = group(0), group(1, "mamba")
    stores = stored([1, 2, 3, 4], tokens(4), **full), stored([4], tokens(4), **mamba)
    a.tell(gateway, *stores, removed([2], group_idx=0))
    first, second = gateway.post("/kv/v1/score?blocks=true", json={"tokens": prompt(5)}).json()[
        "blocks"
    ]
    assert (first["pod"], first["hit_tokens"], first["ended_by_group"]) == ("a", 0, 1)
    assert [(g["kind"], g["runs"]) for g in first["groups"]] == [
        ("full_attention", [[0, 16], [32, 64]]),
        ("mamba", [[48, 64]]),
    ]
    assert second["groups"] == []


def test_the_dashboards_files_and_metrics_need_no_key_but_its_data_does(start_gateway):
    gateway = start_gateway(admin_key="k")
    paths = ["/", "/dashboard/main.js", "/metrics", "/kv/v1/decisions", "/kv/v1/history"]
    assert [gateway.get(path).status_code for path in paths] == [200, 200, 200, 401, 401]
    assert gateway.get("/dashboard/..%2Fapp.py").status_code == 404


@pytest.mark.parametrize("keeps_all", [True, False])
def test_history_is_bounded(keeps_all):
    activity = DecisionLog(1, keeps_all=keeps_all)
    for second in range(5000):
        activity.add_served(Decision("", second, prompt_tokens=2), second)
    points = activity.history(5000)["points"]
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS
    assert sum(p["prompt_tokens"] for p in points) == 2 * (5000 if keeps_all else MAX_POINTS)


def test_the_grafana_dashboard_and_the_alerts_use_real_names(start_gateway, a, bind, tmp_path):
    gateway = start_gateway(
        a.config | {"tier": bind(zmq.PUB)[1]},
        record=tmp_path / "log",
        state_dir=tmp_path / "state",
        valkey=f"redis://127.0.0.1:{free_ports(1)[0]}",
    )
    gateway.complete(prompt(1))
    gateway.decisions(1)
    samples = samples_of(gateway)
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    (alerts,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    queries = [each["expr"] for each in alerts["rules"] + [t for p in panels for t in p["targets"]]]
    assert len(queries) > 20
    for query in queries:
        used = re.findall(r"(kvfold_\w+)(?:\{(.*?)\})?", query)
        assert used, query
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, selector in used:
            labels = {pair for s in samples if s.name == name for pair in s.labels.items()}
            assert any(s.name == name for s in samples), name
            assert set(re.findall(r'(\w+)!?="(\w+)"', selector)) <= labels, query
            assert {*re.findall(r"(\w+)=~", selector), *grouped} <= {"instance", *dict(labels)}


@pytest.mark.parametrize("exists", [True, False])
def test_the_folder_for_vllms_metrics_is_left_alone(a, tmp_path, monkeypatch, exists):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(folder := tmp_path / "vllm"))
    if exists:
        folder.mkdir()
    with gateway_process(tmp_path / "log", "--pod", a.url) as (gateway, _):
        gateway.complete([1, 2, 3])
        wait_until(lambda: gateway.metric("routing_seconds_count") == 1)
    assert not list(folder.glob("*"))
