"""Converting whole models to the RTN and MX formats."""

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._kernels.formats import FORMATS
from corewise._models.convert.conversion import checked_tensors, convert
from corewise._models.convert.packing import read_rows
from corewise._models.graph import PackedWeights, QuantSpec
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.families import reference_logits, write_variant
from support.stored_logits import TOKENS

# The most that each loses of normally distributed weights, as a share of their norm.
ERRORS = {"int4-rtn-g32": 0.1, "int4-rtn-g128": 0.11, "mxfp4": 0.13, "mxfp8": 0.035, "mxint8": 0.01}


def convert_to_a_mix(folder):
    """Gives the stacks the formats in turn. Returns the packed matrices, and what reads the originals."""
    model, names = ModelSource.open(folder), list(ERRORS)
    graph, read = model.graph, checked_tensors(model.checkpoint, model.graph).read
    chosen = {matrix: names[i % len(names)] for i, stack in enumerate(graph.stacks) for matrix in stack}
    weights = PackedWeights(graph, lambda matrix, _: QuantSpec(FORMATS[chosen[matrix]]))
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        convert(model.checkpoint, read, graph, weights, model.tokenizer, team, "")
    pieces = [piece for stack in graph.stacks for piece in weights.pieces(stack)]
    return [piece.at(index) for piece in pieces for index in range(len(piece.stack))], read


def test_each_matrix_of_a_mixture_may_have_a_format_of_its_own(tmp_path):
    matrices, read = convert_to_a_mix(write_variant(tmp_path, "qwen3_moe"))
    assert {each.format.name for each in matrices} == set(ERRORS)
    for each in matrices:
        original, bound = read_rows(each, read), ERRORS[each.format.name]
        error = np.linalg.norm(each.format.dequantize(each.arrays) - original) / np.linalg.norm(original)
        assert bound / 2 < error < bound


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_refused(tmp_path, poison):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.o_proj.weight"][3, 5] = poison

    with pytest.raises(CorewiseError, match=r"1\.self_attn\.o_proj\.weight holds NaN or infinite"):
        convert_to_a_mix(write_variant(tmp_path, "qwen3_moe", edit=spoil))


def snap_to_common_levels(tensors):
    """Values that all five formats hold exactly, given a -8 in every block of either axis."""
    levels = np.array([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6], np.float32)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and not name.endswith("bias"):
            unit = 2.0 ** np.round(np.log2(tensor.std() / 3))
            snapped = levels[abs(tensor[..., None] / unit - levels).argmin(axis=-1)]
            snapped[..., np.indices(tensor.shape[-2:]).sum(axis=0) % 32 == 0] = -8
            tensors[name] = (snapped * unit).astype(np.float32)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("weights", "variant"),
    list(zip(ERRORS, ["gpt2", "mixtral", "gpt_oss", "qwen3_moe", "gemma3"], strict=True)),
)
def test_only_the_inputs_rounding_is_left_and_it_does_not_depend_on_the_batch(tmp_path, weights, variant):
    """That sends a few tokens to another expert, so it is most rows that must be close."""
    model = write_variant(tmp_path, variant, edit=snap_to_common_levels)
    settings = {"weights": weights, "kv": "fp32", "max_context": len(TOKENS), "threads": 1}
    with LLM(model, **settings) as llm, LLM(model, **settings, max_batch_tokens=1) as decoding:
        logits, wanted = llm.logits(TOKENS), reference_logits(model)
        assert np.array_equal(decoding.logits(TOKENS), logits)
    errors = np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.quantile(errors, 0.75) < 0.05
