"""Binds a traced function to NumPy arrays, compiling it for their layouts.

Positional arguments are arrays, `None`, or dicts and named tuples of those; the function gets an `Array`
in place of each array. Keyword arguments are constants of the trace, told apart by their `repr`.
"""

import ctypes
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._cache import file_digest, source_digest
from corewise._jit import compiler
from corewise._jit.isa import Isa
from corewise._jit.memory import Array, dense
from corewise._jit.tracing import Trace, TraceError
from corewise._jit.types import Type, i64, pointer
from corewise._jit.values import Value

_SOURCES = ("_jit/*.py", "_runtime/*.py", "_quant/*.py", "_kernels/*.py")
"""All that a trace may call. Hashing the source is far quicker than tracing it."""

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class _Layout(NamedTuple):
    """What is compiled in about an array: all but its address and the length of its first axis."""

    type: Type
    item_shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_Layout":
        assert array.shape[-1] <= 1 or array.strides[-1] == array.itemsize, "the last axis must be dense"
        return cls(Type.of(array.dtype), array.shape[1:], (*array.strides[:-1], array.itemsize))


@dataclass(frozen=True, eq=False)
class Call:
    """Compiled code and its arguments, which stay alive as long as it does."""

    name: str
    code: compiler.Code
    words: NDArray[np.uint64]
    """The address and length of each array."""
    arrays: list[NDArray[Any]]

    def __call__(self, scratch: int = 0, context: int = 0) -> None:
        """Runs on this thread, with the GIL released. `scratch` and `context` are addresses."""
        assert scratch or not self.code.scratch_bytes
        _Entry(self.code.address)(self.words.ctypes.data, scratch, context)


def context() -> Value:
    """The pointer that the caller passed beside the arguments."""
    return Value(pointer, "%context")


def bind(function: Callable[..., None], isa: Isa, /, *arguments: Any, **constants: Any) -> Call:
    source = inspect.unwrap(function)
    if source.__closure__:
        raise TraceError(f"{source.__name__} is a closure, which the cache cannot see into; pass constants")
    arrays: list[NDArray[Any]] = []

    def describe(array: NDArray[Any]) -> _Layout:
        arrays.append(array)
        return _Layout.of(array)

    layouts = _map_arrays(describe, arguments)
    origin = (
        source_digest(*_SOURCES),
        file_digest(source.__code__.co_filename),
        source.__code__.co_firstlineno,
    )
    description = repr((origin, isa, layouts, sorted(constants.items())))
    code = compiler.load(source.__name__, description, lambda: trace(function, isa, *arguments, **constants))
    words = np.array([(array.ctypes.data, len(array)) for array in arrays], np.uint64)
    return Call(source.__name__, code, words, arrays)


def trace(function: Callable[..., None], isa: Isa, /, *arguments: Any, **constants: Any) -> Trace:
    result = Trace(isa)
    with result.recording():
        words = dense(Value(pointer, "%arguments"), i64, 1 << 16, 2)
        slots = count()

        def receive(array: NDArray[Any]) -> Array:
            slot, layout = next(slots), _Layout.of(array)
            base = words.view(pointer)[slot, 0]
            return Array(base, layout.type, words[slot, 1], layout.item_shape, layout.strides)

        function(*_map_arrays(receive, arguments), **constants)
    return result


def _map_arrays(convert: Callable[[NDArray[Any]], Any], tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, np.ndarray):
        return convert(tree)
    if isinstance(tree, dict):
        return {name: _map_arrays(convert, tree[name]) for name in sorted(tree)}
    if isinstance(tree, tuple):
        items = [_map_arrays(convert, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    raise TraceError(f"a positional argument must hold arrays, not {type(tree).__name__}; pass a keyword")
