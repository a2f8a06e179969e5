"""Runs a model's chat template, which is untrusted Jinja, in a sandbox like transformers'."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_RUN_S = 10.0  # nobody waits so long, and a runaway would keep its thread and take the GIL
MAX_RUN_ON_LOOP_S = 0.002
_DEADLINE = "the deadline"  # a variable that no template can name
_OF_A_DICT = frozenset(dir(dict))
_OF_A_LOOP = frozenset({"first", "last", "index", "index0"})


class ChatTemplate:
    """A compiled template, and the things that vLLM infers from its source."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._compiled = _SANDBOX.compile_timed(_SANDBOX.parse(source))
        self.takes_parts = _loops_over_content(_SANDBOX.parse(source))
        self.knows_developer = any(f"{quote}developer{quote}" in source for quote in "'\"")

    def render(self, variables: Mapping[str, Any], on_loop: bool = False) -> str:
        return run_timed(self._compiled, variables, on_loop)

    @cached_property
    def wants_system_first(self) -> bool:
        """Return whether a late system message fails in bare Jinja, which is vLLM's own test."""
        messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        bare = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        variables = {"messages": messages, _DEADLINE: time.monotonic() + MAX_RUN_S}
        try:
            bare.from_string(self.source).render(variables, add_generation_prompt=False)
        except Exception:
            return True
        return False


def run_timed(template: Template, variables: Mapping[str, Any], on_loop: bool) -> str:
    """Return the output of a template from `compile_timed`."""
    deadline = time.monotonic() + (MAX_RUN_ON_LOOP_S if on_loop else MAX_RUN_S)
    context = template.new_context({**variables, _DEADLINE: deadline})
    try:
        return template.environment.concat(template.root_render_func(context))
    finally:  # macros are in a cycle with it, which would keep hundreds of chats in memory
        context.parent.clear()
        context.vars.clear()


class Sandbox(ImmutableSandboxedEnvironment):
    @classmethod
    def like_transformers(cls) -> Self:
        made = cls(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        made.filters.update(tojson=_tojson, in_time=_in_time)
        made.globals.update(raise_exception=_refuse, strftime_now=strftime_now)
        return made

    def compile_timed(self, tree: nodes.Template) -> Template:
        """Return a template that only `run_timed` can run. It changes `tree`."""
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        compiled = self.from_string(tree)
        compiled.globals = dict(compiled.globals)  # quicker to copy at each run
        return compiled

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return what the sandbox would, but skip its many checks in the usual cases."""
        if type(obj) is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _OF_A_LOOP:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().call(context, _in_time(context, function), *args, **kwargs)


@pass_context
def _in_time(context: Context, value: Any) -> Any:
    """Return `value`, or raise after the deadline. Every call and loop of a template comes here."""
    if time.monotonic() > context[_DEADLINE]:
        raise TimeoutError
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; here they just pass through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


@pass_context
def _tojson(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return `value` as JSON. Jinja's filter sorts keys and escapes HTML, which changes tokens."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    # With an indent, each item costs as much as it is deep, so a short body can take seconds.
    pieces, texts = encoder.iterencode(value), []
    while text := "".join(islice(pieces, 64)):
        texts.append(_in_time(context, text))
    return "".join(texts)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


_SANDBOX = Sandbox.like_transformers()


def _path(node: nodes.Node | None) -> str:
    """Return what an expression reads, such as `message.content`, through filters and slices."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=key):
            return f"{name}.{key}"
        case nodes.Getattr(node=base, attr=key):
            return f"{_path(base)}.{key}"
        case nodes.Getitem(node=base, arg=nodes.Const(value=field)):
            return f"{_path(base)}.{field}"
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _path(inner)
    return ""


def _names_for_messages(tree: nodes.Template) -> set[str]:
    """Return `messages`, and every variable or namespace field that is assigned from it."""
    copies = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _path(assignment.target), assignment.node
        copies.append((target, _path(value)))
        if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            copies += [(f"{target}.{field.key}", _path(field.value)) for field in value.kwargs]
    names = {"messages"}
    while found := {target for target, origin in copies if target and origin in names} - names:
        names |= found
    return names


def _loops_over_content(tree: nodes.Template) -> bool:
    """Return whether the template wants content as a list of parts, by vLLM's test.

    It is a heuristic, and its misses count too: the engine then passes a string, and so must we.
    """
    messages = _names_for_messages(tree)
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_path(loop.target)}.content" for loop in loops if _path(loop.iter) in messages}
    # A bare name counts in a macro if a call passes content for it, and elsewhere if it says so.
    bare_names = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        passed: list[tuple[str, nodes.Expr]] = []
        for call in tree.find_all(nodes.Call):
            if _path(call.node) == macro.name:
                passed += zip((arg.name for arg in macro.args), call.args, strict=False)
                passed += ((keyword.key, keyword.value) for keyword in call.kwargs)
        parameters = {name for name, value in passed if _path(value) in contents}
        bare_names |= {id(loop): parameters for loop in macro.find_all(nodes.For)}
    return any(
        _path(loop.iter) in contents
        or (isinstance(loop.iter, nodes.Name) and loop.iter.name in bare_names[id(loop)])
        for loop in loops
    )
