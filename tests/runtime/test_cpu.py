"""The choice of instruction set."""

import pytest

from corewise import CorewiseError
from corewise._runtime import cpu
from corewise._runtime.cpu import choose_isa
from corewise._runtime.jit import ISAS, reported_features

AVX2 = {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = AVX512 | {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"}


@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        (set(), "generic"),
        (AVX2 - {"fma"}, "generic"),
        (AVX2, "avx2"),
        (AVX2 | {"avxvnni"}, "avxvnni"),
        (AVX512, "avx512"),
        (AVX512 | {"avx512vnni", "avxvnni"}, "avx512vnni"),
        (AMX, "amx"),
        (AMX - {"amx-tile"}, "avx512vnni"),
        ({"dotprod"}, "neon"),
    ],
)
def test_the_fastest_usable_set_is_chosen(monkeypatch, features, chosen):
    monkeypatch.setattr(cpu, "host_features", lambda: frozenset(features))
    assert choose_isa().name == chosen


@pytest.mark.parametrize(("name", "message"), [("avx512", "lacks avx512bw"), ("mmx", "no kernels")])
def test_a_set_that_cannot_run_here_is_refused(monkeypatch, name, message):
    monkeypatch.setattr(cpu, "host_features", lambda: frozenset(AVX2))
    monkeypatch.setenv("COREWISE_ISA", name)
    with pytest.raises(CorewiseError, match=f"{message}.*generic, avx2"):
        choose_isa()


@pytest.mark.parametrize("offered", [set(), {"i8mm"}])
def test_extras_are_used_only_where_offered(monkeypatch, offered):
    monkeypatch.setattr(cpu, "host_features", lambda: frozenset({"dotprod", *offered}))
    assert choose_isa().has_dot8 == bool(offered)


x86_only = pytest.mark.skipif(not ISAS["generic"].is_x86, reason="x86 only")
PALETTE = {(0, 0): [0x20, 0, 0, 0], (0x1D, 0): [1, 0, 0, 0], (0x1D, 1): [0x04002000, 0x00080040, 16, 0]}


@x86_only
@pytest.mark.parametrize(
    ("leaves", "permitted", "usable"),
    [
        (PALETTE, True, True),
        (PALETTE, False, False),
        (PALETTE | {(0, 0): [0x16, 0, 0, 0]}, True, False),
        (PALETTE | {(0x1D, 0): [0, 0, 0, 0]}, True, False),
        (PALETTE | {(0x1D, 1): [0, 0, 0, 0]}, True, False),
    ],
)
def test_advertised_amx_needs_a_palette_and_permission(monkeypatch, leaves, permitted, usable):
    monkeypatch.setattr("corewise._runtime.jit.reported_features", lambda: frozenset(AMX))
    monkeypatch.setattr(cpu, "cpuid", lambda *leaf: leaves[leaf])
    monkeypatch.setattr(cpu, "_may_use_tiles", lambda: permitted)
    assert ("amx-tile" in cpu.host_features.__wrapped__()) == usable


@x86_only
def test_cpuid_agrees_with_llvm():
    assert bool(cpu.cpuid(1, 0)[2] >> 20 & 1) == ("sse4.2" in reported_features())
    assert bool(cpu.cpuid(7, 0)[1] >> 8 & 1) == ("bmi2" in reported_features())
