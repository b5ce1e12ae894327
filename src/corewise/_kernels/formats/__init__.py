"""The weight formats, and the recipes that `weights` names. A module gives a format's layout and kernels."""

from functools import cache
from typing import NamedTuple

from corewise._checkpoints import QuantScheme
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, TableFormat, WeightFormat
from corewise._kernels.formats.floats import Bf16, Fp16, Fp32
from corewise._kernels.formats.fp8 import Fp8
from corewise._kernels.formats.grid import GridFormat
from corewise._kernels.formats.grouped import GroupedFormat
from corewise._kernels.formats.int8 import TINY, ZERO_POINT, Int8
from corewise._kernels.formats.low_bit import ErrorFeedback, LowBitFormat, plan_feedback
from corewise._kernels.formats.rtn import Int4Rtn, MxFp4, MxFp8, MxInt8
from corewise._kernels.formats.scheme import SchemeFormat
from corewise._kernels.formats.trellis import TrellisFormat
from corewise._kernels.formats.two_level import TwoLevelFormat

__all__ = [
    "BF16",
    "FORMATS",
    "FP16",
    "FP32",
    "INT3",
    "INT4",
    "INT5",
    "INT6",
    "INT8",
    "MXFP8",
    "PANEL",
    "TINY",
    "WEIGHTS",
    "ZERO_POINT",
    "ErrorFeedback",
    "GroupInputs",
    "GroupedFormat",
    "LowBitFormat",
    "MatrixArrays",
    "Recipe",
    "SchemeFormat",
    "TableFormat",
    "TwoLevelFormat",
    "WeightFormat",
    "lossless_format",
    "plan_feedback",
]

FP32, FP16, BF16 = Fp32(), Fp16(), Bf16()
INT3, INT8 = TrellisFormat(), Int8()
INT4, INT5, INT6 = TwoLevelFormat(4), TwoLevelFormat(5), TwoLevelFormat(6)
RTN_G32, RTN_G128, MXFP4, MXFP8, MXINT8 = Int4Rtn(32), Int4Rtn(128), MxFp4(), MxFp8(), MxInt8()

FORMATS: dict[str, WeightFormat] = {
    format.name: format
    for format in (FP32, FP16, BF16, INT3, INT4, INT5, INT6, INT8, RTN_G32, RTN_G128, MXFP4, MXFP8, MXINT8)
}
"""Every format that floats can be converted to. Saved files hold these names, so none may change."""


class Recipe(NamedTuple):
    """The formats that one choice of `weights` gives a model."""

    layers: WeightFormat
    vocabulary: TableFormat
    """For the embedding and the LM head, which are one matrix if they are tied.

    Four bits cost more accuracy there than they save bytes, so `int3` uses five, `int4` six and `mxfp4`
    eight. The `int4-rtn` recipes are there to be compared with Neural Speed, which gives both four.
    """


WEIGHTS = {
    "int4": Recipe(INT4, INT6),
    "int3": Recipe(INT3, INT5),
    "int8": Recipe(INT8, INT8),
    "bf16": Recipe(BF16, BF16),
    "fp32": Recipe(FP32, FP32),
    "int4-rtn-g32": Recipe(RTN_G32, RTN_G32),
    "int4-rtn-g128": Recipe(RTN_G128, RTN_G128),
    "mxfp4": Recipe(MXFP4, MXINT8),
    "mxfp8": Recipe(MXFP8, MXFP8),
    "mxint8": Recipe(MXINT8, MXINT8),
}


@cache
def lossless_format(scheme: QuantScheme | str) -> TableFormat:
    """The format that holds a tensor's values exactly, at about its size in the file."""
    if not isinstance(scheme, QuantScheme):
        return {"F32": FP32, "F16": FP16, "BF16": BF16}[scheme]
    return (Fp8 if scheme.is_fp8 else GridFormat if scheme.grid else GroupedFormat)(scheme)
