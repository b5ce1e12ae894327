"""A start-up check of AMX against the vector path, since some virtual machines advertise it falsely."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import BF16, INT8, PANEL, WeightFormat
from corewise._kernels.matmul import BLOCK_ROWS, matmul
from corewise._kernels.matmul_input import MatmulInput, PackedInput, packed_input_layout
from corewise._kernels.pack import pack
from corewise._runtime.cpu import choose_isa
from corewise._runtime.jit import Isa
from corewise._runtime.memory import allocate
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology

_log = logging.getLogger("corewise")

_TOKENS, _ROWS, _WIDTH = 40, 2 * BLOCK_ROWS, 352  # whole tiles and ragged ones, for more than one thread


def trusted_isa() -> Isa:
    """`choose_isa()`, or AVX-512 VNNI if AMX fails the check."""
    return _checked(choose_isa())


@cache
def _checked(isa: Isa) -> Isa:
    if not isa.has_tiles:
        return isa
    features = tuple(feature for feature in isa.features if not feature.startswith("amx"))
    vectors = replace(isa, name="avx512vnni", features=features, emulates_tiles=False)

    def difference(format: WeightFormat) -> float:
        return float(abs(_product(isa, format) - _product(vectors, format)).max())

    if difference(INT8) == 0 and difference(BF16.on(isa)) < 1e-3:  # floats are summed in another order
        return isa
    _log.warning("AMX gives wrong products on this machine, so AVX-512 VNNI is used in its place.")
    return vectors


def _product(isa: Isa, format: WeightFormat) -> NDArray[Any]:
    matrix, x = np.split(
        np.random.default_rng(0).standard_normal((_ROWS + _TOKENS, _WIDTH), np.float32), [_ROWS]
    )
    source = MatmulInput(x, channels=np.ones(_WIDTH, np.float32) if format.is_rotated else None)
    weights, out = allocate(format.layout(_ROWS // PANEL, _WIDTH)), np.zeros((_TOKENS, _ROWS), np.float32)
    packed_input = PackedInput(**allocate(packed_input_layout(format, _WIDTH, tokens=_TOKENS, threads=2)))
    arguments = out, source, packed_input, np.array([_TOKENS], np.int64), weights, None, None
    with Team(isa, detect_topology(), threads=2) as team:
        packing = pack.bind(isa, weights, matrix, None, format=format)
        team.run(Program([packing, matmul.bind(isa, *arguments, format=format, width=_WIDTH)]))
    return out
