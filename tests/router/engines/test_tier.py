import time

import pytest

from kvfold.config.addresses import Endpoints
from kvfold.router.engines.tier import ForeignTier, reported_rates, reported_tier, tier_samples

OWN = [None, Endpoints("tcp://10.0.0.5:40001")]


def page(host, events="5600.0", replay="5601.0"):
    lines = [
        f'vllm:kvfold_tier_port{{host="{host}",socket="{socket}"}} {port}\n'
        for socket, port in {"events": events, "replay": replay}.items()
    ]
    return "".join(lines).encode()


@pytest.mark.parametrize(
    ("host", "url", "node", "reached"),
    [
        ("0.0.0.0", "http://pod:8000", None, "pod"),
        ("0.0.0.0", "http://pod:8000", "10.9.9.9", "10.9.9.9"),
        ("::", "http://[fd00::1]:8000", None, "[fd00::1]"),
        ("10.0.0.5", "http://pod:8000", "10.9.9.9", "10.0.0.5"),
        ("10.9.9.9", "http://pod:8000", "10.9.9.9", "10.9.9.9"),
        ("127.0.0.1", "http://localhost:8000", None, "127.0.0.1"),
    ],
)
def test_a_tier_is_on_a_host_of_the_pod(host, url, node, reached):
    expected = f"tcp://{reached}:5600", f"tcp://{reached}:5601"
    assert reported_tier(tier_samples(page(host)), url, OWN, node) == expected


@pytest.mark.parametrize("host", ["10.0.0.6", "127.0.0.1", "other.example"])
def test_any_other_host_is_refused(host):
    with pytest.raises(ForeignTier, match=host):
        reported_tier(tier_samples(page(host)), "http://pod:8000", OWN, "10.9.9.9")


@pytest.mark.parametrize("port", ["0.0", "65536.0", "-1.0", "5600.5", "NaN", "1e+06", ""])
def test_what_is_no_port_names_no_tier(port):
    assert reported_tier(tier_samples(page("0.0.0.0", events=port)), "http://pod:8000", OWN) is None


def test_an_earlier_tier_s_samples_are_passed_over_and_replay_may_be_missing():
    both = page("10.0.0.5", replay="0.0") + page("10.0.0.6", "0.0", "0.0")
    assert reported_tier(tier_samples(both), "http://pod:8000", OWN) == (
        "tcp://10.0.0.5:5600",
        None,
    )


@pytest.mark.parametrize(
    "huge",
    [b"vllm:kvfold_tier_port{%b} 1\n" % (b"a" * 40_000), page("0.0.0.0", events="0.0") * 200_000],
    ids=["a long label", "many samples"],
)
def test_a_huge_page_does_not_stall_the_gateway(huge):
    start = time.thread_time()
    assert reported_tier(tier_samples(huge), "http://pod:8000", OWN) is None
    assert time.thread_time() - start < 0.2


def rates_page(host="10.1.2.3", rate="2.5e+06"):
    lines = [
        f'vllm:kvfold_tier_port{{host="{host}",socket="pull"}} 5700.0',
        f'vllm:kvfold_tier_tokens_per_second{{medium="CPU",tier_namespace="ab"}} {rate}',
        'vllm:kvfold_tier_tokens_per_second{medium="STORAGE",tier_namespace="ab"} 900.5',
        'vllm:kvfold_tier_queue_seconds{medium="STORAGE",tier_namespace="ab"} 1e-05',
    ]
    return tier_samples(page("0.0.0.0") + "\n".join(lines).encode())


@pytest.mark.parametrize(("host", "address"), [("10.1.2.3", "10.1.2.3"), ("fd00::9", "[fd00::9]")])
def test_rates_and_a_port_for_pulls_on_any_host(host, address):
    rates = {"CPU": (2.5e6, 0.0), "STORAGE": (900.5, 1e-5)}
    samples, url = rates_page(host), "http://pod:8000"
    assert reported_rates(samples) == (rates, "ab", f"{address}:5700")
    assert reported_tier(samples, url, OWN) == ("tcp://pod:5600", "tcp://pod:5601")


@pytest.mark.parametrize("rate", ["0.0", "1e-320", "1e+999", "NaN", "+Inf", "-5.0"])
def test_what_is_no_rate_counts_as_not_measured(rate):
    assert list(reported_rates(rates_page(rate=rate)).by_medium) == ["STORAGE"]
