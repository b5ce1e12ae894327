"""Calibrates a model, converts its weights a matrix at a time, and caches the result."""

from corewise._convert.loading import conversion_bytes, load_weights, weights_bytes
from corewise._convert.store import SUFFIX, read_label

__all__ = ["SUFFIX", "conversion_bytes", "load_weights", "read_label", "weights_bytes"]
