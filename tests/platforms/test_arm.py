"""The installed wheel in an aarch64 Python, under QEMU: from a model's files to its text."""

import json

import numpy as np
import pytest

from corewise import LLM
from corewise._cli import main
from support.families import write_variant
from support.models import kl_divergence, random_tokens

pytestmark = pytest.mark.platforms

_PROGRAM = """
import json, sys
from corewise import LLM
from corewise._cli import main
from corewise._kernels import trusted_isa

folder, saved, tokens = sys.argv[1:]
assert main(["quantize", folder, "-o", saved]) == 0
with LLM(saved, threads=2) as llm:
    logits = llm.logits(json.loads(tokens)).tolist()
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
    """Calibration uses NumPy's math, so each machine rounds a few weights in its own way."""
    folder, saved, tokens = write_variant(tmp_path, name), tmp_path / "from-arm.cw", random_tokens(70)
    out = arm.run("-c", _PROGRAM, folder, saved, tokens, QEMU_CPU=CPUS[best])
    features, logits, text = json.loads(out.splitlines()[-1])
    assert (best in features, "i8mm" in features) == (True, best == "i8mm")
    own = tmp_path / "from-here.cw"
    assert main(["quantize", str(folder), "-o", str(own)]) == 0
    with LLM(saved) as same_weights, LLM(own) as converted_here:
        same, converted = (
            kl_divergence(llm.logits(tokens), np.array(logits)) for llm in (same_weights, converted_here)
        )
        print(f"KL {same:.3g} from the same weights, {converted:.3g} from those converted here")
        assert same < 1e-4
        assert converted < 1e-3
        assert text == same_weights.generate("Hello", max_tokens=8, temperature=0).text
