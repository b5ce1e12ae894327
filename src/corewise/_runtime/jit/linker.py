"""Links object files into this process, in such a way that no relocation can be out of range.

In the small code model, code reaches its constants by a displacement of at most 2 GB, or 4 GB on Arm.
llvmlite's default linker, RuntimeDyld, maps each section wherever there is a gap, which may be on either side
of a model's weights, and then aborts the process. JITLink puts all of an object's sections in one mapping.

llvmlite has no JITLink on Windows, so objects for Windows hold absolute 64-bit addresses instead.
"""

import ctypes
import mmap
import os
import sys
import threading
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from corewise._errors import CorewiseError
from corewise._runtime import system

_PROBE = "__chkstk"

_serials = count()
_lock = threading.Lock()


class Linkage(NamedTuple):
    """How objects are emitted for a platform, and which linker loads them."""

    triple: str
    relocation_model: str
    code_model: str
    uses_jitlink: bool
    features: tuple[str, ...] = ()
    attributes: str = ""
    """For the function. Windows grows a stack by one guard page, so a larger frame must probe its pages."""

    @classmethod
    def of(cls, triple: str) -> "Linkage":
        if "windows" not in triple:
            return cls(triple, "pic", "small", uses_jitlink=True)
        if triple.startswith("x86_64"):
            return cls(f"{triple}-elf", "static", "large", False, attributes=f'"probe-stack"="{_PROBE}"')
        # LLVM forces PC-relative code on Windows on Arm, whose ABI is the standard one with x18 reserved.
        probes = '"probe-stack"="inline-asm"'
        return cls("aarch64-unknown-none-elf", "static", "large", False, ("reserve-x18",), probes)


def link(image: bytes, symbol: str, linkage: Linkage) -> Any:
    """A library that exports `symbol`. Its machine code stays mapped for as long as it lives."""
    _check_executable_memory()
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).export_symbol(symbol)
        if sys.platform == "win32" and _PROBE.encode() in image:
            builder.import_symbol(_PROBE, ctypes.cast(ctypes.windll.ntdll[_PROBE], ctypes.c_void_p).value)
        try:
            return builder.link(_session(linkage.uses_jitlink), f"kernel{next(_serials)}")
        except RuntimeError as error:
            raise CorewiseError(
                f"A compiled kernel could not be loaded: {' '.join(str(error).split())}"
            ) from error


def _check_executable_memory() -> None:
    """JITLink fails an assertion when `mprotect` is refused, so a page of our own is tried first."""
    if sys.platform == "win32":
        return
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        if system.libc().mprotect(address, ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise CorewiseError(
                f"A compiled kernel could not be loaded ({os.strerror(ctypes.get_errno())}). corewise needs "
                "executable memory, which systemd's MemoryDenyWriteExecute, SELinux, and on macOS a hardened "
                "runtime without allow-unsigned-executable-memory, can forbid."
            )


@cache
def _session(uses_jitlink: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=uses_jitlink)
