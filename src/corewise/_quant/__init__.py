"""Weight formats. Each module gives one format's layout, packing, unpacking and meaning in NumPy."""

from corewise._quant.base import PANEL, GroupInputs, MatrixArrays, TableFormat, WeightFormat
from corewise._quant.feedback import ErrorFeedback, plan_feedback
from corewise._quant.formats import (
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
from corewise._quant.gridded import TwoLevelFormat
from corewise._quant.grouped import GroupedFormat
from corewise._quant.int8 import TINY, ZERO_POINT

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
