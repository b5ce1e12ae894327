"""Weight formats. Each module gives one format's layout, packing, unpacking and meaning in NumPy."""

from corewise._quant.base import PANEL, Stored, TableFormat, WeightFormat
from corewise._quant.formats import BF16, FP32, INT4, INT8, WEIGHTS, Recipe
from corewise._quant.int8 import CENTRE, TINY

__all__ = [
    "BF16", "CENTRE", "FP32", "INT4", "INT8", "PANEL", "TINY", "WEIGHTS", "Recipe", "Stored", "TableFormat",
    "WeightFormat",
]  # fmt: skip
