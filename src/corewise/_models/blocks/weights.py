"""Matrices and norms, as checkpoints keep them. A `path` is a tensor's name without `.weight` or `.bias`."""

from collections.abc import Sequence

from corewise._graph.ops import Linear, LinearWeights, Norm, NormWeights, Tensor
from corewise._graph.views import Weight
from corewise._models.blocks.decoder import DecoderConfig


def affine(
    path: str, inputs: int, outputs: int, *, bias: bool = False, transposed: bool = False
) -> LinearWeights:
    """A `transposed` matrix is stored as `[inputs, outputs]`."""
    weight = Weight(f"{path}.weight", (inputs, outputs) if transposed else (outputs, inputs))
    return LinearWeights(
        weight.transposed() if transposed else weight, Weight(f"{path}.bias", (outputs,)) if bias else None
    )


def outputs_of(whole: LinearWeights, rows: Sequence[int]) -> LinearWeights:
    return LinearWeights(whole.weight.rows(rows), whole.bias.rows(rows) if whole.bias else None)


def linear(x: Tensor, by: LinearWeights) -> Tensor:
    return Linear(x, *by)


def rms_norm(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return Norm(x, NormWeights(Weight(f"{path}.weight", (model.hidden_size,)), model.norm_eps))


def layer_norm(x: Tensor, path: str, model: DecoderConfig, *, bias: bool = True) -> Tensor:
    weight, shift = (Weight(f"{path}.{part}", (model.hidden_size,)) for part in ("weight", "bias"))
    return Norm(x, NormWeights(weight, model.norm_eps, subtract_mean=True, bias=shift if bias else None))


def vocabulary(
    embedding: str, head: str, model: DecoderConfig, width: int | None = None
) -> tuple[Weight, Weight]:
    """The embedding table and the output head, which may be one matrix."""
    shape = (model.config.vocab_size, width or model.hidden_size)
    if model.config.flag("tie_word_embeddings", False):
        table = Weight(f"{embedding}.weight", shape, copies=(f"{head}.weight",))
        return table, table
    return Weight(f"{embedding}.weight", shape), Weight(f"{head}.weight", shape)
