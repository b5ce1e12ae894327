"""Weight formats. Each module gives one format's layout, packing, unpacking and meaning in NumPy."""

from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, TableFormat, WeightFormat
from corewise._kernels.formats.grouped import GroupedFormat
from corewise._kernels.formats.int8 import TINY, ZERO_POINT
from corewise._kernels.formats.registry import (
    BF16,
    FORMATS,
    FP16,
    FP32,
    INT4,
    INT5,
    INT6,
    INT8,
    WEIGHTS,
    Recipe,
    lossless_format,
)
from corewise._kernels.formats.two_level import ErrorFeedback, TwoLevelFormat, plan_feedback

__all__ = [
    "BF16",
    "FORMATS",
    "FP16",
    "FP32",
    "INT4",
    "INT5",
    "INT6",
    "INT8",
    "PANEL",
    "TINY",
    "WEIGHTS",
    "ZERO_POINT",
    "ErrorFeedback",
    "GroupInputs",
    "GroupedFormat",
    "MatrixArrays",
    "Recipe",
    "TableFormat",
    "TwoLevelFormat",
    "WeightFormat",
    "lossless_format",
    "plan_feedback",
]  # fmt: skip
