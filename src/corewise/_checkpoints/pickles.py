"""Reads the pickles that `torch.save` writes for a table of tensors, and no others.

Nothing is imported or called: a name in the file becomes an inert `Global`, and a call is a pattern to match.
Python's own unpickler would not do even with an allow-list, since a few bytes can make it allocate gigabytes
or hash for ever. Here every step takes bounded time, as only short strings are ever hashed or compared.
"""

import pickletools
from dataclasses import dataclass
from typing import Any, BinaryIO

from corewise._checkpoints.arrays import CorruptFileError
from corewise._checkpoints.fields import quote

MAX_STEPS = 500_000  # a tensor takes about 40
MAX_TEXT = 1000

_STORAGE_TYPES = {
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.DoubleStorage": "F64",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}
_TABLE = "collections.OrderedDict"
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_ALLOWED = {*_STORAGE_TYPES, _TABLE, _TENSOR, *_PARAMETERS}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True, eq=False)
class Global:
    name: str


@dataclass(frozen=True)
class PickledStorage:
    """What PyTorch calls a storage: `length` items of the type `code`, filed under `key`."""

    key: str
    code: str
    length: int


@dataclass(frozen=True, eq=False)
class PickledTensor:
    """A tensor as the file claims it. `start` and `strides` count items."""

    buffer: PickledStorage
    start: int
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def unpickle(stream: BinaryIO) -> object:
    """The next pickle, made of dicts, lists, tuples, plain values and the classes above."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == MAX_STEPS:
                raise CorruptFileError(f"its pickle has over {MAX_STEPS:,} instructions, the limit")
            machine.step(opcode.name, argument)
        (result,) = machine.stack
    except (ValueError, LookupError, OverflowError, DeprecationWarning):  # the last is for a bad escape
        raise CorruptFileError("its pickle is truncated or malformed") from None
    return result


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        if isinstance(argument, str) and len(argument) > MAX_TEXT:
            raise CorruptFileError(f"its pickle has a name of over {MAX_TEXT:,} characters, the limit")
        match opcode:
            case "BINPUT" | "LONG_BINPUT" if argument < MAX_STEPS:
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._marked.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self._top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                if not all(isinstance(key, str) for key in items[::2]):
                    raise CorruptFileError("its pickle has a table whose keys are not names")
                self._top(dict).update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # a state dict's `_metadata`, the versions of its modules
                self._pop(1)
                self._top(dict)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._make(opcode, argument)  # which may bring back an outer stack
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> object:
        match opcode:
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "BINUNICODE" | "SHORT_BINUNICODE":
                return argument
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "GLOBAL":
                return _global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "BINPERSID":
                return _buffer(*self._pop(1))
            case "REDUCE":
                return _call(*self._pop(2))
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
        raise CorruptFileError(
            f"its pickle has an instruction ({opcode}) that a table of tensors does not need"
        )

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items

    def _top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise ValueError
        return self.stack[-1]


def _global(module: object, name: object) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError
    if (path := f"{module}.{name}") not in _ALLOWED:
        raise CorruptFileError(
            f"it needs {quote(path)}, but only plain tensors are read, and no file's code is run"
        )
    return Global(path)


def _buffer(identity: object) -> PickledStorage:
    match identity:
        # The fourth member is a device. Only the legacy format has a sixth.
        case ("storage", Global(kind), str(key), _, int(length)) | (
            "storage", Global(kind), str(key), _, int(length), None,
        ) if kind in _STORAGE_TYPES and 0 <= length < 2**63:  # fmt: skip
            return PickledStorage(key, _STORAGE_TYPES[kind], length)
    raise CorruptFileError("its pickle refers to something other than a tensor's storage")


def _call(function: object, arguments: object) -> object:
    name = function.name if isinstance(function, Global) else None
    match arguments:
        case () if name == _TABLE:
            return {}
        # The last two concern gradients. A seventh would flag the values as negated or conjugated.
        case (PickledStorage() as buffer, int(start), tuple(shape), tuple(strides), _, _) if name == _TENSOR:
            return PickledTensor(buffer, start, shape, strides)
        case (PickledTensor() as view, *_) if name in _PARAMETERS:
            return view
    raise CorruptFileError("its pickle makes something other than a plain tensor")
