"""Specialized templates against Jinja. KVFOLD_TEST_TEMPLATES may name a folder with more."""

import gc
import os
import random
import re
import tracemalloc
from datetime import datetime
from pathlib import Path

import pytest

from kvfold.cext.text.token_cache import TokenCache
from kvfold.router.rendering import plain_chats, specializing, template
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.plain_chats import IN_FORM, NOT_PLAIN, PlainChats
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.template import ChatTemplate
from tests.captures import DATA

from .tiny_model import load_model, spell

MORE = os.getenv("KVFOLD_TEST_TEMPLATES")
FILES = sorted([*DATA.glob("*.jinja"), *(Path(MORE).glob("*.jinja") if MORE else ())])
ROLES = {"s": "system", "u": "user", "a": "assistant"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
TOOLS = [{"function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
OPTIONS = [
    {},
    {"tools": TOOLS},
    {"chat_template_kwargs": {"enable_thinking": False}, "cache_salt": "x"},
    {"add_generation_prompt": False, "reasoning_effort": "high"},
]
# Each is a template's loop, with `c` as a message's text.
SPECIALIZED = [
    "{{ '<s>' + c + '</s>' }}",
    "{{ 1 ~ c ~ none ~ c }}",
    "{{ c | trim }}|{{ c.lstrip('a\n').rstrip() }}|{{ c | string | trim('b') }}",
    "{{ (' a' + c + 'b ') | trim }}",
    "{% if c %}{{ c }}{% else %}empty{% endif %}",
    "{{ c or 'empty' }}{{ c | default('unset', true) }}",
    "{{ 'ab' in c }}{{ c.startswith('a') }}{{ c.endswith('b') }}{{ c != 'a' }}{{ c in ['b'] }}",
    "{{ c is string }}{{ c is iterable }}{{ c is mapping }}{{ c is none }}{{ c is sequence }}",
    "{{ c.split('ab')[-1] }}{{ c.replace('b', 'a') }}",
    "{{ c | trim | length > 0 }}{{ c | length == 0 }}",
    "{{ [c, 1, c] | join('-') }}",
    "{% set x %} {{ c }} {% endset %}{{ 'a ' in x }}{{ x | trim }}",
    "{% macro f(x) %}{{ x }}{% endmacro %}{% if f(c) | trim %}yes{% endif %}",
    "{% filter trim %}{{ c }}{% endfilter %}",
    "{{ messages | selectattr('content', 'eq', 'a') | map(attribute='role') | list | length }}",
    "{{ messages | map(attribute='content') | map('trim') | first }}",
]
LEFT_TO_JINJA = [
    "{{ c | length }}",
    "{{ c | length > 7 }}",
    "{{ c | length is odd }}",
    "{{ c[0] }}",
    "{{ c[:9] }}",
    "{{ c | lower }}",
    "{{ c.title() }}",
    "{{ c is lower }}",
    "{{ c | tojson }}",
    "{{ m }}",
    "{{ c | int }}",
    "{{ '%s' % c }}",
    "{{ '{}'.format(c) }}",
    "{{ 'a' | safe + c }}",
    "{{ c in 'ab' }}",
    "{{ c in {'a': 1} }}",
    "{{ c < 'b' }}",
    "{{ c.split() | length }}",
    "{{ c == messages[0].content }}",
    "{{ c.pieces }}",
    "{{ c | attr('run') }}",
    "{{ messages | sort(attribute='content') | length }}",
    "{% for letter in c %}{{ letter == '<' }}{% endfor %}",
    "{% macro f(x) %}{{ x }}{% endmacro %}{{ f(c) | length > 9 }}",
    "{% autoescape true %}{{ c }}{% endautoescape %}",
    "{{ ['a'] | random }}",
    "{% for _ in range(100) %}{{ c }}{% endfor %}",
]


def model(folder, source):
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    return load_model(folder, {"chat_template.jinja": source, "tokenizer_config.json": config})


def looping(folder, inside):
    return model(
        folder, "{% for m in messages %}{% set c = m.content %}" + inside + ";{% endfor %}"
    )


def chat(roles, text=lambda: "Hi", **options):
    return {"messages": [{"role": ROLES[role], "content": text()} for role in roles], **options}


def primed(tokenizer, body):
    chats = PlainChats(TokenCache())
    for _ in range(4):
        chats.ids(body, tokenizer, False)
    return chats


def agreeing(tokenizer, bits, roles, options, rounds):
    """Return how many random chats were rendered without Jinja, all as with it."""
    rng, count = random.Random(1), 0
    chats = primed(tokenizer, chat(roles, **options))
    for _ in range(rounds):
        body = chat(roles, lambda: "".join(rng.choices(bits, k=rng.randrange(4))), **options)
        if ids := chats.ids(body, tokenizer, False):
            assert [ids] == render(body, "chat", tokenizer), body
            count += 1
    return count


@pytest.mark.parametrize("inside", SPECIALIZED)
def test_a_specialized_template_gives_what_jinja_does(tmp_path, inside):
    assert agreeing(looping(tmp_path, inside), "ab <\né", "su", {}, 300) > 10


@pytest.mark.parametrize("inside", LEFT_TO_JINJA)
def test_any_other_use_of_a_text_is_left_to_jinja(tmp_path, inside):
    assert agreeing(looping(tmp_path, inside), "ab <", "su", {}, 30) == 0


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_whole_templates_agree_on_texts_made_of_their_own_strings(tmp_path, file):
    source = file.read_text()
    tokenizer = model(tmp_path, source)
    quoted = re.findall(r"'([^'\n]{1,25})'", source) + re.findall(r'"([^"\n]{1,25})"', source)
    bits = [*sorted(set(quoted)), *[" ", "\n", "word"] * (1 + len(quoted) // 20)]
    forms = [(roles, options) for roles in ("u", "su", "suau", "ssuua") for options in OPTIONS]
    counts = [agreeing(tokenizer, bits, *form, 40) for form in forms]
    assert any(counts) or "tojson" in source


def test_a_date_is_not_kept(tmp_path, monkeypatch):
    tokenizer = model(tmp_path, "{{ strftime_now('%Y') }}")
    chats = primed(tokenizer, chat("u"))
    later = type("Later", (), {"now": lambda: datetime(2100, 1, 1)})
    monkeypatch.setattr(template, "datetime", later)
    assert spell(chats.ids(chat("u"), tokenizer, False)) == "2100"


def test_a_form_is_known_only_with_its_own_salt_roles_and_options(tmp_path):
    tokenizer = looping(tmp_path, "{{ c }}{{ x }}")
    known = {"cache_salt": "a", "chat_template_kwargs": {"x": 1}}
    chats = primed(tokenizer, chat("u", **known))
    assert spell(chats.ids(chat("u", **known, max_tokens=5), tokenizer, False)) == "Hi1;"
    changes = [
        {"cache_salt": "b"},
        {"cache_salt": None},
        {"chat_template_kwargs": {"x": 1.0}},
        {"chat_template_kwargs": {"x": True}},
        chat("s"),
        chat("uu"),
    ]
    for change in changes:
        assert chats.ids(chat("u", **known) | change, tokenizer, False) is None


@pytest.mark.parametrize(
    "change",
    [
        *({name: 1} for name in NOT_PLAIN),
        {"cache_salt": 5},
        pytest.param({"cache_salt": "s" * 1025}, id="a long salt"),
        pytest.param({"documents": ["d" * plain_chats.MAX_OPTIONS_BYTES]}, id="long options"),
        {"tools": 2**70},
        {"messages": []},
        {"messages": ["Hi"]},
        {"messages": [{"role": [], "content": "Hi"}]},
        {"messages": [{"role": "user", "content": "Hi", "name": "Ann"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        {"messages": [{"role": "system", "content": "x-anthropic-billing-header: 1\nHi"}]},
        {"chat_template_kwargs": {"chat_template": "a"}},
    ],
    ids=str,
)
def test_other_chats_are_declined(tmp_path, change):
    tokenizer, body = looping(tmp_path, "{{ c }}"), chat("u") | change
    assert primed(tokenizer, body).ids(body, tokenizer, False) is None


def test_every_field_that_rendering_reads_is_accounted_for(tmp_path):
    read = set()

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

    render(Watched(chat("su")), "chat", looping(tmp_path, "{{ c }}"))
    assert read == {"messages", "cache_salt", *IN_FORM, *NOT_PLAIN}


def test_an_attempt_that_ran_out_of_time_is_made_again_but_rarely(tmp_path, monkeypatch):
    tokenizer, chats = looping(tmp_path, "{{ c }}"), PlainChats(TokenCache())
    runs, run = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: runs.append(1) or run(*given))
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", -1)
    assert not any(chats.ids(chat("u"), tokenizer, True) for _ in range(63))
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", 60)
    assert all(chats.ids(chat("u"), tokenizer, True) for _ in range(100))
    assert len(runs) == 5


def test_a_template_that_is_too_slow_for_the_loop_is_specialized_in_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", -1)
    tokenizer, chats = looping(tmp_path, "{{ c }}"), PlainChats(TokenCache())
    for on_loop in (False, True, False, True, False):
        chats.ids(chat("u"), tokenizer, on_loop)
    assert chats.ids(chat("u"), tokenizer, True)


def test_long_new_text_is_not_tokenized_on_the_event_loop(tmp_path):
    tokenizer, body = looping(tmp_path, "{{ c }}"), chat("u", lambda: "a" * 20_000)
    with pytest.raises(RenderError, match="event loop"):
        primed(tokenizer, chat("u")).ids(body, tokenizer, True)


def test_forms_are_forgotten_when_they_fill_their_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_chats, "CAPACITY_BYTES", 10_000)
    tokenizer = looping(tmp_path, "{{ c }}")
    chats = primed(tokenizer, chat("u"))
    assert chats.ids(chat("u"), tokenizer, False)
    for number in range(100):
        chats.ids(chat("u", cache_salt=str(number)), tokenizer, False)
    assert chats.ids(chat("u"), tokenizer, False) is None


@pytest.mark.parametrize("inside", ["{{ x }}{{ c }}", "{{ (x + c) | trim }}"])
@pytest.mark.parametrize("first", ["a", "😀"])
def test_forms_take_no_more_memory_than_is_counted(tmp_path, monkeypatch, inside, first):
    monkeypatch.setattr(plain_chats, "CAPACITY_BYTES", 1 << 20)
    tokenizer, chats, most = looping(tmp_path, inside), PlainChats(TokenCache(0)), 0
    tracemalloc.start()
    for number in range(60):
        body = chat("u", chat_template_kwargs={"x": f"{first}{number:10000}"})
        assert any(chats.ids(body, tokenizer, False) for _ in range(5))
        gc.collect()
        most = max(most, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert 0.8 < most / plain_chats.CAPACITY_BYTES < 1.2


def test_printed_strings_are_joined_once_and_not_as_each_comes():
    def printed():
        yield from ["a" * 1000] * 1000
        assert tracemalloc.get_traced_memory()[1] < 100_000

    tracemalloc.start()
    try:
        assert specializing._concat(printed()) == "a" * 1_000_000
    finally:
        tracemalloc.stop()
