"""What can be checked of AMX without the hardware, besides the kernel tests on `amx-emulated`."""

import re
from collections import Counter

import numpy as np
import pytest

from corewise import LLM
from corewise import _kernels as kernels
from corewise._engine.api.llm import model_of
from corewise._kernels import amx_check
from corewise._kernels.formats import BF16, INT4, INT8
from corewise._runtime import jit
from corewise._runtime.jit.dots import _Emulated
from corewise._runtime.memory import allocate
from support.kernels import counted, runnable
from support.models import random_tokens

AMX = jit.ISAS["amx"]


@pytest.mark.skipif(not AMX.is_x86, reason="x86 only")
@pytest.mark.parametrize(
    ("format", "product"), [(INT4, "tdpbsud"), (INT8, "tdpbsud"), (BF16, "tdpbf16ps")], ids=str
)
def test_the_real_assembly_runs_two_by_two_full_tiles(format, product):
    format, x = format.on(AMX), np.zeros((64, 2048), np.float32)
    source = kernels.MatmulInput(x, channels=x[0] if format.is_rotated else None)
    packed_input = kernels.PackedInput(
        **allocate(kernels.packed_input_layout(format, 2048, tokens=64, threads=1))
    )
    arguments = x, source, packed_input, counted(64), allocate(format.layout(4, 2048)), None, None
    text = jit.assembly(jit.trace(kernels.matmul.entry, AMX, *arguments, format=format, width=2048))

    found = Counter(re.findall(r"^\t(ldtilecfg|tile\w+|tdp\w+)", text, re.MULTILINE))
    assert found["ldtilecfg"] == found["tilerelease"] == 1
    assert found["tileloadd"] == found[product]
    # In this syntax the order is weights (the unsigned operand), inputs, sums.
    operands = re.findall(rf"{product}\t%tmm(\d), %tmm(\d), %tmm(\d)", text)
    assert set(operands) == {tuple(t) for t in ("640", "741", "652", "753")}


def test_the_configuration_is_palette_one_with_eight_whole_tiles():
    def configure():
        jit.tiles().configure()

    (listed,) = re.findall(r"store <64 x i8> <(.*?)>", jit.trace(configure, AMX).module("generic"))
    config = bytes(int(number) for number in re.findall(r"i8 (\d+)", listed))
    assert config[:16] == b"\1" + bytes(15)
    assert np.frombuffer(config[16:48], "<u2").tolist() == [64] * 8 + [0] * 8
    assert list(config[48:]) == [16] * 8 + [0] * 8


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(amx_check, "choose_isa", lambda: runnable("amx-emulated"))
    monkeypatch.setattr(amx_check, "_checked", amx_check._checked.__wrapped__)


def test_a_whole_model_on_tiles_has_the_bits_of_the_vector_path(tiny_model, llm, emulated):
    if not runnable("amx-emulated").has_vnni:
        pytest.skip("the generic set rounds floats otherwise")
    tokens = random_tokens(100)
    with LLM(tiny_model) as tiled:
        assert model_of(tiled).engine.runner.team.isa.has_tiles
        assert np.array_equal(tiled.logits(tokens), llm.logits(tokens))


def test_tiles_that_multiply_wrongly_are_dropped_with_a_warning(emulated, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path))
    monkeypatch.setattr("corewise._runtime.jit.compiler._loaded", {})
    multiply = _Emulated.multiply
    monkeypatch.setattr(
        _Emulated, "multiply", lambda self, sums, *rest: sums == 3 or multiply(self, sums, *rest)
    )
    assert not amx_check.trusted_isa().has_tiles
    assert "AMX gives wrong products" in caplog.text
