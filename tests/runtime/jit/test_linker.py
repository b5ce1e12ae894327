"""Linking does not abort the process, however the address space is laid out."""

import subprocess
import sys

import pytest

from corewise import CorewiseError
from corewise._runtime.jit import ISAS, compiler
from corewise._runtime.jit.tracing import Trace
from support import scattered_memory

TRIPLES = {
    ISAS["generic"].triple,
    *(
        f"{cpu}-{system}"
        for cpu in ("x86_64", "aarch64")
        for system in ("unknown-linux-gnu", "pc-windows-msvc")
    ),
    *(f"{cpu}-apple-darwin23" for cpu in ("x86_64", "arm64")),
}


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a mapping")
@pytest.mark.parametrize("triple", sorted(TRIPLES))
def test_a_kernel_links_where_free_pages_are_gigabytes_apart(triple):
    command = [sys.executable, "-P", scattered_memory.__file__, triple]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_missing_symbol_is_an_error():
    trace = Trace(ISAS["generic"])
    trace.declare("void @nowhere_defined()")
    trace.emit("call void @nowhere_defined()")
    code = compiler.load("unresolved", "a call to nowhere", lambda: trace)
    with pytest.raises(CorewiseError, match="could not be loaded"):
        _ = code.address
