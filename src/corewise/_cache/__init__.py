"""The cache's folders and keys, and the atomic writes that fill it and every output file."""

from corewise._cache.atomic import PARTIAL_NAME, partial_folder, publish, write_atomically
from corewise._cache.folders import (
    cache_folder,
    kernels_folder,
    roofline_file,
    sweeps_folder,
    unwritable_cache,
    vision_folder,
    weights_folder,
)
from corewise._cache.keys import file_digest, source_digest
from corewise._cache.permissions import readers_mask

__all__ = [
    "PARTIAL_NAME",
    "cache_folder",
    "file_digest",
    "kernels_folder",
    "partial_folder",
    "publish",
    "readers_mask",
    "roofline_file",
    "source_digest",
    "sweeps_folder",
    "unwritable_cache",
    "vision_folder",
    "weights_folder",
    "write_atomically",
]  # fmt: skip
