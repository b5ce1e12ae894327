"""Runs untrusted Jinja in transformers' dialect, sandboxed and within a `RenderBudget`.

Jinja's sandbox keeps a template from reaching Python, but not from looping or allocating without end.
A thread cannot be interrupted, so the template is metered instead: each value that it makes is charged
to a budget, and the few operations that can make a huge one in a single step are checked before they run.
"""

import functools
import inspect
import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sized, ValuesView
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType, MethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from corewise._errors import CorewiseError
from corewise._text import jinja_taint
from corewise._text.errors import RenderLimitError
from corewise._text.jinja_taint import TaintTransformer, filtered
from corewise._text.taint import Traced, join

MAX_SECONDS = 2.0
BASE_SIZE = 1_000_000  # characters that a value may have, beyond a multiple of the input's
MAX_INTEGER_BITS = 4096

_ITEM_SIZE = 8  # what a place in a container costs, in characters
_TRACED_SIZE = 64  # and what a piece of a traced string costs
_CONTAINERS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)
_FORMAT_FIELD = re.compile(r"%(?:\([^()]*\))?[^a-zA-Z%]*|\{[^}]*")

# These have no use in a prompt, and no cheap bound on their work.
_REMOVED_FILTERS = {"pprint", "striptags", "urlize", "wordwrap"}
_REMOVED_METHODS = {
    "encode",
    "expandtabs",
    "format_map",
    "rindex",
    "rpartition",
    "striptags",
    "to_bytes",
    "translate",
}


class OverBudgetError(Exception):
    pass


class RenderBudget:
    """The limits of one rendering: CPU time, the size of any value, and the total size of all values."""

    def __init__(self, inputs: object) -> None:
        self._max_size = BASE_SIZE + 8 * size_of(inputs)
        self._left = 256 * self._max_size  # templates that append to a string pay for all of it each time
        self._deadline = time.monotonic() + MAX_SECONDS
        self._cpu_deadline = time.thread_time() + MAX_SECONDS

    def charge(self, value: Any) -> Any:
        """Counts a value that the template has made against the budget, and returns it."""
        # The wall clock is cheaper to read, but only CPU time is fair on a busy machine.
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:
            raise OverBudgetError(f"it ran for more than {MAX_SECONDS:g} seconds")
        if isinstance(value, GeneratorType):
            return (self.charge(item) for item in value)
        if isinstance(value, int):
            _require_bits(value.bit_length())
        size = size_of(value, self._max_size)
        self.require(size)
        self._left -= size
        if self._left < 0:
            raise OverBudgetError("it used too much memory")
        return value

    def require(self, size: float) -> None:
        if size > self._max_size:
            raise OverBudgetError(f"it made a value of more than {self._max_size:,} characters")

    def precheck(self, operation: str, *operands: Any) -> None:
        """Refuses an operator, filter or string method whose result or work would be out of bounds."""
        match operation, *operands:
            case "split" | "rsplit" | "replace", Traced() as traced, str(separator), *_:
                self.require(traced.count(separator) * _TRACED_SIZE)
            case "split" | "rsplit" | "splitlines", Traced() as traced, *_:
                self.require(sum(map(str.isspace, traced)) * _TRACED_SIZE)
        match operation, *operands:
            case "**", int(base), int(exponent):
                _require_bits((abs(base).bit_length() - 1) * exponent)
            case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
                self.require(size_of(items, self._max_size) * count)
            case "replace", text, old, new, *_:
                self.require(str(text).count(str(old)) * len(str(new)))
            case "join", Sized() as items, separator, *_:
                self.require(size_of(items, self._max_size) + len(items) * len(str(separator)))
            case "indent", text, width, *_:
                self.require((len(str(text).splitlines()) + 1) * _width(width))
            case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice", _, int(count), *_:
                self.require(count * _ITEM_SIZE)
            case "round", _, int(digits), *_:
                _require_bits(abs(digits))
            case "sum", _, _, start if not isinstance(start, int | float):
                raise OverBudgetError("it used sum on something other than numbers")
            case ("%", str(text), *values) | ("format", text, *values):
                self.require(_formatted_size(str(text), size_of(values, self._max_size)))
            case "trim" | "strip" | "lstrip" | "rstrip" | "rsplit" | "rfind", str(text), str(other), *_:
                self.require(len(text) * len(other) / 1000)  # these search in quadratic time


def size_of(value: object, limit: float = float("inf")) -> int:
    """About how long `value` is when printed, counting shared parts each time. Gives up past `limit`."""
    size, pending = 0, [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 4
        elif isinstance(item, dict):
            size += len(item) * _ITEM_SIZE
            pending += [*item, *item.values()]
        elif isinstance(item, _CONTAINERS):
            size += len(item) * _ITEM_SIZE
            pending += () if isinstance(item, range) else item
        elif isinstance(item, MethodType):  # it prints its object
            pending.append(item.__self__)
    return size


def _require_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudgetError(f"it made a number of more than {MAX_INTEGER_BITS:,} bits")


def _width(indent: object) -> int:
    return indent if isinstance(indent, int) else len(str(indent))


def _formatted_size(text: str, values_size: int) -> int:
    """At most, every field prints all the values and is padded to the numbers in it."""
    fields = _FORMAT_FIELD.findall(text)
    if any("*" in field or re.search(r":.*\{", field, re.DOTALL) for field in fields):
        raise OverBudgetError("it took a format's width from a value")
    return sum(values_size + sum(map(int, re.findall(r"\d+", field))) for field in fields)


# Jinja hands its hooks nothing that belongs to one rendering. While a template compiles this is unset,
# so that filters fail, and Jinja leaves them for run time instead of folding them unmetered.
_budget: ContextVar[RenderBudget] = ContextVar("budget")


class SandboxedTemplate:
    def __init__(self, source: str, name: str) -> None:
        self._name = name
        environment = _Environment()
        try:
            tree = environment.parse(source)
            self.variables = _variables(tree) - environment.globals.keys()
            self.mentions = _mentions(tree)
            literals = TaintTransformer()
            literals.visit(_MeteringTransformer().visit(tree)).set_environment(environment)
            environment.filters |= literals.filters
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise CorewiseError(f"{name} has an error on line {error.lineno}: {error.message}") from None
        except Exception as error:
            raise CorewiseError(f"{name} cannot be compiled: {error!s:.300}. Use another template.") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """The output is `Traced`: the template's literals are trusted, and whatever variables were."""
        previous = _budget.set(RenderBudget(variables))
        try:
            return self._template.render(variables)
        except _RefusalError as error:
            raise CorewiseError(f"{self._name} refused these messages: {str(error)[:300]!r}") from None
        except Exception as error:
            raise (RenderLimitError if isinstance(error, OverBudgetError) else CorewiseError)(
                f"{self._name} failed: {str(error)[:300]!r}. Check the messages, or use another template."
            ) from None
        finally:
            _budget.reset(previous)


def _variables(tree: nodes.Template) -> set[str]:
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}


def _mentions(tree: nodes.Template) -> frozenset[str]:
    """The variables, attributes and strings that a template mentions."""
    attributes = (node.attr for node in tree.find_all(nodes.Getattr))
    strings = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return frozenset([*_variables(tree), *attributes, *strings])


class _MeteringTransformer(NodeTransformer):
    """Rewrites a template to charge the budget for work that passes none of the environment's hooks."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match self.generic_visit(node):
            case nodes.For(body=body, test=test) as loop:
                body.insert(0, nodes.ExprStmt(_charged(nodes.Const(None))))
                loop.test = test and _charged(test)
            case nodes.Output(nodes=pieces) | nodes.Concat(nodes=pieces):
                pieces[:] = map(_charged, pieces)
        match node:
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Concat() | nodes.Compare():
                return _charged(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _charged(node, "_charge_slice")
        return node


def _charged(node: nodes.Node, charge: str = "_charge") -> nodes.Filter:
    return filtered(node, charge)


def _charge_slice(value: Any) -> Any:
    """A slice is no larger than its source, so the messages in one need not be measured again."""
    _budget.get().charge(value if isinstance(value, str) else range(len(value)))
    return value


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        filters = {name: self.filters[name] for name in self.filters.keys() - _REMOVED_FILTERS}
        self.filters = {name: _metered(name, function) for name, function in filters.items()}
        self.filters |= {"tojson": _tojson, "_charge": _charge, "_charge_slice": _charge_slice}
        self.tests = {name: _metered(name, function) for name, function in self.tests.items()}
        self.globals |= {"namespace": _Namespace, "raise_exception": _refuse, "strftime_now": _strftime_now}
        del self.globals["lipsum"]

    def concat(self, pieces: Iterable[str]) -> str:
        return _join(pieces)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        removed = attr in _REMOVED_METHODS and callable(value)
        return not removed and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        # Jinja returns this wrapper without asking whether the attribute is safe.
        wrapper = super().wrap_str_format(value)
        return None if wrapper and value.__name__ in _REMOVED_METHODS else wrapper

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # by far the most common, and it can only double
            return _charge(jinja_taint.add(left, right))
        _budget.get().precheck(operator, left, right)
        return _charge(jinja_taint.call(self.binop_table[operator], left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        if not isinstance(text := getattr(method, "__self__", None), str):
            return _charge(super().call(context, function, *args, **kwargs))

        def run(subject: str, /, *args: Any, **kwargs: Any) -> Any:
            operands = (*args, subject) if method.__name__ == "join" else (subject, *args)
            _budget.get().precheck(method.__name__, *operands, *kwargs.values())
            bound = function if subject is text else self.getattr(subject, method.__name__)
            return bound(*args, **kwargs)

        named = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
        return _charge(jinja_taint.call(run, text, *map(_sized, args), **named))


def _metered(name: str, function: Any) -> Callable[..., Any]:
    hidden = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its own state first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget, state, args = _budget.get(), args[:hidden], args[hidden:]

        def run(*args: Any, **kwargs: Any) -> Any:
            operands = _in_order(function, args, kwargs) if kwargs or name in ("indent", "join") else args
            budget.precheck(name, *operands)
            return function(*state, *args, **kwargs)

        return budget.charge(
            jinja_taint.call(run, *(map(_sized, args) if name == "join" else args), **kwargs)
        )

    return metered


def _in_order(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A filter's operands by position, defaults included, however the template passed them."""
    signature = inspect.signature(function)
    state = [None] * hasattr(inspect.unwrap(function), "jinja_pass_arg")
    bound = signature.bind(*state, *args, **kwargs)
    bound.apply_defaults()
    return (*bound.args[len(state) :], *bound.kwargs.values())


def _sized(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _charge(value: Any) -> Any:
    return _budget.get().charge(value)


def _join(pieces: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        size += len(piece)
        budget.require(size)
        kept.append(piece)
    return str(budget.charge(join(kept)))


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    _budget.get().precheck("indent", "", indent)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _join(encoder.iterencode(value))


def _strftime_now(format: str) -> str:
    _budget.get().precheck("%", format)
    return datetime.now().strftime(format)


class _RefusalError(TemplateError):
    """The template's own objection to the messages."""


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(str(message))


class _Namespace(Namespace):
    """Prints without its contents, which can grow after it has been charged for."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
