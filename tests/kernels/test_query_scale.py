import numpy as np

from corewise._kernels.query_scale import scale_queries
from support.kernels import counted, launch


def test_only_the_queries_of_the_steps_rows_are_scaled(team, guarded):
    before = np.random.default_rng(0).standard_normal((6, 64), np.float32)
    qkv, positions, scales = guarded.copy(before), np.array([0, 6, 7, 20, 13, 9]), np.float32([1, 1.07, 1.11])
    launch(team, scale_queries, qkv, counted(5), positions, guarded.copy(scales), width=37, period=7)
    before[:5, :37] *= scales[[0, 0, 1, 2, 1], None]
    np.testing.assert_array_equal(qkv, before)
