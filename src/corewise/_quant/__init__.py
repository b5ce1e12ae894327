"""Weight formats. Each module gives one format's layout, packing, unpacking and meaning in NumPy."""

from corewise._quant.base import PANEL, Inputs, Stored, TableFormat, WeightFormat
from corewise._quant.feedback import Feedback, plan_feedback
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
    kept_format,
)
from corewise._quant.gridded import Gridded
from corewise._quant.grouped import Grouped
from corewise._quant.int8 import CENTRE, TINY

__all__ = [
    "BF16", "CENTRE", "FORMATS", "FP16", "FP32", "INT4", "INT5", "INT6", "INT8", "PANEL", "TINY", "WEIGHTS",
    "Feedback", "Gridded", "Grouped", "Inputs", "Recipe", "Stored", "TableFormat", "WeightFormat",
    "kept_format", "plan_feedback",
]  # fmt: skip
