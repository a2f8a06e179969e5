import gc
import json
import weakref
from datetime import date

import pytest
from jinja2.exceptions import SecurityError, TemplateError

from kvfold.router.rendering.template import ChatTemplate

EACH = "{% for m in messages %}"
END = "{% endfor %}"
LOOP_IN_MACRO = "{% macro show(content) %}{% for p in content %}{% endfor %}{% endmacro %}"
TAKES_PARTS = [
    EACH + "{% for p in m['content'] %}" + END * 2,
    EACH + "{% for p in m.content | selectattr('text') %}" + END * 2,
    EACH + "{% set content = m.content %}{% for p in content %}" + END * 2,
    "{% set a = messages[1:] %}{% set b = a %}{% for m in b %}{% for p in m.content %}" + END * 2,
    "{% set n = namespace(a=messages) %}{% for m in n.a %}{% for p in m.content %}" + END * 2,
    "{% set n.a = messages %}{% for m in n.a %}{% for p in m.content %}" + END * 2,
    LOOP_IN_MACRO + EACH + "{{ show(m.content) }}" + END,
    LOOP_IN_MACRO + EACH + "{{ show(content=m.content) }}" + END,
]
TAKES_A_STRING = [
    EACH + "{{ m.content }}" + END,
    EACH + "{% for call in m.tool_calls %}" + END * 2,
    "{% for p in messages[0].content %}" + END,
    "{% for d in documents %}{% for p in d.content %}" + END * 2,
    LOOP_IN_MACRO + EACH + "{{ show(m.tool_calls) }}" + END,
]


@pytest.mark.parametrize("source", TAKES_PARTS + TAKES_A_STRING)
def test_a_template_takes_parts_if_it_loops_over_a_messages_content(source: str) -> None:
    assert ChatTemplate(source).takes_parts == (source in TAKES_PARTS)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":2,"b":1}'),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}b{% set x = 1 %}{% endgeneration %}c{{ x }}", "abc"),
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
    ],
)
def test_templates_have_what_transformers_gives_them(source: str, expected: str) -> None:
    assert ChatTemplate(source).render({}) == expected


def test_a_template_can_tell_the_date() -> None:
    before = date.today()
    told = ChatTemplate("{{ strftime_now('%Y-%m-%d') }}").render({})
    assert before <= date.fromisoformat(told) <= date.today()


def test_a_template_can_refuse() -> None:
    with pytest.raises(TemplateError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}").render({})


@pytest.mark.parametrize("source", ["{{ tools.__class__.__name__ }}", "{{ tools.append(1) }}"])
def test_a_template_can_neither_reach_python_nor_change_its_input(source: str) -> None:
    with pytest.raises(SecurityError):
        ChatTemplate(source).render({"tools": []})


def test_a_template_that_would_run_for_hours_is_stopped(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("kvfold.router.rendering.template.MAX_RUN_S", 0.05)
    endless = ChatTemplate("{% for _ in range(99999) %}" * 3 + END * 3)
    with pytest.raises(TimeoutError):
        endless.render({"the deadline": float("inf")})


def test_loops_that_call_nothing_are_stopped_too() -> None:
    endless = ChatTemplate("{% for _ in items %}" * 3 + END * 3)
    with pytest.raises(TimeoutError):
        endless.render({"items": [0] * 10_000}, on_loop=True)


def test_indenting_a_deep_value_is_stopped_too() -> None:
    deep = json.loads("[" * 200 + "0," * 30_000 + "0" + "]" * 200)
    template = ChatTemplate("{{ tools | map('tojson', indent=4) | first }}")
    with pytest.raises(TimeoutError):
        template.render({"tools": [deep]}, on_loop=True)
    assert template.render({"tools": [deep]}) == json.dumps(deep, indent=4)


def test_a_chat_is_freed_without_the_garbage_collector():
    class Messages(list):
        pass

    source = "{% macro f() %}{{ messages[0] }}{% endmacro %}{% set all = messages %}{{ f() }}"
    template, variables = ChatTemplate(source), {"messages": Messages(["Hi"])}
    kept = weakref.ref(variables["messages"])
    gc.disable()
    try:
        assert template.render(variables) == "Hi"
        del variables
        assert kept() is None
    finally:
        gc.enable()
