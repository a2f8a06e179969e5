"""Specializes a chat template for everything but the messages' texts, by symbolic execution.

Jinja runs once, with a `_Symbol` for each text. A symbol can be joined to strings, printed and
stripped, and it answers a few questions as a sample text would. What is left is a list of those
steps, and of the pieces that were printed. Texts that give the same answers take the same path
through the template, so the pieces are its output. Any other use of a symbol ends the attempt.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from sys import getsizeof
from typing import Any, NamedTuple, NoReturn

from jinja2 import Undefined, nodes
from jinja2.visitor import NodeTransformer

from .template import ChatTemplate, Sandbox, run_timed, strftime_now

MAX_USES = 32  # steps and prints of one text, which bounds the time that rendering takes
MAX_PIECES = 1024

# These would see printed text that has not passed through `_concat`.
_REFUSED_NODES = (nodes.Block, nodes.EvalContextModifier)
# These only pass a value's items on, or hand them to another filter or test.
_BLIND_FILTERS = frozenset(
    """
    d default first in_time items last list map reject rejectattr reverse select selectattr
    """.split()  # noqa: SIM905
)
# These have the same answer for every string.
_TESTS_OF_TYPE = frozenset(
    """
    boolean callable defined false float integer iterable mapping none number sequence string true
    undefined
    """.split()  # noqa: SIM905
)
_COMPARISONS = frozenset({"==", "!=", "eq", "equalto", "ne", "in"})  # a symbol records them


class _Step(NamedTuple):
    function: Callable[..., Any]
    text: int  # the number of its first argument; results are numbered after the messages' texts
    arguments: tuple[Any, ...]
    answer: bool | None  # None if it makes a new text


class Specialized:
    """What is left of a template. It is immutable, so threads may share one."""

    __slots__ = ("_literals", "_pick", "_steps", "size")

    def __init__(self, steps: Iterable[_Step], pieces: Sequence[str | int]) -> None:
        self._steps = list(steps)
        self._literals = [piece for piece in pieces if isinstance(piece, str)]
        from_end = iter(range(-len(self._literals), 0))
        numbers = [next(from_end) if isinstance(piece, str) else piece for piece in pieces]
        self._pick = operator.itemgetter(*numbers)
        arguments = [each for step in self._steps for each in (step, *step.arguments)]
        self.size = sum(64 + getsizeof(each) for each in (*pieces, *arguments))  # roughly, in bytes

    def render(self, texts: list[str]) -> str | None:
        """Return the output, or None if these texts take another path. It extends `texts`."""
        for function, text, arguments, answer in self._steps:
            result = function(texts[text], *arguments)
            if answer is None:
                texts.append(result)
            elif result is not answer:
                return None
        texts += self._literals
        return "".join(self._pick(texts))


class Specializer:
    """A template that is compiled to run on symbols."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._compiled = None
        with suppress(_Unsupported):  # Jinja applies filters to constants as it compiles
            tree = _TildesAsFilters().visit(_SANDBOX.parse(template.source))
            if not any(tree.find_all(_REFUSED_NODES)):
                self._compiled = _SANDBOX.compile_timed(tree)

    def specialize(
        self, variables: Mapping[str, Any], places: Sequence[tuple[Any, str]], on_loop: bool
    ) -> Specialized | None:
        """Return the template for any texts at `places`, or None if it cannot be had in time.

        A place is a dict within `variables` and a key, which holds a sample and is overwritten.
        """
        if self._compiled is None:
            return None
        samples = [owner[key] for owner, key in places]
        run = _Run(samples)
        try:
            expected = self._template.render(variables, on_loop)
            for number, (owner, key) in enumerate(places):
                owner[key] = _Symbol(run, (number,))
            variables = {"strftime_now": run.now, **variables}
            specialized = run.finish(run_timed(self._compiled, variables, on_loop))
        except (_Unsupported, Exception):
            return None
        return specialized if specialized.render(samples) == expected else None


class _Unsupported(BaseException):
    """The template does something else with a text. Jinja would swallow some Exceptions."""


def _unsupported(*arguments: object, **named: object) -> NoReturn:
    raise _Unsupported


class _Run:
    """The steps that one run takes, and the texts that they give for the samples."""

    def __init__(self, samples: Sequence[str]) -> None:
        self._texts = list(samples)
        self._origins = list(range(len(samples)))  # for each text, the message that it is from
        self._uses: Counter[int] = Counter()
        self._steps: list[_Step] = []
        # An answer or a text's number. A symbol would make a cycle, which would keep the texts.
        self._results: dict[object, bool | int] = {}

    def apply(self, function: Callable[..., Any], text: int, *arguments: Any) -> Any:
        """Return the sample's answer, or a symbol if the result is a text."""
        if not all(type(argument) is str or argument is None for argument in arguments):
            raise _Unsupported
        if (key := (function, text, arguments)) not in self._results:
            self._use(text)
            result = function(self._texts[text], *arguments)
            self._steps.append(_Step(*key, None if isinstance(result, str) else result))
            if isinstance(result, str):
                self._texts.append(result)
                self._origins.append(self._origins[text])
                result = len(self._texts) - 1
            self._results[key] = result
        result = self._results[key]
        return result if isinstance(result, bool) else _Symbol(self, (result,))

    def now(self, format: str) -> Any:
        return self.apply(_now, 0, format)

    def finish(self, output: "str | _Symbol") -> Specialized:
        pieces = output.pieces if isinstance(output, _Symbol) else (output,)
        for piece in pieces:
            if isinstance(piece, int):
                self._use(piece)
        return Specialized(self._steps, ["", *pieces])  # of one item, `itemgetter` gives no tuple

    def _use(self, text: int) -> None:
        self._uses[origin := self._origins[text]] += 1
        if self._uses[origin] > MAX_USES:
            raise _Unsupported


def _now(_: str, format: str) -> str:
    return strftime_now(format)


def _between(text: str, before: str, after: str) -> str:
    return before + text + after


class _Symbol:
    """A string that is made of known strings, and of the texts with those numbers."""

    __slots__ = ("pieces", "run")

    def __init__(self, run: _Run, pieces: tuple[str | int, ...]) -> None:
        self.run, self.pieces = run, pieces

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        (text, *others) = (piece for piece in self.pieces if isinstance(piece, int))
        if others:
            raise _Unsupported
        if len(self.pieces) == 1:
            return self.run.apply(function, text, *arguments)
        ends = self.pieces[0], self.pieces[-1]
        before, after = (end if isinstance(end, str) else "" for end in ends)
        return self.run.apply(_between, text, before, after).apply(function, *arguments)

    def method(self, name: str) -> Callable[..., Any]:
        if name in ("strip", "lstrip", "rstrip", "startswith", "endswith"):
            return lambda *arguments: self.apply(getattr(str, name), *arguments)
        if name == "split":
            return lambda separator: [self._without(separator)]
        if name == "replace":
            return lambda old, new: self._without(old, new)
        raise _Unsupported

    def _without(self, part: str, other: str = "") -> "_Symbol":
        if part in self or type(other) is not str:
            raise _Unsupported
        return self

    def __add__(self, other: object) -> "str | _Symbol":
        return _concat((self, other))

    def __radd__(self, other: object) -> "str | _Symbol":
        return _concat((other, self))

    def __contains__(self, part: object) -> Any:
        return self.apply(operator.contains, part)

    def __eq__(self, other: object) -> Any:
        return other is self or self.apply(operator.eq, other)

    def __bool__(self) -> bool:
        return any(isinstance(piece, str) for piece in self.pieces) or self != ""

    __getattr__ = __getitem__ = __iter__ = __len__ = __hash__ = _unsupported
    __str__ = __repr__ = __format__ = _unsupported


class _Length:
    """A symbol's length, which can only be compared with 0."""

    def __init__(self, symbol: _Symbol) -> None:
        self._symbol = symbol

    def __gt__(self, other: object) -> bool:
        if type(other) is not int or other != 0:
            raise _Unsupported
        return bool(self._symbol)

    def __eq__(self, other: object) -> bool:
        return not self > other

    __getattr__ = __bool__ = __hash__ = __str__ = __repr__ = __format__ = _unsupported


def _length(value: Any) -> "int | _Length":
    return _Length(value) if type(value) is _Symbol else len(value)


class _Printed(str):
    """Carries a symbol through the `str()` that Jinja puts around whatever it prints."""

    symbol: _Symbol

    def __str__(self) -> str:
        return self


def _printed(value: Any) -> Any:
    if type(value) is not _Symbol:
        return value
    printed = _Printed()
    printed.symbol = value
    return printed


def _concat(values: Iterable[Any]) -> "str | _Symbol":
    run = None
    pieces: list[str | int] = []
    known: list[str] = []  # since the last text; adding each to the rest would be quadratic
    for each in values:
        value = each.symbol if type(each) is _Printed else each
        if type(value) is _Symbol:
            run, more = value.run, value.pieces
        elif type(value) is str:
            more = (value,)
        else:  # such as Markup, which would escape a text
            raise _Unsupported
        for piece in more:
            if isinstance(piece, str):
                known.append(piece)
            else:
                pieces += "".join(known), piece
                known.clear()
        if len(pieces) > MAX_PIECES:
            raise _Unsupported
    rest = "".join(known)
    return _Symbol(run, tuple(each for each in (*pieces, rest) if each != "")) if run else rest


def _tilde(values: list[Any]) -> "str | _Symbol":
    return _concat(value if type(value) is _Symbol else str(value) for value in values)


class _TildesAsFilters(NodeTransformer):
    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        operands = nodes.List([self.visit(each) for each in node.nodes], lineno=node.lineno)
        return nodes.Filter(operands, "~", [], [], None, None, lineno=node.lineno)


def _is_known(value: Any) -> bool:
    """Return whether `value` is sure to hold no symbol."""
    if type(value) is dict:
        return all(map(_is_known, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_known, value))
    return value is None or type(value) in (str, int, float, bool, Undefined)


def _guarded(name: str, function: Any, is_test: bool) -> Any:
    """Return the filter or test for symbols. Most could tell one from a string, so get none."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # the context, or the like

    @wraps(function)
    def guarded(*arguments: Any, **named: Any) -> Any:
        value, *rest = arguments[skipped:]
        if is_test and name in _TESTS_OF_TYPE and type(value) is not _Length:
            return function("" if type(value) is _Symbol else value, *rest, **named)
        if not (is_test or named):
            if type(value) is _Symbol and name == "trim":
                return value.apply(str.strip, *rest)
            if type(value) is _Symbol and name == "string" and not rest:
                return value
            if type(value) is list and name == "join" and len(rest) == 1 and type(rest[0]) is str:
                return _tilde([each for item in value for each in (rest[0], item)][1:])
        if not _is_known([value, rest, named]):
            raise _Unsupported
        return function(*arguments, **named)

    return function if name in (_COMPARISONS if is_test else _BLIND_FILTERS) else guarded


class _SymbolicSandbox(Sandbox):
    concat = staticmethod(_concat)  # type: ignore[assignment]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is not _Symbol:
            return super().getattr(obj, attribute)
        return obj.method(attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is _Symbol or type(argument) in (_Symbol, _Length):
            raise _Unsupported
        return super().getitem(obj, argument)


def _new_sandbox() -> Sandbox:
    made = _SymbolicSandbox.like_transformers()
    made.finalize = _printed
    made.filters = {name: _guarded(name, each, False) for name, each in made.filters.items()}
    made.tests = {name: _guarded(name, each, True) for name, each in made.tests.items()}
    made.filters |= {"~": _tilde, "count": _length, "length": _length}
    made.filters["random"] = made.globals["lipsum"] = _unsupported  # they differ from run to run
    return made


_SANDBOX = _new_sandbox()
