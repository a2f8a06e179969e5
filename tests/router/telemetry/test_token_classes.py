"""The four classes of prompt tokens, in a live gateway's decisions, history and metrics."""

from kvfold.router.telemetry.token_classes import TokenClasses
from tests.proxying import answer, complete, gauges
from tests.servers import wait_until
from tests.wire import prompt, tokens


def sums_of(gateway, *keys):
    points = gateway.get("/kv/v1/history").json()["points"]
    return [sum(point[key] for point in points) for key in keys]


def test_each_class_gets_its_tokens_and_they_sum_to_the_prompts(gateway, a, b):
    gateway.complete(prompt(6))
    a.cache(gateway, 4)
    b.cache(gateway, 1)
    b.report(16)
    a.pages["/metrics"] = gauges(running=200, waiting=200)
    wait_until(lambda: gateway.score(prompt(8))["best"] == "b")
    assert gateway.complete(prompt(8)) == ("b", 16)

    first, second = (TokenClasses(**each["token_classes"]) for each in gateway.decisions(2))
    assert first == TokenClasses(first_sight=97)
    assert second == TokenClasses(hit=16, elsewhere=48, evicted=32, first_sight=33)
    both, names = [16, 97 + 33, 48, 32], TokenClasses._fields
    assert sums_of(gateway, *(f"{name}_tokens" for name in names)) == both
    assert [gateway.metric("classified_tokens_total", **{"class": name}) for name in names] == both
    assert sum(both) == gateway.metric("prompt_tokens_total") == 97 + 129


def test_the_engines_count_overrules_the_prediction(start_gateway, a):
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    gateway.complete(prompt(3))
    a.report(16)
    gateway.complete(prompt(3))
    predicted, reported = (each["token_classes"] for each in gateway.decisions(2))
    assert (predicted["hit"], reported["hit"], reported["evicted"]) == (48, 16, 32)
    assert sums_of(gateway, "classified_requests", "unreported_requests") == [2, 1]


def test_another_salt_is_a_first_sight(gateway):
    for salt in ("x", "y", "x"):
        gateway.complete(tokens(3), cache_salt=salt)
    classes = [each["token_classes"] for each in gateway.decisions(3)]
    assert [(each["first_sight"], each["evicted"]) for each in classes] == [
        (48, 0),
        (48, 0),
        (16, 32),
    ]


def test_unknown_tokens_and_failures_are_in_no_class(start_gateway, a):
    gateway = start_gateway(a.config)
    a.report(2)
    gateway.complete("text")  # there is no tokenizer
    a.reply = answer(500)
    complete(gateway)
    complete(gateway, model="unknown")
    assert gateway.decisions(3)[0]["token_classes"] is None
    assert gateway.metric("classified_tokens_total") == 0
    assert sums_of(gateway, "requests", "classified_requests") == [1, 0]
    assert sums_of(gateway, "failed_requests", "rejected_requests") == [1, 1]
    assert sums_of(gateway, "unclassified_reported_tokens", "unclassified_delivered_tokens") == [
        4,
        2,
    ]
