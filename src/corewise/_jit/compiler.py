"""From IR to machine code that can be called, by way of the disk cache."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from corewise._cache import kernels_folder, write_atomically
from corewise._jit.isa import HOST_TRIPLE, Isa
from corewise._jit.linker import Linkage, link
from corewise._jit.tracing import ENTRY, Trace

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
_DIGEST_BYTES = 32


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
    """The code for a function. `description` must hold all that its trace depends on."""
    toolchain = (LLVM_VERSION, llvm.get_host_cpu_name())
    key = f"{name}-{hashlib.sha256(f'{toolchain}{description}'.encode()).hexdigest()[:32]}"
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
    """The baseline CPU plus the set's features, so that naming a set rules out every later instruction."""
    _initialize(isa.triple)
    linkage = Linkage.of(isa.triple)
    features = ",".join(f"+{feature}" for feature in (*isa.features, *linkage.features))
    return llvm.Target.from_triple(linkage.triple).create_target_machine(
        features=features, opt=3, reloc=linkage.relocation_model, codemodel=linkage.code_model
    )


def _optimized(trace: Trace, machine: Any) -> Any:
    tune_cpu = llvm.get_host_cpu_name() if trace.isa.triple == HOST_TRIPLE else "generic"
    module = llvm.parse_assembly(trace.module(tune_cpu))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # Kernels say for themselves what is unrolled and what is a vector.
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
