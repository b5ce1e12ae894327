"""Calibrates a model, converts its weights a matrix at a time, and caches or saves the result."""

from corewise._models.convert.conversion import is_calibrated
from corewise._models.convert.loading import SUFFIX, WeightLoader, read_label
from corewise._models.convert.saving import check_destination, require_unquantized, save_model

__all__ = [
    "SUFFIX",
    "WeightLoader",
    "check_destination",
    "is_calibrated",
    "read_label",
    "require_unquantized",
    "save_model",
]
