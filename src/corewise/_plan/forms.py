"""The format of each of a model's matrices, found without downloading them."""

from typing import Literal, cast

from corewise._checkpoints import GroupFactor, QuantScheme, SavedCheckpoint
from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.quantization import Quantization, declared_quantization
from corewise._convert import WeightLoader
from corewise._convert.conversion import working_bytes
from corewise._convert.forms import NATIVE, choose_quant_specs
from corewise._errors import CorewiseError
from corewise._graph import Matrix, QuantSpec, QuantSpecs
from corewise._graph.steps import FusedMoE
from corewise._graph.views import Weight
from corewise._plan.shapes import ModelShape
from corewise._quant import BF16, FP32, lossless_format


def planned_forms(shape: ModelShape, weights: str) -> tuple[str, QuantSpecs, int]:
    """A `WeightLoader`'s name, forms and working bytes. A config that declares a quantization is believed."""
    graph, checkpoint = shape.graph, shape.checkpoint
    quantization = None if isinstance(checkpoint, SavedCheckpoint) else declared_quantization(shape.config)
    if checkpoint and not quantization:
        loader = WeightLoader(checkpoint, graph, weights)
        return loader.name, loader.quant_specs, loader.working_bytes
    if quantization and weights != "auto":
        raise CorewiseError(
            f"{shape.name} is already quantized ({quantization.method}), so it cannot run as {weights}. "
            "Leave weights at auto, or use the unquantized model."
        )
    name, forms = (
        (NATIVE, _declared(quantization, shape)) if quantization else choose_quant_specs(weights, graph, None)
    )
    return name, forms, working_bytes(graph, forms, keeps_formats=name == NATIVE)


def _declared(quantization: Quantization, shape: ModelShape) -> QuantSpecs:
    """MXFP4 covers the experts, and GPTQ and AWQ every layer. The rest stays in floats."""
    floats = FP32 if shape.config.get("dtype", shape.config.get("torch_dtype")) == "float32" else BF16
    mixtures = [step for step in shape.graph.fused_ops if isinstance(step, FusedMoE)]
    experts = {matrix for step in mixtures for matrix in (*step.ups, *step.downs)}

    def form(matrix: Matrix, _: Weight) -> QuantSpec:
        if matrix.role != "layer":
            return QuantSpec(FP32 if matrix.role == "exact" else floats)
        if quantization.method == "mxfp4":
            return QuantSpec(lossless_format(SCHEMES["MXFP4"]) if matrix in experts else floats)
        span = matrix.width if quantization.group_size == -1 else quantization.group_size
        bits, scale = cast("Literal[2, 3, 4, 8]", quantization.bits), GroupFactor("scales", "f16", span)
        offset = () if quantization.is_symmetric else (scale, GroupFactor("zeros", "i8", span))
        return QuantSpec(lossless_format(QuantScheme(f"{quantization.method}{bits}", bits, (scale,), offset)))

    return form
