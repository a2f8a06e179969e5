import json

import pytest
from aiohttp import web

from kvfold.router.api.inference import APIS, BY_LOAD
from kvfold.router.tenants.salt_support import NEVER_SALTED, WITHOUT_CACHE, Release
from tests.proxying import COMPLETION, answer, bearer, hang_up, refusal, routed
from tests.router.tenants.teams import CHAT, A, B, ask, sent, teams

SALTED = sorted({*APIS, *BY_LOAD} - {*NEVER_SALTED, *WITHOUT_CACHE})


def salt(gateway, pod, headers, route="/v1/completions", **fields):
    assert ask(gateway, headers, route, **fields).status_code == 200
    return sent(pod)["cache_salt"]


def test_each_tenant_has_one_salt_on_every_route(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams())
    of_a, of_b = ({salt(gateway, a, who, route) for route in SALTED} for who in (A, B))
    assert len(of_a) == len(of_b) == 1
    assert of_a != of_b


def test_no_body_gives_a_client_anothers_salt(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams())
    of_a, of_b = salt(gateway, a, A), salt(gateway, a, B)
    own = [salt(gateway, a, B, cache_salt=each) for each in (of_a, "a", "None", "\u00e9", "a")]
    assert len({of_a, of_b, *own}) == 6
    assert salt(gateway, a, B, cache_salt=None) == salt(gateway, a, B, cache_salt="") == of_b
    start = '{"model": "m", "prompt": [1], "temperature": %s, "cache_salt": "x",'
    for raw in (
        (start % 1 + f'"cache\\u005fsalt": "{of_a}"}}').encode(),
        (start % "NaN" + f'"cache_salt": "{of_a}"}}').encode(),
        (start % 1 + f'"cache_salt": "{of_a}"}}').encode("utf-16"),
        (start % 1 + f'"cache_salt": "{of_a}"}}').encode("utf-8-sig"),
        (start % 1 + f'"cache_salt": "{of_a}", "user": "\\ud800{"x" * 300_000}"}}').encode(),
    ):
        assert gateway.post("/v1/completions", content=raw, headers=B).status_code == 200
        members = json.loads(a.requests[-1][1], object_pairs_hook=list)
        assert [value for name, value in members if name == "cache_salt"] == own[:1]
    assert refusal(ask(gateway, B, cache_salt=[of_a])) == 400


def test_a_cache_group_shares_and_is_not_the_tenant_of_its_name(start_gateway, a):
    grouped = {name: {"keys": [name], "cache_group": "a"} for name in "cd"}
    gateway = start_gateway(a.config, tenants=teams() | grouped)
    assert salt(gateway, a, bearer("c")) == salt(gateway, a, bearer("d")) != salt(gateway, a, A)


def test_a_salt_depends_on_the_secret_and_on_nothing_else(start_gateway, a):
    def of_a(**options):
        return salt(start_gateway(a.config, **{"tenants": teams()} | options), a, A)

    rotated = {"a": {"keys": ["new", "key-a"], "weight": 3}}
    assert of_a() == of_a(tenants=rotated)
    assert of_a(cache_secret="s") == of_a(cache_secret="s", admin_key="x") != of_a(cache_secret="t")
    assert of_a(admin_key="x") == of_a(admin_key="x") != of_a()


def test_the_prediction_is_of_the_salted_prompt(start_gateway, a, b):
    gateway = start_gateway(b.config, a.config, tenants=teams())
    a.publisher.wait_for_subscriber()
    pod = {"a": a, "b": b}[routed(ask(gateway, A))[0]]
    a.cache(gateway, 3, extra_keys=[[sent(pod)["cache_salt"]], None, None])
    assert routed(ask(gateway, A)) == ("a", 48)
    assert routed(ask(gateway, B))[1] == 0


def test_an_images_uuid_is_the_tenants_own(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams())
    call = {"type": "tool_use", "input": {"uuid": "kept"}}
    content = [{"type": "image_url", "image_url": None, "uuid": "logo"}, call]
    body = {"model": "m", "messages": [{"role": "user", "content": content}]}
    names = []
    for headers, spelling in ((A, "uuid"), (A, "\\u0075uid"), (B, "uuid")):
        raw = json.dumps(body).replace("uuid", spelling)
        gateway.post("/v1/chat/completions", content=raw, headers=headers)
        image, passed = sent(a)["messages"][0]["content"]
        assert passed == call
        names.append(image["uuid"])
    assert names[0] == names[1] != names[2]
    assert "logo" not in names


def test_a_route_with_no_salt_is_refused_unless_the_tenant_accepts_that(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams(b={"allow_unsalted": True}))
    form = {"data": {"model": "m"}, "files": {"file": b"sound"}}
    features = {"token_ids": [1], "features": {"mm_hashes": {}}}
    for headers, status in ((A, 403), (B, 200)):
        assert ask(gateway, headers, "/cohere/v2/chat", CHAT).status_code == status
        assert ask(gateway, headers, "/inference/v1/generate", features).status_code == status
        assert gateway.post("/v1/audio/translations", headers=headers, **form).status_code == status
    assert len(a.requests) == 3


def test_a_request_goes_only_to_pods_whose_release_honours_its_salt(start_gateway, a, b):
    a.pages["/version"], b.pages["/version"] = {"version": "0.26.1"}, {"version": "0.27.0rc1"}
    gateway = start_gateway(a.config, b.config, tenants=teams())
    assert {routed(ask(gateway, A, "/v1/messages", CHAT))[0] for _ in range(4)} == {"b"}
    assert {routed(ask(gateway, A))[0] for _ in range(4)} == {"a", "b"}
    refused = ask(gateway, A, "/v1/embeddings")
    assert (refusal(refused), refused.json()["error"]["code"]) == (403, "cache_not_private")


def test_a_pod_that_does_not_answer_for_its_release_gets_no_tenant(start_gateway, a):
    a.pages["/version"] = hang_up
    assert refusal(ask(start_gateway(a.config, tenants=teams()), A)) == 503


def test_sglang_is_known_by_its_own_page(start_gateway, a):
    a.pages["/server_info"] = {"version": "0.5.10"}
    assert refusal(ask(start_gateway(a.config, tenants=teams()), A)) == 403


@pytest.mark.parametrize(
    ("release", "path", "fields", "honours"),
    [
        (Release(False, (0, 16, 0)), "/v1/completions", {}, True),
        (Release(False, (0, 16, 0)), "/v1/completions", {"use_beam_search": True}, False),
        (Release(False, (0, 29, 0)), "/v1/responses", {"tools": [{"type": "function"}]}, True),
        (Release(False, (0, 29, 0)), "/v1/responses", {"tools": [{"type": "mcp"}]}, False),
        (Release(False, (1, 0, 0)), "/v2/embed", {}, True),
        (Release(True, (1, 0, 1)), "/v1/messages", {}, True),
        (Release(True, (1, 0, 1)), "/v1/embeddings", {}, False),
    ],
)
def test_which_release_honours_a_salt(release, path, fields, honours):
    assert release.honours_salt(path, fields) is honours


@pytest.mark.parametrize("takes_the_id", [True, False])
def test_a_stored_response_is_its_tenants_alone(start_gateway, a, takes_the_id):
    async def create(request):
        made = (await request.json())["request_id"] if takes_the_id else "resp_own"
        a.pages[f"/v1/responses/{made}"] = {"id": made}
        return web.json_response({"id": made})

    a.reply, body = create, {"model": "m", "input": "Hi"}
    gateway = start_gateway(a.config, tenants=teams())
    made = ask(gateway, A, "/v1/responses", body).json()["id"]
    if takes_the_id:
        assert ask(gateway, B, "/v1/responses", body, request_id=made).json()["id"] != made
        gateway = start_gateway(a.config, tenants=teams())  # which has never seen it
    a.reply, before = answer(200), len(a.requests)
    for headers, status in ((B, 404), (A, 200)):
        assert len(a.requests) == before
        assert gateway.get(f"/v1/responses/{made}", headers=headers).status_code == status
        assert gateway.post(f"/v1/responses/{made}/cancel", headers=headers).status_code == status
        after = ask(gateway, headers, "/v1/responses", body, previous_response_id=made)
        assert after.status_code == status


def test_a_score_for_a_tenant_is_its_requests_hit(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams(), aliases={"chat": "m"})
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3, extra_keys=[[salt(gateway, a, A, cache_salt="own")], None, None])

    def hits(tenant, body):
        reply = gateway.post(f"/kv/v1/score?tenant={tenant}", json=body | {"cache_salt": "own"})
        return reply.json()["pods"][0]["hit_tokens"] if reply.is_success else reply.status_code

    for body in (COMPLETION, {"model": "chat", "tokens": COMPLETION["prompt"]}):
        assert [hits(tenant, body) for tenant in "abc"] == [48, 0, 404]


def test_a_key_that_a_tenant_has_is_not_the_salts_secret(start_gateway, a):
    def of_a(**options):
        return salt(start_gateway(a.config, tenants=teams(), **options), a, A)

    assert of_a(pod_api_key="key-b") == of_a() != of_a(pod_api_key="secret")


@pytest.mark.parametrize("route", ["/tokenize", "/v1/messages/count_tokens"])
def test_an_images_uuid_is_replaced_where_it_is_only_tokenized(start_gateway, a, route):
    async def echo(request):
        return web.json_response(await request.json())

    a.reply = a.pages[route] = echo
    messages = [{"role": "user", "content": [{"type": "image_url", "uuid": "logo"}]}]
    got = ask(start_gateway(a.config, tenants=teams()), A, route, CHAT, messages=messages).json()
    assert got["messages"][0]["content"][0]["uuid"] != "logo"


def test_a_documents_uuid_is_part_of_the_prompt_and_stays(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams())
    documents = [{"uuid": "17", "text": "Hi"}, {"content": [{"uuid": "logo"}]}]
    ask(gateway, A, "/v1/chat/completions", CHAT, documents=documents)
    text, image = sent(a)["documents"]
    assert text == documents[0]
    assert image["content"][0]["uuid"] != "logo"


def test_a_pod_that_fails_to_state_its_release_gets_no_tenant(start_gateway, a):
    a.pages["/version"] = answer(503)
    assert refusal(ask(start_gateway(a.config, tenants=teams()), A)) == 503
    assert a.requests == []


def test_a_prefill_pod_that_ignores_the_salt_gets_no_tenant(start_gateway, a, b):
    a.pages["/version"] = {"version": "0.10.0"}
    configs = a.config | {"role": "prefill"}, b.config | {"role": "decode"}
    gateway = start_gateway(*configs, tenants=teams())
    assert routed(ask(gateway, A, prompt=[5] * 600))[0] == "b"
    assert a.requests == []
