"""How a group of modules is quantized, in the terms that FP8, ModelOpt and compressed-tensors share."""

from typing import Literal, NamedTuple

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.tensors import WHOLE_ROW, FactorKind, GroupFactor, QuantScheme

MXFP4 = SCHEMES["MXFP4"]
"""GGUF packs its codes otherwise, but they and the scales mean the same."""

MAX_EXPONENT = 252
"""Of MXFP4's scales. With any more, the largest code overflows a float; 255 means NaN."""

GLOBAL_SCALE = GroupFactor("global scale", "f32", WHOLE_ROW)


class WeightSpec(NamedTuple):
    """`weight = scale × (element - zero point)`, with a scale for each block."""

    element: Literal["int", "fp8", "nvfp4", "mxfp4"]
    bits: Literal[2, 4, 8]
    block: tuple[int, int] | None = None
    """`(rows, inputs)`. None means whole rows, which have a scale each or share one."""
    is_symmetric: bool = True
    is_act_order: bool = False

    @property
    def span(self) -> int:
        return self.block[1] if self.block else WHOLE_ROW

    def scheme(self, scale_kind: FactorKind) -> QuantScheme:
        """The 4-bit floats have scales of their own kinds. Their factors are all named `scales`."""
        scale = GroupFactor("scales", scale_kind, self.span)
        match self.element:
            case "fp8":
                return QuantScheme("FP8", 8, (scale,), is_fp8=True)
            case "mxfp4":
                return QuantScheme("MXFP4", 4, (scale._replace(kind="exponent"),), codebook=MXFP4.codebook)
            case "nvfp4":
                scales = scale._replace(kind="half e4m3"), GLOBAL_SCALE
                return QuantScheme("NVFP4", 4, scales, codebook=MXFP4.codebook)
        zeros = GroupFactor("zeros", "i16" if self.bits == 8 else "i8", self.span)
        offset = () if self.is_symmetric else (scale, zeros)
        return QuantScheme(f"W{self.bits}", self.bits, (scale,), offset, zero=2 ** (self.bits - 1))


FP8_ROWS, MXFP8_BLOCKS = WeightSpec("fp8", 8), WeightSpec("fp8", 8, (1, 32))
NVFP4_BLOCKS, MXFP4_BLOCKS = WeightSpec("nvfp4", 4, (1, 16)), WeightSpec("mxfp4", 4, (1, 32))
