"""Compiles a traced function for the layouts of its NumPy arguments, through the disk cache.

Positional arguments are arrays, `None`, or dicts and named tuples of those; the function gets an `Array`
in place of each array. Keyword arguments are constants of the trace, told apart by their `repr`.
"""

import ctypes
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from corewise._cache import file_digest, kernels_folder, source_digest
from corewise._runtime.atomic import write_atomically
from corewise._runtime.jit.isa import HOST_TRIPLE, Isa
from corewise._runtime.jit.linker import Linkage, link
from corewise._runtime.jit.memory import Array, dense
from corewise._runtime.jit.tracing import ENTRY, Trace, TraceError, Type, i64, pointer
from corewise._runtime.jit.values import Value

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
_DIGEST_BYTES = 32

_SOURCES = ("_runtime/**/*.py", "_kernels/**/*.py")
"""Every file that a trace may call into. Hashing the source is far quicker than tracing it."""

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True)
class Code:
    """An object file, and the scratch memory that a thread needs to run it."""

    image: bytes
    scratch_bytes: int

    @property
    def address(self) -> int:
        return int(self._library[ENTRY])

    @cached_property
    def _library(self) -> Any:
        return link(self.image, ENTRY, Linkage.of(HOST_TRIPLE))


_lock = threading.Lock()
_loaded: dict[str, Code] = {}


def load(name: str, description: str, trace: Callable[[], Trace]) -> Code:
    """A function's code, from memory, the disk cache or the compiler. `description` is its cache key."""
    toolchain = (LLVM_VERSION, _host_cpu())
    key = f"{name}-{hashlib.sha256(f'{toolchain}{description}'.encode()).hexdigest()[:32]}"
    if key in _loaded:  # without waiting for another thread's compilation
        return _loaded[key]
    with _lock:
        if key not in _loaded:
            path = kernels_folder() / f"{key}.o"
            code = _read(path)
            if code is None:
                code = _compile(trace(), key)
                _write(path, code)
            _loaded[key] = code
        return _loaded[key]


def assembly(trace: Trace) -> str:
    machine = _machine(trace.isa)
    return str(machine.emit_assembly(_optimized(trace, machine)))


@cache
def _host_cpu() -> str:
    """Every call into llvmlite takes its one lock, which another thread's compilation holds for seconds."""
    return str(llvm.get_host_cpu_name())


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> Code | None:
    """A cached kernel is its object file, its scratch size in eight bytes, and a checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    if checksum != _checksum(path, content):
        return None
    with suppress(OSError):
        os.utime(path)  # `corewise cache` goes by the last use
    return Code(content[:-8], int.from_bytes(content[-8:]))


def _write(path: Path, code: Code) -> None:
    content = code.image + code.scratch_bytes.to_bytes(8)
    with suppress(OSError), write_atomically(path) as file:  # without a cache, the next start compiles again
        file.write(content + _checksum(path, content))


@cache
def _initialize(triple: str) -> None:
    if triple == HOST_TRIPLE:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def _machine(isa: Isa) -> Any:
    """The baseline CPU plus the ISA's features, so that choosing an ISA rules out every later instruction."""
    _initialize(isa.triple)
    linkage = Linkage.of(isa.triple)
    features = ",".join(f"+{feature}" for feature in (*isa.features, *linkage.features))
    return llvm.Target.from_triple(linkage.triple).create_target_machine(
        features=features, opt=3, reloc=linkage.relocation_model, codemodel=linkage.code_model
    )


def _optimized(trace: Trace, machine: Any) -> Any:
    tune_cpu = _host_cpu() if trace.isa.triple == HOST_TRIPLE else "generic"
    module = llvm.parse_assembly(trace.module(tune_cpu, Linkage.of(trace.isa.triple).attributes))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # Kernels unroll and vectorize explicitly.
    options.loop_unrolling = options.loop_vectorization = False
    options.loop_interleaving = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _compile(trace: Trace, key: str) -> Code:
    machine = _machine(trace.isa)
    if folder := os.environ.get("COREWISE_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{key}.ll").write_text(str(_optimized(trace, machine)))
        Path(folder, f"{key}.s").write_text(assembly(trace))
    return Code(bytes(machine.emit_object(_optimized(trace, machine))), trace.scratch_bytes)


class _Layout(NamedTuple):
    """The part of an array that is compiled in: all but its address and the length of its first axis."""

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
    code: Code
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
    """Compiles `function` for the layouts of these arrays, or loads it from the cache, and binds them."""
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
    code = load(source.__name__, description, lambda: trace(function, isa, *arguments, **constants))
    words = np.array([(array.ctypes.data, len(array)) for array in arrays], np.uint64)
    return Call(source.__name__, code, words, arrays)


def trace(function: Callable[..., None], isa: Isa, /, *arguments: Any, **constants: Any) -> Trace:
    """Runs `function` on symbolic arrays, to record its IR."""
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
