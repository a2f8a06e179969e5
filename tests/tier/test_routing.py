"""A real gateway, following a real tier."""

import pytest

from kvfold.config import PodConfig
from kvfold.decoder.log import read_log
from kvfold.replay.log.player import Player
from tests.servers import wait_until
from tests.tier.rig import namespace, text
from tests.wire import stored


@pytest.fixture
def tier(start_tier):
    return start_tier()


def using(tier, pod, /, **fields):
    return pod.config | {"tier": tier.events, "tier_replay": tier.replay} | fields


def test_the_pods_that_name_a_tier_get_its_hits_at_the_cpu_weight(
    tier, start_engine, start_gateway, start_pod, a, b
):
    engine, prompt, other, mute = start_engine(tier), text(1), start_pod("other"), start_pod("mute")
    assert engine.store(prompt, 0, 2)  # before the gateway starts
    del mute.pages["/kv_event_sources"]
    anywhere = tier.events.replace("127.0.0.1", "*")
    gateway = start_gateway(
        *(using(tier, a), b.config, using(tier, other, model="n")),
        using(tier, mute, tier=anywhere),
    )
    assert engine.store(prompt, 2)
    wait_until(lambda: gateway.hits(prompt.tokens) == {"a": 128, "mute": 128})
    assert gateway.hits(prompt.tokens[:128]) == {"a": 96, "mute": 96}
    assert (
        gateway.hits(prompt.tokens, model="n") == gateway.hits(prompt.tokens, cache_salt="s") == {}
    )
    assert (gateway.pod("a")["tier"]["blocks"], gateway.pod("b")["tier"]) == (12, None)
    assert gateway.pod("a")["tier"]["history"] == "complete"

    a.tell(gateway, stored([1, 2, 3], prompt.tokens[:48]))
    best = gateway.score(prompt.tokens)["pods"][0]
    assert (best["pod"], best["by_medium"]) == ("a", {"GPU": 48, "CPU": 80})
    assert best["score"] == pytest.approx(48 + 0.8 * 80)
    assert gateway.complete(prompt.tokens) == ("a", 128)

    longer = text(1, chunks=5).tokens
    a.tell(gateway, stored(range(4, 10), longer[48:144], parent=3))
    assert gateway.score(longer)["pods"][0]["by_medium"] == {"GPU": 144}


def test_two_namespaces_of_one_model_get_no_credit_and_the_pod_says_why(
    tier, start_engine, start_gateway, a
):
    gateway, prompt = start_gateway(using(tier, a)), text(1)
    assert start_engine(tier).store(prompt)
    wait_until(lambda: gateway.hits(prompt.tokens))
    rival = start_engine(tier, namespace(identity="other weights"))
    assert "2 namespaces for the model 'm'" in wait_until(lambda: gateway.pod("a")["problem"])
    assert gateway.hits(prompt.tokens) == {}
    rival.close()
    wait_until(lambda: gateway.hits(prompt.tokens) == {"a": 128})
    assert gateway.pod("a")["problem"] is None


def test_a_dead_tier_gets_no_credit_and_its_successor_only_for_its_own(
    tier, start_engine, start_gateway, a
):
    gateway, engine = start_gateway(using(tier, a)), start_engine(tier, timeout_s=2)
    assert engine.store(text(1))
    wait_until(lambda: gateway.hits(text(1).tokens))
    tier.kill()
    wait_until(lambda: not gateway.hits(text(1).tokens))
    tier.start()
    wait_until(lambda: engine.store(text(2)))
    wait_until(lambda: gateway.hits(text(2).tokens) == {"a": 128})
    assert gateway.hits(text(1).tokens) == {}


def test_pods_join_and_leave_a_tier_and_snapshots_leave_it_out(
    tier, start_engine, run_gateway, a, b, tmp_path, caplog
):
    prompt = text(1)
    assert start_engine(tier).store(prompt)
    with run_gateway(using(tier, a), state_dir=tmp_path) as gateway:
        assert gateway.post("/kv/v1/pods", json=using(tier, b)).status_code == 201
        wait_until(lambda: gateway.hits(prompt.tokens) == {"a": 128, "b": 128})
        gateway.delete("/kv/v1/pods/a")
        assert gateway.hits(prompt.tokens) == {"b": 128}
        gateway.delete("/kv/v1/pods/b")
        gateway.post("/kv/v1/pods", json=using(tier, a))
        wait_until(
            lambda: gateway.pod("a")["healthy"] and gateway.hits(prompt.tokens) == {"a": 128}
        )
    assert (tmp_path / "index.snapshot").exists()
    assert "cannot write" not in caplog.text


def test_a_pods_endpoint_given_as_a_tier_is_named_and_credits_nothing(start_gateway, a, b, caplog):
    gateway = start_gateway(a.config | {"tier": b.publisher.events})
    b.publisher.wait_for_subscriber()
    b.publish(stored([1, 2], text(1).tokens[:32]))
    wait_until(lambda: "is not a tier's; is it a pod's endpoint?" in caplog.text)
    assert gateway.hits(text(1).tokens) == {}


def test_a_dead_tier_shows_in_the_log_the_metrics_and_problem(
    start_gateway, tier, a, b, caplog, monkeypatch
):
    gateway = start_gateway(*(pod.config | {"tier": tier.events} for pod in (a, b)))
    wait_until(lambda: gateway.metric("pod_tier_subscribed") == 2)
    monkeypatch.setattr("kvfold.indexer.service.followed.TIER_DOWN_S", 0)
    tier.kill()
    wait_until(lambda: all("does not answer" in (pod["problem"] or "") for pod in gateway.pods()))
    assert (gateway.metric("pod_tier_subscribed"), caplog.text.count("does not answer")) == (0, 1)
    tier.start()
    wait_until(lambda: not any(pod["problem"] for pod in gateway.pods()))


def test_a_tiers_replay_needs_its_events():
    with pytest.raises(ValueError, match="`tier_replay` needs `tier`"):
        PodConfig(url="pod-a:8000", tier_replay="node:5601")


def test_a_tier_is_recorded_and_each_rotated_file_replays_its_hits(
    tier, start_engine, run_gateway, a, b, tmp_path
):
    engine, prompt, live, folder = start_engine(tier), text(1), [], tmp_path / "logs"
    folder.mkdir()
    with run_gateway(using(tier, a), b.config, record=folder / "l", record_max_bytes=1) as gateway:
        assert engine.store(prompt)
        wait_until(lambda: (gateway.pod("a")["tier"] or {}).get("blocks") == 12)
        before = len(list(folder.iterdir()))
        live.append(gateway.score(prompt.tokens))
        wait_until(lambda: len(list(folder.iterdir())) > before)
        live.append(gateway.score(prompt.tokens))
        mapped = gateway.post("/kv/v1/score?blocks=true", json={"tokens": prompt.tokens}).json()
        tier.kill()
        wait_until(lambda: not gateway.pod("a")["tier"]["subscribed"])
        assert "its tier" in gateway.pod("a")["problem"]
        a.tell(gateway)  # so that the subscriber has gone on
        live.append(gateway.score(prompt.tokens))
    assert {group["medium"] for group in mapped["blocks"][0]["groups"]} == {"CPU"}
    assert [reply["pods"][0]["hit_tokens"] for reply in live] == [128, 128, 0]
    files = [*sorted(folder.glob("l.*")), folder / "l"]
    replies = [reply["pods"] for file in files for reply in Player().play(read_log(file))]
    assert replies == [live[i]["pods"] for i in (0, 1, 1, 2)]
