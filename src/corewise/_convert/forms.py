"""What `weights` means for a checkpoint: one of our recipes, or the formats that its files have."""

import math

from corewise._checkpoints import QuantScheme, Tensors
from corewise._convert.favoured import five_bit_matrices
from corewise._errors import CorewiseError
from corewise._graph import Graph, Matrix, QuantSpec, QuantSpecs
from corewise._graph.steps import EmbeddingLookup
from corewise._graph.views import Weight
from corewise._quant import FP32, INT4, INT5, WEIGHTS, lossless_format

NATIVE = "auto"

_HEAD_BITS_SAVED = 2
"""`int4` spends these on its layers, so that a token reads about as many bytes as with an `int8` head."""


def choose_quant_specs(name: str, graph: Graph, tensors: Tensors | None) -> tuple[str, QuantSpecs]:
    """`tensors` are given if `auto` is to keep their formats, and the name then comes back as `NATIVE`."""
    if tensors is None:
        return _recipe("int4" if name == "auto" else name, graph)
    if name != "auto":
        schemes = [tensors.storage(weight.name).scheme for weight in graph.weights]
        if names := sorted({scheme.name for scheme in schemes if isinstance(scheme, QuantScheme)}):
            raise CorewiseError(
                f"{tensors.model} is already quantized ({', '.join(names)}), so it cannot run as {name}. "
                "Leave weights at auto, or use the unquantized model."
            )
        return _recipe(name, graph)

    tables = {step.output.table for step in graph.fused_ops if isinstance(step, EmbeddingLookup)}

    def kept(matrix: Matrix, weight: Weight) -> QuantSpec:
        scheme, order = weight.storage(tensors.storage(weight.name))
        if matrix.role == "exact" or (order and weight in tables):  # a lookup cannot undo an order
            return QuantSpec(FP32)
        return QuantSpec(lossless_format(scheme), order)

    return NATIVE, kept


def _recipe(name: str, graph: Graph) -> tuple[str, QuantSpecs]:
    recipe = WEIGHTS[name]
    by_role = {"layer": recipe.layers, "vocabulary": recipe.vocabulary, "exact": FP32}
    favoured: set[Matrix] = set()
    if recipe.layers is INT4:
        favoured = five_bit_matrices(graph, _HEAD_BITS_SAVED * math.prod(graph.head.matrix.padded_shape))
    return name, lambda matrix, _: QuantSpec(INT5 if matrix in favoured else by_role[matrix.role])
