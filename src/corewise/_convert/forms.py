"""What `weights` means for a checkpoint: one of our recipes, or the formats that its files have."""

from corewise._checkpoints import Scheme, Tensors
from corewise._errors import CorewiseError
from corewise._graph import Form, Forms, Graph, Matrix
from corewise._graph.steps import Lookup
from corewise._graph.views import Weight
from corewise._quant import FP32, WEIGHTS, kept_format

KEPT = "auto"


def choose_forms(name: str, graph: Graph, tensors: Tensors | None) -> tuple[str, Forms]:
    """`tensors` are given if `auto` is to keep their formats, and the name then comes back as `KEPT`."""
    if tensors is None:
        return _recipe("int4" if name == "auto" else name)
    if name != "auto":
        schemes = [tensors.storage(weight.name).scheme for weight in graph.weights]
        if names := sorted({scheme.name for scheme in schemes if isinstance(scheme, Scheme)}):
            raise CorewiseError(
                f"{tensors.model} is already quantized ({', '.join(names)}), so it cannot run as {name}. "
                "Leave weights at auto, or use the unquantized model."
            )
        return _recipe(name)

    tables = {step.output.table for step in graph.steps if isinstance(step, Lookup)}

    def kept(matrix: Matrix, weight: Weight) -> Form:
        scheme, order = weight.storage(tensors.storage(weight.name))
        if matrix.role == "exact" or (order and weight in tables):  # a lookup cannot undo an order
            return Form(FP32)
        return Form(kept_format(scheme), order)

    return KEPT, kept


def _recipe(name: str) -> tuple[str, Forms]:
    by_role = {"layer": WEIGHTS[name].layers, "vocabulary": WEIGHTS[name].vocabulary, "exact": FP32}
    return name, lambda matrix, _: Form(by_role[matrix.role])
