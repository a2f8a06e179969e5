import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from kvfold.router.rendering.chat import chat_text
from kvfold.router.rendering.errors import RenderError

from .tiny_model import load_model

Chat = Callable[..., str]
PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
PARTS = "{% for m in messages %}[{% for p in m.content %}({{ p.text }}){% endfor %}]{% endfor %}"
DUMP = "{{ messages | tojson }}"
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def said(role: str, content: Any = "hi", **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def chat(tmp_path: Path) -> Chat:
    def run(template: Any, *messages: Any, **body: Any) -> str:
        config = {"chat_template": template, "bos_token": "<s>"}
        tokenizer = load_model(tmp_path, {"tokenizer_config.json": config})
        return chat_text({"messages": list(messages) or [said("user")], **body}, tokenizer)

    return run


def test_parts_become_lines_for_a_template_that_takes_a_string(chat: Chat) -> None:
    content = [*parts("a", ""), "b", {"type": "input_text", "text": "c"}]
    assert chat(PLAIN, said("user", content), said("assistant", None)) == (
        "[user:a\nb\nc][assistant:]"
    )


def test_a_string_becomes_a_part_for_a_template_that_takes_parts(chat: Chat) -> None:
    assert chat(PARTS, said("user", "ab"), said("user", parts("c", ""))) == "[(ab)][(c)()]"


def test_a_tool_result_is_always_a_string(chat: Chat) -> None:
    template = "{% for content in content %}{% endfor %}" + DUMP
    messages = json.loads(chat(template, said("user"), said("tool", parts("a", "b"))))
    assert [message["content"] for message in messages] == [parts("hi"), "a\nb"]


def test_a_refusal_stands_in_for_missing_content(chat: Chat) -> None:
    assert chat(PLAIN, said("assistant", None, refusal="no")) == "[assistant:no]"


def test_a_billing_line_is_dropped_from_system_messages_only(chat: Chat) -> None:
    text = "x-anthropic-billing-header: 7\nrest"
    assert chat(PLAIN, said("system", text), said("user", text)) == f"[system:rest][user:{text}]"


def test_a_message_keeps_only_the_keys_of_its_role(chat: Chat) -> None:
    extra = {"name": "n", "tool_call_id": "c", "reasoning": "r", "other": 1}
    assert json.loads(chat(DUMP, said("user", **extra), said("tool", **extra))) == [
        said("user", name="n"),
        said("tool", name="n", tool_call_id="c"),
    ]


def test_developer_messages_merge_into_one_leading_system_message(chat: Chat) -> None:
    assert chat(PLAIN, said("developer", "a"), said("user")) == "[system:a][user:hi]"
    assert chat(PLAIN, said("system", "a"), said("user"), said("developer", "b")) == (
        "[system:a\n\nb][user:hi]"
    )


def test_system_messages_stay_in_place_when_there_is_no_developer(chat: Chat) -> None:
    assert chat(PLAIN, said("user"), said("system", "a")) == "[user:hi][system:a]"


def test_a_template_that_names_the_developer_role_gets_it(chat: Chat) -> None:
    assert chat(PLAIN + "{# 'developer' #}", said("developer")) == "[developer:hi]"


@pytest.mark.parametrize(
    "sent",
    [{"reasoning": "r"}, {"reasoning_content": "r"}, {"reasoning_content": "x", "reasoning": "r"}],
)
def test_reasoning_reaches_the_template_under_each_name(chat: Chat, sent: dict[str, str]) -> None:
    assert json.loads(chat(DUMP, said("assistant", **sent))) == [
        said("assistant", reasoning="r", reasoning_content="r", thinking="r")
    ]


@pytest.mark.parametrize(
    ("sent", "seen"),
    [('{"b":1,"a":2}', '{"b": 1, "a": 2}'), ("", "{}"), ("{", "{}"), ("[1]", "{}")],
)
def test_a_tool_calls_arguments_become_an_object(chat: Chat, sent: str, seen: str) -> None:
    call = {"index": 0, "type": "function", "function": {"name": "f", "arguments": sent}, "id": "c"}
    text = chat("{{ messages[0].tool_calls[0] | tojson }}", said("assistant", tool_calls=[call]))
    function = f'{{"arguments": {seen}, "name": "f"}}'
    assert text == f'{{"id": "c", "function": {function}, "type": "function", "index": 0}}'


def test_an_empty_list_of_tool_calls_is_left_out(chat: Chat) -> None:
    assert json.loads(chat(DUMP, said("assistant", tool_calls=[]))) == [said("assistant")]


def test_tools_are_rebuilt_in_the_engines_order(chat: Chat) -> None:
    tool = {"function": {"strict": True, "other": 1, "parameters": {"b": 1, "a": 2}, "name": "f"}}
    assert chat("{{ tools[0] | tojson }}", tools=[tool]) == (
        '{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"b": 1, "a": 2}, "strict": true}}'
    )


def test_a_request_with_tools_gets_the_tool_use_template(chat: Chat) -> None:
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    assert chat(named) == "default"
    assert chat(named, tools=[{"function": {"name": "f"}}]) == "tool_use"


@pytest.mark.parametrize(
    ("variable", "body", "expected"),
    [
        ("bos_token", {}, "<s>"),
        ("tools", {}, "None"),
        ("documents", {"documents": [{"text": "d"}]}, "[{'text': 'd'}]"),
        ("add_generation_prompt", {}, "True"),
        ("add_generation_prompt", {"add_generation_prompt": False}, "False"),
        ("add_generation_prompt", {"chat_template_kwargs": {"add_generation_prompt": 0}}, "True"),
        ("style", {"chat_template_kwargs": {"style": "terse"}}, "terse"),
        ("style is defined", {"chat_template_kwargs": {"style": None}}, "False"),
        ("style is defined", {"chat_template_kwargs": {"style": "auto"}}, "False"),
        ("enable_thinking is defined", {}, "False"),
        ("reasoning_effort, enable_thinking", {"reasoning_effort": "low"}, "('low', True)"),
        ("enable_thinking", {"reasoning_effort": "none"}, "False"),
        (
            "enable_thinking",
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "True",
        ),
    ],
)
def test_the_request_sets_the_templates_variables(
    chat: Chat, variable: str, body: dict[str, Any], expected: str
) -> None:
    assert chat("{{ (" + variable + ") }}", **body) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "[user:one ][assistant:one "),
        (PLAIN.replace("m.content", "m.content | trim"), "[user:one][assistant:one"),
        (PARTS, "[(one )][(one "),
    ],
)
def test_a_continued_message_is_left_open(chat: Chat, template: str, expected: str) -> None:
    assert chat(template, said("user", "one "), said("assistant", "one "), **CONTINUE) == expected


@pytest.mark.parametrize(
    ("template", "body", "reason"),
    [
        (None, {}, "no_template"),
        (PLAIN, {"chat_template": PLAIN}, "unsupported"),
        (PLAIN, {"chat_template_kwargs": {"chat_template": PLAIN}}, "unsupported"),
        (PLAIN, {"messages": [said("developer", tools=[])]}, "unsupported"),
        (PLAIN, {"messages": [said("user", [{"type": "image_url"}])]}, "multimodal"),
        (PLAIN, {"messages": [said("user", [{"audio_url": "data:,"}])]}, "multimodal"),
        (PLAIN, {"messages": []}, "invalid"),
        (PLAIN, {"messages": [{"content": "hi"}]}, "invalid"),
        (PLAIN, {"messages": [said("user", 7)]}, "invalid"),
        (PLAIN, {"tools": [{"type": "custom"}]}, "invalid"),
        (PLAIN, {"continue_final_message": True}, "invalid"),
        ("nothing of the chat", CONTINUE, "template_failed"),
        ("{{ 1 // 0 }}", {}, "template_failed"),
    ],
)
def test_a_chat_that_cannot_be_known_is_refused_with_its_reason(
    chat: Chat, template: str | None, body: dict[str, Any], reason: str
) -> None:
    with pytest.raises(RenderError) as caught:
        chat(template, **body)
    assert caught.value.reason == reason


def test_a_templates_complaint_does_not_leak_the_prompt(chat: Chat) -> None:
    with pytest.raises(RenderError) as caught:
        chat("{{ raise_exception(messages[0].content) }}", said("user", "secret"))
    assert str(caught.value) == "the chat template raised TemplateError"
    assert caught.value.__suppress_context__
