"""Matrices and norms, as checkpoints keep them. A `path` is a tensor's name without `.weight` or `.bias`."""

from collections.abc import Sequence

from corewise._graph.ops import Affine, Linear, Norm, Normalizer, Tensor
from corewise._graph.views import Weight
from corewise._models.blocks.decoder import Decoder


def affine(path: str, inputs: int, outputs: int, *, bias: bool = False, transposed: bool = False) -> Affine:
    """A `transposed` matrix is stored as `[inputs, outputs]`."""
    weight = Weight(f"{path}.weight", (inputs, outputs) if transposed else (outputs, inputs))
    return Affine(
        weight.transposed() if transposed else weight, Weight(f"{path}.bias", (outputs,)) if bias else None
    )


def outputs_of(whole: Affine, rows: Sequence[int]) -> Affine:
    return Affine(whole.weight.rows(rows), whole.bias.rows(rows) if whole.bias else None)


def linear(x: Tensor, by: Affine) -> Tensor:
    return Linear(x, *by)


def rms_norm(x: Tensor, path: str, model: Decoder) -> Tensor:
    return Norm(x, Normalizer(Weight(f"{path}.weight", (model.hidden_size,)), model.norm_eps))


def layer_norm(x: Tensor, path: str, model: Decoder, *, bias: bool = True) -> Tensor:
    gain, shift = (Weight(f"{path}.{part}", (model.hidden_size,)) for part in ("weight", "bias"))
    return Norm(x, Normalizer(gain, model.norm_eps, centres=True, bias=shift if bias else None))


def vocabulary(embedding: str, head: str, model: Decoder, width: int | None = None) -> tuple[Weight, Weight]:
    """The embedding table and the output head, which may be one matrix."""
    shape = (model.config.vocab_size, width or model.hidden_size)
    if model.config.flag("tie_word_embeddings", False):
        table = Weight(f"{embedding}.weight", shape, copies=(f"{head}.weight",))
        return table, table
    return Weight(f"{embedding}.weight", shape), Weight(f"{head}.weight", shape)
