"""The installed wheel in an aarch64 Python, under QEMU: from a model's files to its text."""

import json

import numpy as np
import pytest

from corewise import LLM
from support.families import write_variant
from support.models import kl_divergence, random_tokens

pytestmark = pytest.mark.platforms

_PROGRAM = """
import json, sys
from corewise import LLM
from corewise._kernels import trusted_isa

with LLM(sys.argv[1], threads=2) as llm:
    logits = llm.logits(json.loads(sys.argv[2])).tolist()
    text = llm.generate("Hello", max_tokens=8, temperature=0).text
print(json.dumps([trusted_isa().features, logits, text]))
"""
CPUS = {"i8mm": "max,sve=off,pauth=off", "dotprod": "neoverse-n1"}  # QEMU is slow at what is turned off


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("llama", "dotprod"),
        ("qwen3_5", "i8mm"),
        pytest.param("llama", "i8mm", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "dotprod", marks=pytest.mark.slow),
    ],
)
def test_a_tiny_model_agrees_with_x86(arm, tmp_path, name, best):
    folder, tokens = write_variant(tmp_path, name), random_tokens(70)
    features, logits, text = json.loads(arm.run("-c", _PROGRAM, folder, tokens, QEMU_CPU=CPUS[best]))
    assert (best in features, "i8mm" in features) == (True, best == "i8mm")
    with LLM(folder) as llm:
        divergence = kl_divergence(llm.logits(tokens), np.array(logits))
        print(f"KL {divergence:.2g}")
        assert divergence < 1e-4
        assert text == llm.generate("Hello", max_tokens=8, temperature=0).text
