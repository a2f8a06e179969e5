"""The dashboard in headless Chromium, before a real gateway."""

import json

import pytest
from selenium.webdriver import Keys

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.proxying import answer, complete, gauges, pause_streams, send_and_stay
from tests.samples import HYBRID, queries_in
from tests.servers import gateway_process, wait_until
from tests.wire import group, offloaded, prompt, stored, tokens

HOSTILE = "<img src=x onerror=document.title=1>"
LONG_NAME = "inference/llama-3-70b-instruct-decode-7f9c8d6b5d-"


def row(page, table, *words):
    def found():
        rows = page.texts(f"#{table} tbody tr")
        return next((each for each in rows if all(word in each for word in words)), None)

    return [cell.strip() for cell in wait_until(found).split("\t")]


def figures(page):
    """Each headline figure's value and the words below it, by its name."""
    cards = (card.split("\n") for card in page.texts("#figures .card"))
    return {name: (value, covers) for name, value, covers in cards}


def wait_for_figure(page, name, value):
    """The words below it."""
    wait_until(lambda: figures(page).get(name, [None])[0] == value)
    return figures(page)[name][1]


def class_tokens(page):
    return [int(text.split()[0].replace(",", "")) for text in page.texts("#classes li span")]


def percent(part, whole):
    return f"{round(100 * part / whole, 1):g}%"


def is_in_the_window(page, selector):
    box = page.value(f"document.querySelector({selector!r}).getBoundingClientRect()")
    return box["height"] > 0 and box["top"] >= 0 and box["bottom"] <= page.value("innerHeight")


@pytest.fixture
def replay(tmp_path):
    with gateway_process(tmp_path / "log", HYBRID, "--serve", command="replay") as (gateway, _):
        yield gateway


def test_pods_and_decisions_follow_the_gateway(page, gateway, a, b):
    page.open(gateway.url)
    assert row(page, "pods", "complete")[:5] == ["a", "m", "up", "complete", "–"]  # noqa: RUF001
    a.tell(gateway, stored([1, 2, 3], tokens(3)), offloaded([1]))
    a.report(48)
    gateway.complete(prompt(3))
    b.stop()
    assert row(page, "pods", "1 of 1")[4] == "GPU 3 CPU 1"
    assert row(page, "pods", "down")[0] == "b"
    assert row(page, "pods", "/health")
    assert row(page, "decisions")[2:8] == ["a", "has the longest hit", "49", "48", "48", "48"]
    assert wait_for_figure(page, "Hit rate", "98%") == "of the prompt tokens of 1 served request"
    assert class_tokens(page) == [48, 0, 0, 1]
    assert page.value("document.querySelectorAll('#hits circle').length") == 3
    loaded = page.value("performance.getEntriesByType('resource').map((each) => each.name)")
    assert all(url.startswith(gateway.url) for url in loaded)


def test_the_box_shows_each_groups_blocks_and_where_the_hit_ends(page, gateway, a):
    full, mamba = group(0), group(1, "mamba")
    a.tell(gateway, stored([1, 2, 3], tokens(3), **full), stored([2], tokens(2), **mamba))
    page.open(gateway.url)
    row(page, "pods")
    page.look_up("json", " ".join(map(str, tokens(4))))
    assert wait_until(lambda: page.texts("#answer h3")) == ["a hits 32 tokens", "b hits 0 tokens"]
    on_a, on_b = page.texts("#answer .explanation")
    assert on_a.startswith("A hit of 48 tokens needs the state that mamba group 1 had")
    assert "announced no blocks" in on_b
    assert "It would go to a." in page.texts("#answer p")[0]
    marks = (
        "[...document.querySelectorAll('.track span')].map((e) => [e.style.left, e.style.width])"
    )
    assert page.value(marks) == [["0%", "75%"], ["50%", ""], ["25%", "25%"], ["50%", ""]]
    page.look_up("json", '{"tokens": [-1]}')
    assert "tokens.0" in wait_until(lambda: page.texts("#answer .bad"))[0]


def test_a_pasted_message_is_found_and_a_stream_is_timed(page, enter, start_gateway, tmp_path):
    pod, text = enter(SimulatedPod(write_tokenizer(tmp_path))), "which pod knows this " * 20
    gateway = start_gateway(pod.url, tokenizer=str(tmp_path))
    wait_until(lambda: gateway.get("/ready").is_success)
    body = {"messages": [{"role": "user", "content": text}], "stream": True}
    gateway.post("/v1/chat/completions", json=body).raise_for_status()
    hit = wait_until(
        lambda: gateway.post("/kv/v1/score", json=body).json()["pods"][0]["hit_tokens"]
    )
    page.open(gateway.url)
    wait_until(lambda: page.value("document.querySelectorAll('#ttft circle').length") == 2)
    page.look_up("chat", text)
    assert f"hits {hit} tokens" in wait_until(lambda: page.texts("#answer h3"))[0]


def test_it_asks_for_the_admin_key(page, start_gateway, a):
    page.open(start_gateway(a.config, admin_key="sésame").url)
    wait_until(lambda: page.texts("#login"))
    assert page.texts("main, #refused") == []
    page.submit("key", "wrong")
    wait_until(lambda: page.texts("#refused"))
    page.submit("key", "sésame")
    assert row(page, "pods")[0] == "a"
    page.browser.refresh()
    assert row(page, "pods")[0] == "a"
    assert page.texts("#login") == []


def test_the_printed_link_opens_it_and_leaves_no_key_in_the_address(page, start_gateway, a):
    gateway = start_gateway(a.config, pod_api_key="of the pods")
    page.open(f"{gateway.url}/#key={gateway.admin_key}")
    assert row(page, "pods")[0] == "a"
    assert page.browser.current_url == f"{gateway.url}/"


def test_names_from_pods_and_users_stay_text(page, start_gateway, a):
    a.pages["/v1/models"] = {"data": [{"id": HOSTILE}]}
    gateway, request_id = start_gateway(a.config | {"name": HOSTILE}), "<b>x</b>"
    gateway.post("/v1/completions", json={"prompt": [1]}, headers={"x-request-id": request_id})
    page.open(gateway.url)
    assert row(page, "pods")[:2] == [HOSTILE, HOSTILE]
    assert row(page, "decisions")[1:3] == [request_id, HOSTILE]
    page.look_up("json", "1 2 3")
    assert HOSTILE in wait_until(lambda: page.texts("#answer h3"))[0]
    page.look_up("json", '{"model": "<b>y</b>", "tokens": [1]}')
    assert "<b>y</b>" in wait_until(lambda: page.texts("#answer .bad"))[0]
    page.click("#decisions button")
    assert HOSTILE in wait_until(lambda: page.texts("#request-blocks h3"))[0]
    assert page.texts("#request-name") == [f"Request {request_id}"]
    assert page.value("document.querySelectorAll(':is(main, dialog) :is(img, b)').length") == 0


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (1280, "dark"), (360, "light")])
def test_it_fits_the_window_and_follows_its_colours(page, start_gateway, a, width, scheme):
    gateway = start_gateway(a.config | {"name": "long-" * 30})
    gateway.complete(prompt(2))
    page.open(gateway.url, width, scheme)
    row(page, "decisions")
    page.look_up("json", "1 2 3")
    wait_until(lambda: page.texts("#answer h3"))
    assert page.value("document.documentElement.scrollWidth") <= width
    page.click("#decisions button")
    wait_until(lambda: page.texts("#request-blocks h3"))
    assert page.value("request.scrollWidth") <= page.value("request.clientWidth") <= width
    red = page.value("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")


def test_the_hit_rate_says_which_requests_it_covers(page, start_gateway, a):
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    gateway.complete(prompt(3))  # no usage, so its hit of 48 is the prediction
    a.report(0)
    gateway.complete(prompt(3, 5000))
    a.reply = answer(
        200,
        b'{"id": "r", "usage": {"input_tokens": 900,'
        b' "input_tokens_details": {"cached_tokens": 810}}}',
    )
    body = {"input": "more", "previous_response_id": "r"}
    gateway.post("/v1/responses", json=body).raise_for_status()
    gateway.decisions(3)
    page.open(gateway.url)
    covers = wait_for_figure(page, "Hit rate", percent(48, 98))
    assert covers == "of the prompt tokens of 2 of 3 served requests; predicted for 1"
    (said,) = page.texts("#classes p")
    assert "leaves out 1 request whose token ids are unknown" in said
    assert "90% of the tokens were cached" in said


def test_failures_are_a_headline_figure(page, start_gateway, a):
    gateway, a.reply = start_gateway(a.config), answer(500)
    assert [complete(gateway).status_code, complete(gateway, model="x").status_code] == [500, 404]
    gateway.decisions(2)
    page.open(gateway.url)
    assert wait_for_figure(page, "Failed", "1") == "with 5xx or 429; 1 got another 4xx"
    assert figures(page)["Served"][0] == "0"


def test_decisions_are_searched_and_paused_and_list_open_streams(page, stack, start_gateway, a):
    gateway = start_gateway(a.config)
    gateway.post("/v1/completions", json={"prompt": [1]}, headers={"x-request-id": "first"})
    finish = pause_streams(a)
    send_and_stay(stack, gateway, {"prompt": [2], "stream": True}, headers=b"x-request-id: s\r\n")
    page.open(gateway.url)
    assert row(page, "decisions", "open; no pod has a hit")[1:3] == ["s", "a"]
    search = page.browser.find_element("id", "search")
    search.send_keys("FIRST")
    assert page.texts("#decisions button") == ["first"]
    search.send_keys(Keys.BACKSPACE * 5)
    page.click("#pause")
    finish()
    wait_for_figure(page, "Served", "2")
    assert row(page, "decisions", "open")
    page.click("#pause")
    wait_until(lambda: "open" not in page.texts("#decisions")[0])
    assert page.texts("#decisions button") == ["s", "first"]


def test_a_click_shows_a_requests_cost_terms(page, gateway):
    gateway.complete(prompt(4))
    (decision,) = gateway.decisions(1)
    page.open(gateway.url)
    row(page, "decisions")
    page.click("#decisions td")
    terms = dict(each.split("\t")[:2] for each in page.texts("#request tbody tr"))
    assert terms == {name: str(work) for name, work in decision["cost"].items()} | {"total": "65"}
    wait_until(lambda: page.texts("#request section"))
    assert "what the pods have now" in page.texts("#request-blocks p")[0]


@pytest.mark.parametrize("width", [1280, 360])
def test_no_cell_is_cut_with_long_pod_names(page, start_gateway, a, b, width):
    a.name, b.name = f"{LONG_NAME}x2k9p", f"{LONG_NAME}q7m4w"
    gateway = start_gateway(a.config, b.config)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    a.pages["/metrics"] = gauges(running=200, waiting=200)
    wait_until(lambda: gateway.score(prompt(3))["best"] == b.name)
    gateway.complete(prompt(3))
    page.open(gateway.url, width)
    assert row(page, "decisions")[2:4] == [b.name, f"for load, gave up a longer hit on {a.name}"]
    cut = "[...document.querySelectorAll('td, .cell')].filter((e) => e.scrollWidth > e.clientWidth)"
    assert page.value(f"{cut}.length") == 0


def test_the_box_says_when_pods_tie(page, gateway):
    page.open(gateway.url)
    row(page, "pods")
    page.look_up("json", "1 2 3")
    said = wait_until(lambda: page.texts("#answer p"))[0]
    assert "2 pods tie, so it could go to any of them: a, b." in said


def test_a_pod_that_never_connected_is_not_up(page, start_gateway, a):
    absent = {"name": "z", "model": "m", "events": f"tcp://127.0.0.1:{free_ports(1)[0]}"}
    gateway = start_gateway(a.config)
    page.open(gateway.url)
    wait_for_figure(page, "Pods up", "1 of 1")
    gateway.post("/kv/v1/pods", json=absent).raise_for_status()
    wait_until(lambda: figures(page)["Pods up"][0].endswith("of 2"))
    assert figures(page)["Pods up"][0] == "1 of 2"
    assert row(page, "pods", "z\t")[2] == "not connected"


def test_an_outage_shows_wherever_the_page_is_scrolled(page, run_gateway, a):
    with run_gateway(a.config) as gateway:
        page.open(gateway.url, 360)
        wait_for_figure(page, "Pods up", "1 of 1")
        page.value("scrollTo(0, document.body.scrollHeight)")
        assert not is_in_the_window(page, "#figures")
        a.stop()
        wait_until(lambda: page.texts("#notice") == ["No pod is up."])
        assert is_in_the_window(page, "#notice")
    wait_until(lambda: "does not answer" in page.texts("#notice")[0])
    assert is_in_the_window(page, "#notice")


def test_a_replay_has_the_logs_own_totals_and_pods(page, replay):
    queries = queries_in(HYBRID)
    total, hit = sum(each.tokens for each in queries), sum(each.hit for each in queries)
    assert (hit, total) == (19_664, 32_630)
    page.open(replay.url)
    assert "120 served requests" in wait_for_figure(page, "Hit rate", "60.3%")
    assert "hypothetical" in figures(page)["On the best pod"][1]
    assert (class_tokens(page)[0], sum(class_tokens(page))) == (hit, total)
    rows = [each.split("\t") for each in page.texts("#decisions tbody tr")]
    assert [(r[1], r[2], int(r[7])) for r in rows] == [(q.id, q.pod, q.hit) for q in queries[::-1]]
    for plot in ("hits", "blocks"):
        assert page.value(f"document.querySelectorAll('#{plot} circle').length") > 10


def test_the_slider_shows_the_totals_up_to_its_moment(page, replay):
    page.open(replay.url)
    wait_for_figure(page, "Served", "120")
    (slider := page.browser.find_element("id", "slider")).click()  # in the middle
    wait_until(
        lambda: figures(page)["Served"][0] != "120" and "playing" not in page.texts("#state")[0]
    )
    moment = replay.get("/kv/v1/status").json()["replay"]["t"]
    queries = [each for each in queries_in(HYBRID) if each.t <= moment]
    total, hit = sum(each.tokens for each in queries), sum(each.hit for each in queries)
    assert 50 < len(queries) < 70
    wait_for_figure(page, "Hit rate", percent(hit, total))
    assert (class_tokens(page)[0], sum(class_tokens(page))) == (hit, total)
    assert page.texts("#decisions button")[0] == queries[-1].id
    slider.send_keys(Keys.END)
    wait_for_figure(page, "Hit rate", "60.3%")


def test_a_click_in_a_replay_shows_the_blocks_of_that_time(page, replay):
    page.open(replay.url)
    row(page, "decisions")
    page.click("[data-number='57']")
    assert wait_until(lambda: page.texts("#request-blocks h3"))[0] == "a hits 208 tokens"
    assert queries_in(HYBRID)[56][2:] == ("a", 269, 208)
    assert page.texts("#request .lane > span")[:2] == [
        "GPU, group 0: sliding window of 128, blocks of 16",
        "GPU, group 1: full attention, blocks of 16",
    ]
    assert "tokens 209 to 224 are not cached" in page.texts("#request .explanation")[0]


def test_a_hit_on_a_pod_with_no_events_is_not_denied(page, tmp_path):
    query = {"kind": "query", "model": "m", "tokens": [1] * 20, "routed": {"pod": "a"}}
    (log := tmp_path / "events").write_text(
        json.dumps(query | {"observed": {"a": {"hit_tokens": 16}}})
    )
    with gateway_process(tmp_path / "log", log, "--serve", command="replay") as (gateway, _):
        page.open(gateway.url)
        assert row(page, "decisions")[3] == "had a hit that no event showed"


def test_charts_break_across_idle_time_and_an_assumed_pod_is_labelled(page, tmp_path):
    lines = [{"kind": "pod", "pod": "a", "model": "m"}]
    lines += [
        {"kind": "query", "model": "m", "tokens": [1], "t": t}
        for t in (*range(20), *range(80, 100))
    ]
    (log := tmp_path / "events").write_text("\n".join(map(json.dumps, lines)))
    with gateway_process(tmp_path / "log", log, "--serve", command="replay") as (gateway, _):
        page.open(gateway.url)
        wait_for_figure(page, "Hit rate (hypothetical)", "0%")
        assert page.value("document.querySelectorAll('#hits polyline.first').length") == 2
        assert row(page, "decisions")[3].startswith("hypothetical pod")


def test_docs_lists_every_route_and_calls_one_with_nothing_from_elsewhere(page, gateway):
    paths = gateway.get("/openapi.json").json()["paths"]
    page.open(f"{gateway.url}/docs", 360)
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    assert wait_until(lambda: page.texts("summary code")) == routes
    score = page.browser.find_elements("tag name", "details")[routes.index("POST /kv/v1/score")]
    score.click()
    score.find_element("name", "explain").send_keys("true", Keys.ENTER)
    status, _, body = wait_until(lambda: page.texts("pre"))[0].partition("\n")
    assert (status, json.loads(body)["prompts"]) == ("200", [[1, 2, 3]])
    loaded = page.value("performance.getEntriesByType('resource').map((each) => each.name)")
    assert all(url.startswith(gateway.url) for url in loaded)
    assert page.value("document.documentElement.scrollWidth") <= 360
