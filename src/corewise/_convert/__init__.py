"""Calibrates a model, converts its weights a matrix at a time, and caches the result."""

from corewise._convert.loading import Loader
from corewise._convert.store import SUFFIX, read_label

__all__ = ["SUFFIX", "Loader", "read_label"]
