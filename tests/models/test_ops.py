"""Graphs that fusion does not know, and an op that is defined here, outside the package."""

import io

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._cli import main
from corewise._engine.api.loading import ModelSource
from corewise._models.families import llama
from corewise._models.families.decoder import DecoderConfig
from corewise._models.graph import fusion, ops
from corewise._models.graph.ops.base import KernelWork, op
from corewise._models.graph.views import Weight
from corewise._runtime.jit import LANES, f32, lanes, loop, var, zeros
from corewise._runtime.thread_context import kernel
from support.custom_families import FORWARDS, write_custom
from support.engine import start_watched
from support.families import reference_logits, sample, stored, write_variant
from support.models import median_divergence
from support.stored_logits import TOKENS, transformers_logits

EXACT = {"weights": "fp32", "kv": "fp32", "max_context": len(TOKENS) + 1}


def last_logits(llm):
    """As generation asks for them, so that all other rows are dropped as early as can be."""
    return start_watched(llm, TOKENS, max_tokens=1)()[1][0]


@pytest.mark.parametrize("name", FORWARDS)
def test_an_unknown_block_matches_numpy_with_equal_bits_in_any_steps(tmp_path, monkeypatch, name):
    model = write_custom(tmp_path, monkeypatch, FORWARDS[name])
    with LLM(model, **EXACT, threads=2, prefix_cache=False) as llm:
        prefilled, last = llm.logits(TOKENS), last_logits(llm)
    with LLM(model, **EXACT, threads=1, max_batch_tokens=1) as llm:
        decoded = llm.logits(TOKENS)
    assert abs(prefilled - reference_logits(model)).max() < 2e-4
    assert np.array_equal(decoded, prefilled)
    assert np.array_equal(last, prefilled[-1])


@pytest.mark.parametrize("name", ["output_gate", "low_rank"])
def test_an_unknown_block_is_calibrated_and_quantized(tmp_path, monkeypatch, name):
    model = write_custom(tmp_path, monkeypatch, FORWARDS[name])
    with LLM(model, weights="int8", kv="fp32", max_context=len(TOKENS)) as llm:
        assert 0 < median_divergence(reference_logits(model), llm.logits(TOKENS)) < 5e-3


@pytest.mark.reference
@pytest.mark.parametrize("bias", [False, True])
def test_the_output_gate_is_that_of_qwen3_next(tmp_path, monkeypatch, bias):
    dense = {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1], "partial_rotary_factor": 0.25}
    model = write_custom(
        tmp_path, monkeypatch, FORWARDS["output_gate"], model_type="qwen3_next", attention_bias=bias, **dense
    )
    with LLM(model, **EXACT) as llm:
        assert abs(llm.logits(TOKENS) - transformers_logits(model, TOKENS)).max() < 2e-4


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "mpt-clipped"])
def test_a_family_needs_no_fusion(tmp_path, monkeypatch, name):
    model = write_variant(tmp_path, name)
    fused = ModelSource.open(model).graph
    monkeypatch.setattr(fusion, "_PATTERNS", ())
    assert len(ModelSource.open(model).graph.fused_ops) > 1.5 * len(fused.fused_ops)
    with LLM(model, **EXACT) as llm:
        assert abs(sample(llm.logits(TOKENS)) - stored(name)).max() < 2e-4


@op
class Unlowered(ops.Tensor):
    """The sum of a token's row and all before it."""

    x: ops.Tensor

    def infer_width(self):
        return self.x.width

    def reference(self, ctx):
        return np.concatenate([rows.cumsum(axis=0) for (rows,) in ctx.by_sequence(ctx[self.x])])


@op
class PrefixSum(Unlowered):
    def lower(self):
        return [Scan(self)]


@op
class Scan(ops.FusedOp):
    """It keeps no state, so it is right only for one prompt in one step. It declares nothing optional."""

    def emit(self, ctx, out):
        ctx.call(KernelWork("scan"), scan, out, ctx[self.output.x], ctx.count)


@kernel
def scan(team, out, x, count):
    for vector in team.parallel_for(x.width // LANES):
        running = var(zeros(f32))
        for token in loop(count[0]):
            running.set(running + x[token, lanes(vector * LANES)])
            out[token, lanes(vector * LANES)] = running


def ending_in(new_op):
    return lambda config: llama.stack(DecoderConfig.read(config), mlp=lambda x, _: new_op(x) * 0.1)


def test_no_row_is_dropped_before_a_new_op_unless_it_says_that_it_does_not_mix_tokens(tmp_path, monkeypatch):
    model = write_custom(tmp_path, monkeypatch, ending_in(PrefixSum))
    wanted = reference_logits(model)[-1]
    with LLM(model, **EXACT) as llm:
        assert abs(last_logits(llm) - wanted).max() < 2e-4
    monkeypatch.setattr(Scan, "mixes_tokens", False)
    with LLM(model, **EXACT) as llm:
        assert abs(last_logits(llm) - wanted).max() > 0.1


def test_an_op_without_a_lowering_is_refused(tmp_path, monkeypatch):
    with pytest.raises(CorewiseError, match="Unlowered op has no lowering"):
        write_custom(tmp_path, monkeypatch, ending_in(Unlowered))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan MODEL", "PrefixSum op has no cost model"),
        ("run MODEL Hi --ranks 2", "PrefixSum op has no sharding rule"),
        ("quantize MODEL -o OUT --max-kl 0.1", "PrefixSum op has no gradient"),
    ],
)
def test_what_needs_a_missing_method_is_refused_before_any_weight_is_read(
    tmp_path, monkeypatch, capsys, command, message
):
    paths = {"MODEL": write_custom(tmp_path, monkeypatch, ending_in(PrefixSum)), "OUT": tmp_path / "out"}
    monkeypatch.setattr(Weight, "view_of", lambda *_: pytest.fail("a weight was read"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert main([str(paths.get(word, word)) for word in command.split()]) == 2
    assert message in capsys.readouterr().err
