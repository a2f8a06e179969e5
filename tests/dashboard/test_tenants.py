"""Tenants and cordoned pods on the dashboard."""

import json

import pytest

from tests.dashboard.test_dashboard import HOSTILE, row
from tests.proxying import COMPLETION, bearer, events, pause_streams, send_and_stay
from tests.router.tenants.teams import A, B, ask, sent, teams
from tests.servers import wait_until
from tests.wire import stored, tokens

NONE = "\N{EN DASH}"
USAGE = {
    "prompt_tokens": 2000,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 500},
}
STREAM = events(b"data: {}\n\n", b"data: %b\n\n" % json.dumps({"usage": USAGE}).encode())


def open_dashboard(page, gateway, width=1280):
    page.open(f"{gateway.url}/#key={gateway.admin_key}", width)
    row(page, "pods")


def test_without_tenants_the_page_has_no_word_of_them(page, gateway):
    gateway.complete([1])
    page.open(gateway.url)
    row(page, "decisions")
    assert "tenant" not in page.texts("main")[0].lower()


def test_the_table_has_each_tenants_limits_and_use(page, stack, start_gateway, a):
    limits = {"weight": 2.5, "max_in_flight": 1, "tokens_per_minute": 50_000}
    gateway, a.reply = start_gateway(a.config, tenants=teams(limits)), STREAM
    ask(gateway, A, stream=True).raise_for_status()
    (served,) = gateway.decisions(1)
    pause_streams(a)
    key = b"authorization: Bearer key-a\r\n"
    send_and_stay(stack, gateway, COMPLETION | {"stream": True}, headers=key)
    wait_until(lambda: a.running)
    assert [ask(gateway, A).status_code for _ in range(2)] == [429, 429]
    gateway.decisions(3)
    open_dashboard(page, gateway)
    *cells, ttft = row(page, "tenants", "2.5")
    assert cells == ["a", "2.5", "50,000 tokens/min", "1 of 1", "3", "2", "2,000", "7", "25%"]
    number, unit = ttft.split()
    assert float(number) / {"ms": 1000, "s": 1}[unit] == pytest.approx(served["ttft_s"], rel=0.01)
    assert row(page, "tenants", "b") == ["b", "1", NONE, "0", "0", "0", "0", "0", NONE, NONE]


def test_a_request_shows_its_tenant_its_alias_and_its_output(page, start_gateway, a):
    tenants = {"search": {"keys": ["key-a"]}, "support": {"keys": ["key-b"]}}
    gateway, a.reply = start_gateway(a.config, tenants=tenants, aliases={"talk": "m"}), STREAM
    ask(gateway, A | {"x-request-id": "first"}, model="talk", stream=True)
    ask(gateway, B | {"x-request-id": "second"}, stream=True)
    gateway.decisions(2)
    open_dashboard(page, gateway)
    assert row(page, "decisions", "second")[1:4] == ["second", "support", "a"]
    page.browser.find_element("id", "search").send_keys("search talk")
    assert page.texts("#decisions button") == ["first"]
    page.click("#decisions button")
    assert page.texts("#request-facts p")[1] == (
        "Its tenant is search. It asked for talk, which was served as m. Its output was 7 tokens."
    )


@pytest.mark.parametrize("width", [1280, 360])
def test_names_stay_text_and_fit_the_window(page, start_gateway, a, width):
    name = HOSTILE + "x" * 60
    gateway = start_gateway(a.config, tenants={name: {"keys": ["key"]}})
    ask(gateway, bearer("key"), model="<b>y</b>")
    gateway.decisions(1)
    open_dashboard(page, gateway, width)
    assert row(page, "tenants")[0] == row(page, "decisions")[2] == name
    assert page.value("tenant.options[0].text") == name
    assert page.value("document.documentElement.scrollWidth") <= width
    page.click("#decisions button")
    assert page.texts("#request-facts p")[1] == f"Its tenant is {name}. It asked for <b>y</b>."
    assert page.value("document.querySelectorAll(':is(main, dialog) :is(img, b)').length") == 0


def test_of_many_tenants_the_busiest_are_listed(page, start_gateway, a):
    gateway = start_gateway(a.config, tenants={f"t{n}": {"keys": [f"k{n}"]} for n in range(203)})
    ask(gateway, bearer("k202"))
    gateway.decisions(1)
    open_dashboard(page, gateway)
    assert page.texts("#tenants td.name")[-2:] == ["t198", "t202"]
    assert page.texts("#tenants p")[0].startswith("And 3 more")


def test_the_box_looks_a_prompt_up_as_the_chosen_tenant(page, start_gateway, a):
    gateway = start_gateway(
        a.config, tenants={"b": {"keys": ["key-b"]}, "r&d": {"keys": ["key-a"]}}
    )
    a.publisher.wait_for_subscriber()
    ask(gateway, A)
    a.tell(gateway, stored([1, 2], tokens(2), cache_salt=sent(a)["cache_salt"]))
    open_dashboard(page, gateway)
    assert page.value("tenant.value") == "b"
    for tenant, hit in (("r&d", 32), ("b", 0), ("r&d", 32), ("", 0)):
        page.browser.find_element("css selector", f"#tenant [value='{tenant}']").click()
        page.look_up("json", " ".join(map(str, tokens(3))))
        wait_until(lambda hit=hit: page.texts("#answer h3") == [f"a hits {hit} tokens"])


def test_a_cordoned_pod_says_so(page, gateway):
    gateway.post("/kv/v1/pods/a/cordon").raise_for_status()
    page.open(gateway.url)
    assert row(page, "pods", "cordoned")[:3] == ["a", "m", "up, cordoned"]
    assert page.texts("#pods tbody")[0].count("cordoned") == 1
