import copy
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.router.rendering.conversation import conversation_of
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.prompt import MAX_TOKENS, Api, render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.captures import captures

from .tiny_model import framing, load_model, spell

TEMPLATE = """
{%- for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}
{%- if tools %}{{ tools | tojson }}{% endif %}"""
HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory: pytest.TempPathFactory) -> Tokenizer:
    folder = tmp_path_factory.mktemp("model")
    files = {"chat_template.jinja": TEMPLATE}
    return load_model(folder, files, post_processor=framing("<s>", "A", "</s>"))


def refusal(body: Any, api: Api, tokenizer: Tokenizer | None) -> str:
    with pytest.raises(RenderError) as caught:
        render(body, api, tokenizer)
    return caught.value.reason


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        ("chat", HELLO, ["[hello]"]),
        ("chat", HELLO | {"add_special_tokens": True}, ["<s>[hello]</s>"]),
        ("completions", {"prompt": "ab"}, ["<s>ab</s>"]),
        ("completions", {"prompt": ["ab", "c"], "add_special_tokens": False}, ["ab", "c"]),
    ],
)
def test_special_tokens_are_added_to_completions_but_not_chats_by_default(
    tokenizer: Tokenizer, api: Api, body: dict[str, Any], expected: list[str]
) -> None:
    assert [spell(ids) for ids in render(body, api, tokenizer)] == expected


def test_token_ids_need_no_tokenizer() -> None:
    assert render({"prompt": [0, 2**32 - 1]}, "completions", None) == [array("I", [0, 2**32 - 1])]
    assert render({"prompt": [[1, 2], [3]]}, "completions", None) == [
        array("I", [1, 2]),
        array("I", [3]),
    ]


def test_text_needs_a_tokenizer() -> None:
    assert refusal({"prompt": "a"}, "completions", None) == "no_tokenizer"
    assert refusal(HELLO, "chat", None) == "no_tokenizer"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "<s>ef</s>"),
        ({"add_special_tokens": False}, "cdef"),
        ({"truncation_side": "left"}, "<s>ef</s>"),
        ({"truncation_side": "right"}, "<s>ab</s>"),
        ({"truncation_side": "right", "truncate_prompt_tokens": 2}, "<s></s>"),
        ({"truncation_side": "left", "truncate_prompt_tokens": 1}, "</s>"),
        ({"truncation_side": "right", "add_special_tokens": False}, "abcd"),
        ({"truncate_prompt_tokens": 8}, "<s>abcdef</s>"),
    ],
)
def test_truncation_keeps_the_end_by_default_and_spares_added_tokens_that_fit(
    tokenizer: Tokenizer, options: dict[str, Any], expected: str
) -> None:
    body = {"prompt": "abcdef", "truncate_prompt_tokens": 4, **options}
    assert spell(render(body, "completions", tokenizer)[0]) == expected


def test_truncating_to_the_context_leaves_room_for_one_token(tokenizer: Tokenizer) -> None:
    body = {"prompt": "abcdef", "truncate_prompt_tokens": -1}
    assert spell(render(body, "completions", tokenizer, context=6)[0]) == "<s>def</s>"


def test_token_ids_are_truncated_as_they_are(tokenizer: Tokenizer) -> None:
    body = {"prompt": [1, 5, 6, 7], "truncate_prompt_tokens": 2}
    assert render(body, "completions", tokenizer) == [array("I", [6, 7])]


@pytest.mark.parametrize(
    "prompt",
    [None, 7, {}, [], [[]], [-1], [2**32], [True], [1.0], [1, "a"], ["a", [1]], [["a"]], "\ud800"],
    ids=ascii,
)
def test_a_malformed_prompt_is_invalid(tokenizer: Tokenizer, prompt: Any) -> None:
    assert refusal({"prompt": prompt}, "completions", tokenizer) == "invalid"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt_embeds": "AAAA"}, "multimodal"),
        ({"suffix": "b"}, "unsupported"),
        ({"prompt": "word" * (MAX_TOKENS + 1)}, "too_large"),
        ({"prompt": [1] * (MAX_TOKENS + 1)}, "too_large"),
        ({"prompt": ["a"] * 257}, "too_large"),
        ({"truncate_prompt_tokens": -1}, "unsupported"),
        ({"truncate_prompt_tokens": 1}, "unsupported"),
        ({"truncate_prompt_tokens": -2}, "invalid"),
        ({"truncate_prompt_tokens": True}, "invalid"),
        ({"truncation_side": "middle"}, "invalid"),
    ],
)
def test_options_whose_effect_cannot_be_known_are_refused(
    tokenizer: Tokenizer, options: dict[str, Any], reason: str
) -> None:
    assert refusal({"prompt": "abc", **options}, "completions", tokenizer) == reason


def blocks(role: str, *content: Any) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": list(content)}]}


def result(*content: Any) -> dict[str, Any]:
    return blocks("user", {"type": "tool_result", "content": list(content)})


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        ("messages", blocks("user", {"type": "image"}), "multimodal"),
        ("messages", result({"type": "image"}), "multimodal"),
        ("messages", result({"type": "tool_reference"}), "unsupported"),
        ("messages", blocks("system", {"type": "tool_addition"}), "unsupported"),
        ("messages", blocks("assistant", {"type": "tool_use", "name": "f"}), "unsupported"),
        ("messages", {"system": 7, **HELLO}, "invalid"),
        ("responses", {"input": blocks("user", {"type": "input_image"})["messages"]}, "multimodal"),
        ("responses", {"input": [{"type": "tool_search_call"}]}, "unsupported"),
        ("responses", {"input": "a", "tools": [{"type": "custom"}]}, "unsupported"),
        ("responses", {"input": "a", "tools": [{"type": "namespace"}]}, "unsupported"),
        ("responses", {"input": "a", "chat_template_kwargs": {"style": None}}, "unsupported"),
        ("responses", {"input": "a", "truncation": "auto"}, "unsupported"),
        ("responses", {"input": 7}, "invalid"),
    ],
)
def test_what_other_apis_leave_in_doubt_is_refused_with_its_reason(
    tokenizer: Tokenizer, api: Api, body: dict[str, Any], reason: str
) -> None:
    assert refusal(body, api, tokenizer) == reason


@pytest.mark.parametrize(
    ("api", "body", "shown"),
    [
        ("chat", HELLO | {"tools": []}, "None"),
        ("messages", HELLO | {"tools": []}, "[]"),
        ("responses", {"input": "a", "tools": []}, "None"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "[]"),
    ],
)
def test_each_api_has_its_own_idea_of_no_tools(
    tmp_path: Path, api: Api, body: dict[str, Any], shown: str
) -> None:
    tokenizer = load_model(tmp_path, {"chat_template.jinja": "{{ tools }}"})
    assert spell(render(body, api, tokenizer)[0]) == shown


def test_deeply_nested_tool_arguments_are_invalid(tokenizer: Tokenizer) -> None:
    call = {"function": {"name": "f", "arguments": "[" * 1_000_000}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert refusal(body, "chat", tokenizer) == "invalid"


def test_threads_share_a_tokenizer(tokenizer: Tokenizer) -> None:
    texts = [str(number) * 200 for number in range(200)]
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    with ThreadPoolExecutor(4) as pool:
        rendered = pool.map(lambda body: spell(render(body, "chat", tokenizer)[0]), bodies)
    assert list(rendered) == [f"[{text}]" for text in texts]


FUNCTION = {"name": "f", "arguments": "{}", "parameters": {"type": "object"}}
FULL_BODY = {
    "prompt": [[1, 2], [3]],
    "messages": [
        {"role": "system", "content": "a", "name": "n"},
        {"role": "developer", "content": "b"},
        {"role": "assistant", "refusal": "c", "tool_calls": [{"id": "c", "function": FUNCTION}]},
        {"role": "tool", "content": "d", "tool_call_id": "c"},
        {"role": "assistant", "content": [{"type": "text", "text": "e"}], "reasoning": "r"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"tools": None, "messages": None, "self": None},
    "reasoning_effort": "low",
    "add_generation_prompt": False,
    "continue_final_message": True,
    "add_special_tokens": True,
    "truncate_prompt_tokens": 5,
    "truncation_side": None,
}
CASES = {case["name"]: case["body"] for case in captures("apis.jsonl", "verbatim.jinja")}
FULL_BODIES = {
    "chat": FULL_BODY,
    "completions": FULL_BODY,
    "responses": CASES["responses: tool calls and results"] | {"reasoning": {"effort": "low"}},
    "messages": CASES["messages: tool calls and results"] | {"thinking": {"type": "disabled"}},
}
ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "a", "\ud800", "\0", "text", "tool", "system", "assistant"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "role", "a"]), inner),
    max_leaves=4,
)


def places(value: Any) -> list[tuple[Any, Any]]:
    """Every (container, key) in a JSON value."""
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@settings(max_examples=1000, deadline=None)
@given(data=st.data(), api=st.sampled_from(list(FULL_BODIES)))
def test_any_json_in_any_place_gives_ids_or_a_render_error_and_is_left_unchanged(
    tokenizer: Tokenizer, data: st.DataObject, api: Api
) -> None:
    body = copy.deepcopy(FULL_BODIES[api])
    assert render(body, api, tokenizer)
    for _ in range(data.draw(st.integers(1, 2))):
        container, key = data.draw(st.sampled_from(places(body)))
        container[key] = data.draw(ANY_JSON)
    before = copy.deepcopy(body)
    try:
        prompts = render(body, api, tokenizer)
    except RenderError:
        prompts = []
    assert all(type(i) is int and 0 <= i < 2**32 for ids in prompts for i in ids)
    assert conversation_of(body) == conversation_of(before)
    assert body == before


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize(("messages", "parts"), [(20_001, 0), (1, 20_000), (200, 100)])
def test_too_many_messages_and_parts_are_refused_before_any_work(api, messages, parts):
    sent = [{"role": "user", "content": [{"type": "text", "text": "a"}] * parts}] * messages
    assert refusal({"input" if api == "responses" else "messages": sent}, api, None) == "too_large"
