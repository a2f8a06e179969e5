from collections import Counter

from aiohttp import web

from kvfold.router.tenants.aliases import choose
from tests.proxying import complete, refusal, routed
from tests.router.tenants.teams import A, B, ask, sent, teams
from tests.servers import wait_until

CONVERSATIONS = [b"%d" % number for number in range(4000)]
EVEN = {"chat": {"m": 1, "new": 1}}


def with_two_models(start_gateway, a, b, **options):
    b.pages["/v1/models"] = {"data": [{"id": "new", "max_model_len": 4096}]}
    return start_gateway(a.config, b.config, **options)


def test_a_split_follows_its_weights_and_a_change_moves_conversations_one_way():
    before = [choose({"old": 9, "new": 1}, each) for each in CONVERSATIONS]
    after = [choose({"new": 5, "old": 5}, each) for each in CONVERSATIONS]
    assert 340 < Counter(before)["new"] < 460
    assert 1900 < Counter(after)["new"] < 2100
    assert ("new", "old") not in zip(before, after, strict=True)


def test_the_pod_gets_the_model_and_the_record_has_both_names(start_gateway, a):
    gateway = start_gateway(a.config, aliases={"chat": "m", "broken": "gone"})
    assert routed(complete(gateway, model="chat"))[0] == "a"
    assert (sent(a)["model"], "cache_salt" in sent(a)) == ("m", False)
    (decision,) = gateway.decisions(1)
    assert (decision["requested_model"], decision["model"]) == ("chat", "m")
    assert refusal(complete(gateway, model="broken")) == 404
    assert [card["id"] for card in gateway.get("/v1/models").json()["data"]] == ["m", "chat"]
    assert gateway.get("/v1/models/chat").json()["id"] == "chat"
    gateway.post("/v1/audio/transcriptions", data={"model": "chat"}, files={"file": b"sound"})
    assert b'name="model"\r\n\r\nm\r\n--' in a.requests[-1][1]


def test_a_conversation_stays_on_one_side_on_every_replica(start_gateway, a, b):
    gateways = [with_two_models(start_gateway, a, b, aliases=EVEN) for _ in "12"]
    sides = []
    for number in range(12):
        messages, pods = [{"role": "system", "content": "Be brief"}], set()
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {turn} of {number}"})
            body = {"model": "chat", "messages": messages}
            pods.add(routed(gateways[turn % 2].post("/v1/chat/completions", json=body))[0])
            messages.append({"role": "assistant", "content": "Yes"})
        sides.append("".join(pods))
    assert set(sides) == {"a", "b"}


def test_a_response_is_continued_by_the_adapter_that_made_it(start_gateway, a):
    async def create(request):
        return web.json_response({"id": f"resp_{len(a.requests)}"})

    a.reply = create
    a.pages["/v1/models"]["data"] += [{"id": "new", "parent": "m"}]
    gateway, sides = start_gateway(a.config, aliases=EVEN), []
    for number in range(10):
        previous, models = None, set()
        for turn in range(4):
            body = {"model": "chat", "input": f"{number} {turn}", "previous_response_id": previous}
            previous = gateway.post("/v1/responses", json=body).json()["id"]
            models.add(sent(a)["model"])
        sides.append("".join(models))
    assert set(sides) == {"m", "new"}


def test_a_side_with_no_healthy_pod_gets_nothing(start_gateway, a, b):
    gateway = with_two_models(start_gateway, a, b, aliases=EVEN)
    b.stop()
    wait_until(lambda: not gateway.pod("b")["healthy"])
    assert {gateway.complete([number], model="chat")[0] for number in range(10)} == {"a"}


def test_an_alias_gives_a_tenant_no_model_that_it_was_not_given(start_gateway, a, b):
    tenants = teams({"models": ["chat"]}, {"models": ["m"]})
    gateway = with_two_models(start_gateway, a, b, aliases=EVEN | {"next": "new"}, tenants=tenants)

    def pods(headers):
        return {routed(ask(gateway, headers, model="chat", prompt=[n]))[0] for n in range(12)}

    assert (pods(A), pods(B)) == ({"a", "b"}, {"a"})
    assert refusal(ask(gateway, A, model="new")) == refusal(ask(gateway, B, model="next")) == 403
    cards = gateway.get("/v1/models", headers=A).json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("chat", 4096)]
