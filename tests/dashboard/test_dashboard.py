"""The dashboard in headless Chromium, before a real gateway."""

import pytest

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.samples import LOGS
from tests.servers import gateway_process, wait_until
from tests.wire import group, offloaded, prompt, stored, tokens

HOSTILE = "<img src=x onerror=document.title=1>"


def row(page, table, *words):
    def found():
        rows = page.texts(f"#{table} tbody tr")
        return next((each for each in rows if all(word in each for word in words)), None)

    return [cell.strip() for cell in wait_until(found).split("\t")]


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
    wait_until(lambda: page.texts("dd")[:3] == ["98%"] * 3)
    assert page.value("document.querySelectorAll('#hits circle').length") == 3
    loaded = page.value("performance.getEntriesByType('resource').map((each) => each.name)")
    assert all(url.startswith(gateway.url) for url in loaded)


def test_the_box_shows_each_groups_blocks_and_where_the_hit_ends(page, gateway, a):
    full, mamba = group(0), group(1, "mamba")
    a.tell(gateway, stored([1, 2, 3], tokens(3), **full), stored([2], tokens(2), **mamba))
    page.open(gateway.url)
    row(page, "pods")
    page.look_up("json", " ".join(map(str, tokens(4))))
    assert wait_until(lambda: page.texts("#answer h3")) == [
        "a hit 32 tokens; group 1 ends it",
        "b has announced no blocks",
    ]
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
    assert f"hit {hit} tokens" in wait_until(lambda: page.texts("#answer h3"))[0]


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
    assert page.value("document.querySelectorAll('main img, main b').length") == 0


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (1280, "dark"), (360, "light")])
def test_it_fits_the_window_and_follows_its_colours(page, start_gateway, a, width, scheme):
    gateway = start_gateway(a.config | {"name": "long-" * 30})
    gateway.complete(prompt(2))
    page.open(gateway.url, width, scheme)
    row(page, "decisions")
    page.look_up("json", "1 2 3")
    wait_until(lambda: page.texts("#answer h3"))
    assert page.value("document.documentElement.scrollWidth") <= width
    red = page.value("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")


def test_a_replay_shows_its_history_and_a_stopped_server_is_noticed(page, tmp_path):
    with gateway_process(tmp_path / "log", LOGS[0], "--serve", command="replay") as (gateway, _):
        page.open(gateway.url)
        assert row(page, "pods")[2] == "watched"
        assert page.texts("#state")[0].startswith("Replay, at ")
        for plot in ("hits", "blocks"):
            assert page.value(f"document.querySelectorAll('#{plot} circle').length") > 10
    assert "does not answer" in wait_until(lambda: page.texts("#notice"))[0]
