"""From IR to machine code that can be called, by way of the disk cache."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from corewise._cache import kernels_folder, write_atomically
from corewise._jit.isa import Isa
from corewise._jit.tracing import ENTRY, SCRATCH_BYTES, Trace

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Code:
    address: int
    scratch_bytes: int
    library: Any
    """Keeps the machine code mapped."""


_serials = count()
_lock = threading.Lock()
_loaded: dict[str, Code] = {}


def load(name: str, description: str, trace: Callable[[], Trace]) -> Code:
    """The code for a function. `description` must hold all that its trace depends on."""
    toolchain = (LLVM_VERSION, llvm.get_process_triple(), llvm.get_host_cpu_name())
    key = f"{name}-{hashlib.sha256(f'{toolchain}{description}'.encode()).hexdigest()[:32]}"
    with _lock:
        if key not in _loaded:
            path = kernels_folder() / f"{key}.o"
            image = _read(path)
            if image is None:
                image = _compile(trace(), key)
                _write(path, image)
            _loaded[key] = _link(image)
        return _loaded[key]


def assembly(trace: Trace) -> str:
    machine = _machine(trace.isa)
    return str(machine.emit_assembly(_optimized(trace, machine)))


def _checksum(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    image, checksum = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return image if checksum == _checksum(path, image) else None


def _write(path: Path, image: bytes) -> None:
    with suppress(OSError), write_atomically(path) as file:  # without a cache, the next start compiles again
        file.write(image + _checksum(path, image))


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _machine(isa: Isa) -> Any:
    """The baseline CPU plus the set's features, so that naming a set rules out every later instruction."""
    _initialize()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        features=",".join(f"+{feature}" for feature in sorted(isa.features)),
        opt=3,
        reloc="pic",
        codemodel="small",
    )


def _optimized(trace: Trace, machine: Any) -> Any:
    module = llvm.parse_assembly(trace.module(tune_cpu=llvm.get_host_cpu_name()))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # Kernels say for themselves what is unrolled and what is a vector.
    options.loop_unrolling = options.loop_vectorization = False
    options.loop_interleaving = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _compile(trace: Trace, key: str) -> bytes:
    machine = _machine(trace.isa)
    if folder := os.environ.get("COREWISE_DUMP"):
        Path(folder, f"{key}.ll").write_text(str(_optimized(trace, machine)))
        Path(folder, f"{key}.s").write_text(assembly(trace))
    return bytes(machine.emit_object(_optimized(trace, machine)))


@cache
def _linker() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


def _link(image: bytes) -> Code:
    builder = llvm.JITLibraryBuilder().add_object_img(image)
    library = (
        builder.export_symbol(ENTRY).export_symbol(SCRATCH_BYTES).link(_linker(), f"kernel{next(_serials)}")
    )
    return Code(library[ENTRY], ctypes.c_int64.from_address(library[SCRATCH_BYTES]).value, library)
