"""Carries the trust of a template's literals through Jinja's operators, filters and string methods."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.filters import do_mark_safe
from jinja2.visitor import NodeTransformer

from corewise._text.taint import UNTRUSTED, Traced, is_traced, join, shadow_of, trusted, with_shadow

Markup: Any = type(do_mark_safe(""))


class _TracedMarkup(Markup, Traced):  # type: ignore[misc]
    """What the `safe` filter makes. It escapes any string that is added to it, as in transformers."""

    def __str__(self) -> str:
        return with_shadow(self, shadow_of(self))


class TaintTransformer(NodeTransformer):
    """Rewrites a template so that its literals are trusted. Its environment needs `filters`."""

    def __init__(self) -> None:
        self._literals: list[Traced] = []
        self.filters: dict[str, Callable[..., str]] = {
            "_literal": self._literals.__getitem__,
            "_concat": lambda values: join(map(str, values)),
        }

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match self.generic_visit(node):
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                self._literals.append(trusted(text))
                return filtered(nodes.Const(len(self._literals) - 1, lineno=node.lineno), "_literal")
            case nodes.Concat(nodes=pieces):
                return filtered(nodes.List(pieces, lineno=node.lineno), "_concat")
        return node


def filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def add(left: Any, right: Any) -> Any:
    total = left + right
    if not (isinstance(total, str) and (is_traced(left) or is_traced(right))):
        return total
    shadow = _escaped_shadow if isinstance(total, Markup) else shadow_of
    return _aligned(total, shadow(left) + shadow(right))


def call(operation: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces any operation that makes strings, by running it again on its operands' shadows.

    No untrusted text goes into that second run, so whatever it spells is the template's own.
    """
    result = operation(subject, *args, **kwargs)
    if not isinstance(result, str | list | tuple) or is_traced(result):
        return result
    pieces = result if isinstance(subject, str) and isinstance(result, list | tuple) else [result]
    if not (any(isinstance(piece, str) and not is_traced(piece) for piece in pieces) and _has_trust(subject)):
        return result
    named = {name: _shadow(value) for name, value in kwargs.items()}
    try:
        shadow = operation(_spaced_shadow(subject), *map(_shadow, args), **named)
    except (LookupError, TypeError, ValueError):  # it reads inside an operand, as '%(key)s' does
        return result
    return _aligned(result, shadow)


def _has_trust(value: object) -> bool:
    return any(map(is_traced, value if isinstance(value, list | tuple) else [value]))


def _shadow(value: object) -> Any:
    match value:
        case None | int() | float():
            return value
        case str():
            return Markup(shadow_of(value)) if isinstance(value, Markup) else shadow_of(value)
        case list() | tuple():
            return (list if isinstance(value, list) else tuple)(map(_shadow, value))
    return UNTRUSTED * len(str(value))


def _spaced_shadow(value: object) -> Any:
    """The shadow with the real whitespace kept, so that `indent` and `splitlines` treat both alike."""
    shadow = _shadow(value)
    if not isinstance(value, str) or UNTRUSTED not in shadow:
        return shadow
    pairs = zip(value, shadow, strict=True)
    return type(shadow)("".join(real if real.isspace() else shown for real, shown in pairs))


def _escaped_shadow(text: str) -> str:
    if isinstance(text, Markup):
        return shadow_of(text)
    pairs = zip(text, shadow_of(text), strict=True)
    return "".join(shown * len(Markup.escape(real)) for real, shown in pairs)


def _aligned(result: Any, shadow: Any) -> Any:
    """`result` with `shadow` attached. If their lengths differ, the result stays untrusted."""
    if isinstance(result, str) and isinstance(shadow, str) and len(result) == len(shadow):
        return with_shadow(result, shadow, _TracedMarkup if isinstance(result, Markup) else Traced)
    if type(result) in (list, tuple) and type(shadow) is type(result) and len(result) == len(shadow):
        return type(result)(map(_aligned, result, shadow))
    return result
