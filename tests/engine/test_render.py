"""A gateway's prompts against a running vLLM's: rendered here, by /render and by /tokenize."""

import os

import pytest

from kvfold.router.rendering import agreement
from kvfold.router.rendering.quirks import has_calls
from tests.captures import APIS, CONTEXT, DATA, captures, explained, rendering
from tests.engine.pods import START_TIMEOUT_S, running_pods
from tests.servers import wait_until

pytestmark = pytest.mark.timeout(START_TIMEOUT_S + 120)
RENDER_ROUTES = {"verbatim.jinja": ["--enable-scale-out"], "strict.jinja": []}


@pytest.fixture(scope="module", params=RENDER_ROUTES)
def template(request):
    return request.param


@pytest.fixture(scope="module")
def pod(template, tmp_path_factory):
    flags = f"--max-model-len {CONTEXT} --enable-auto-tool-choice --tool-call-parser hermes".split()
    flags += ["--chat-template", DATA / template, *RENDER_ROUTES[template]]
    with running_pods(["full"], tmp_path_factory.mktemp("pod"), flags=flags) as (pod,):
        yield pod


def start_with(start_gateway, pod, chat_template):
    model = f"{os.environ['KVFOLD_TEST_ENGINE']}/model"
    gateway = start_gateway({"url": pod.url}, tokenizer=model, chat_template=chat_template)
    wait_until(lambda: gateway.get("/ready").is_success)
    return gateway


def test_replies_confirm_the_length_of_every_prompt(start_gateway, pod, template):
    gateway, cases = (
        start_with(start_gateway, pod, DATA / template),
        captures("apis.jsonl", template),
    )
    for case in cases:
        assert gateway.post(case["path"], json=case["body"]).is_success, case["name"]
    wait_until(lambda: sum(rendering(gateway)["lengths"].values()) == len(cases))
    assert rendering(gateway)["lengths"] == {"agreed": len(cases), "disagreed": 0}


def told_by_the_pod(template):
    """Both templates print a call whole, and /tokenize puts a response's in another order."""
    return [
        case
        for case in captures("apis.jsonl", template)
        if RENDER_ROUTES[template] or not has_calls(case["body"])
    ]


def test_with_no_tokenizer_the_pod_gives_the_same_ids_or_none(
    start_gateway, pod, template, tmp_path
):
    gateway = start_gateway({"url": pod.url}, tokenizer=str(tmp_path))
    cases, told = captures("apis.jsonl", template), told_by_the_pod(template)
    for case in cases:
        found = explained(gateway, case["body"], APIS[case["path"]])["prompts"]
        assert found == (case["prompts"] if case in told else []), case["name"]
    by_tokenize = {"tokenize": len(cases) - 2, "conversation": 2}
    expected = {"render": len(cases)} if RENDER_ROUTES[template] else by_tokenize
    assert rendering(gateway)["sources"] == expected


def test_the_pod_has_the_ids_that_were_rendered_here(start_gateway, pod, template, monkeypatch):
    monkeypatch.setattr(agreement, "SAMPLE_EVERY_S", 0)
    gateway, cases = start_with(start_gateway, pod, DATA / template), told_by_the_pod(template)
    for done, case in enumerate(cases, 1):
        explained(gateway, case["body"], APIS[case["path"]])
        wait_until(lambda done=done: sum(rendering(gateway)["ids"].values()) == done)
    assert rendering(gateway)["ids"] == {"agreed": len(cases), "disagreed": 0}


def test_a_wrong_template_is_found_out_and_the_pod_takes_over(start_gateway, pod, template):
    gateway = start_with(start_gateway, pod, None)
    case = next(c for c in captures("apis.jsonl", template) if c["name"].startswith("chat: tool"))
    assert explained(gateway, case["body"])["prompts"] != case["prompts"]
    wait_until(lambda: rendering(gateway)["degraded"]["disagreeing"])
    assert explained(gateway, case["body"])["prompts"] == case["prompts"]
