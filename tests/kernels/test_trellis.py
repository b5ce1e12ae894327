"""What is particular to `int3`. test_matmul.py multiplies it."""

from itertools import product

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels.formats import INT3
from corewise._runtime.memory import allocate
from support.kernels import launch

ROWS, WIDTH = 64, 800  # the last multiplier has only one group


def rounded(team, guarded, matrix):
    arrays = guarded.allocate(INT3.layout(ROWS // 16, WIDTH))
    launch(team, kernels.pack, arrays, matrix.astype(np.float32), None, format=INT3)
    assert set(np.unique(arrays["multipliers"])) <= set(range(1, 9))
    return INT3.dequantize(arrays)


def test_the_bytes_mean_what_the_file_format_says():
    random, arrays = np.random.default_rng(0), allocate(INT3.layout(1, 288))
    arrays["codes"][:] = random.integers(0, 256, arrays["codes"].shape)
    arrays["multipliers"][:] = random.integers(1, 9, arrays["multipliers"].shape)
    arrays["scales"][:] = 0.5
    levels, matrix = [-15, -11, -8, -6, -5, -3, -2, 0, 0, 2, 3, 5, 6, 8, 11, 15], INT3.dequantize(arrays)
    for lane, column in product(range(16), range(288)):
        a, b, t = (
            int.from_bytes(line[4 * lane :][:4], "little") for line in arrays["codes"][0, column // 32]
        )
        k = column % 32 // 8
        word = [a, b, a ^ (b >> 2) ^ (a >> 4) ^ (t & 0xCCCCCCCC), b ^ (a >> 2) ^ (b >> 4) ^ (t & 0x33333333)][
            k
        ]
        high, low = divmod(word >> (8 * (column % 4) + column % 8 // 4 * 4) & 15, 4)
        tier, symbol = (low, high) if k % 2 else (high, low)
        level = levels[4 * tier + (symbol if k in (0, 3) else symbol ^ (symbol >> 1))]
        assert matrix[lane, column] == level * int(arrays["multipliers"][0, column // 256, lane]) * 0.5


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_trellis_beats_the_best_eight_levels_at_any_magnitude(team, guarded, size):
    matrix = np.random.default_rng(1).standard_normal((ROWS, WIDTH))
    error = rounded(team, guarded, matrix * size) / size - matrix
    assert (error**2).mean() < 0.0272  # Lloyd-Max leaves 0.0345


@pytest.mark.parametrize(("block", "limit"), [(256, 0.035), (64, 0.04), (32, 0.06)])
def test_one_huge_weight_is_not_clipped(team, guarded, block, limit):
    """Rotation spreads it over a block, as plus or minus one value."""
    random = np.random.default_rng(2)
    matrix = random.standard_normal((ROWS, WIDTH))
    matrix[:, :block] += random.choice([-30, 30], (ROWS, block))
    assert ((rounded(team, guarded, matrix) - matrix) ** 2).sum() < limit * (matrix**2).sum()
