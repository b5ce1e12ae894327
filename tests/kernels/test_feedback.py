"""Error feedback along the inputs' principal directions."""

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels import trusted_isa
from corewise._kernels.formats import INT3, INT4, plan_feedback
from corewise._models.convert.packing import feedback_for, principal_directions
from corewise._runtime.memory import allocate
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.kernels import hadamard_matrix, launch

ROWS, WIDTH = 64, 320


def inputs(tokens, seed):
    """Four directions have as much energy as all the others."""
    strong = np.random.default_rng(0).standard_normal((4, WIDTH)) / 2
    random = np.random.default_rng(seed)
    return (random.standard_normal((tokens, 4)) @ strong + random.standard_normal((tokens, WIDTH))).astype(
        "f4"
    )


def test_each_group_is_corrected_to_the_least_squares_solution():
    random = np.random.default_rng(0)
    v, drift = random.standard_normal((8, 128)), random.standard_normal(8)
    correction, projection = plan_feedback(v, 32)
    for group in range(4):
        left = v[:, 32 * group :]
        system = np.vstack([np.eye(left.shape[1]), left])  # the least |e|² + |drift + left e|²
        best = np.linalg.lstsq(system, np.concatenate([np.zeros(left.shape[1]), -drift]))[0]
        assert correction[group] @ drift == pytest.approx(best[:32], abs=1e-6)
        assert projection[group] == pytest.approx(left[:, :32])


@pytest.mark.parametrize("format", [INT3, INT4], ids=str)
def test_the_kernel_cancels_most_of_the_error_in_given_directions(team, guarded, format):
    random = np.random.default_rng(1)
    matrix, v = random.standard_normal((ROWS, WIDTH), "f4"), random.standard_normal((4, WIDTH)) / 3

    def errors(feedback):
        arrays = guarded.allocate(format.layout(ROWS // 16, WIDTH))
        launch(team, kernels.pack, arrays, matrix, None, feedback, format=format)
        return format.dequantize(arrays) - matrix

    plain, corrected = errors(None), errors(plan_feedback(v, 32))
    assert ((corrected @ v.T) ** 2).sum() < 0.25 * ((plain @ v.T) ** 2).sum()
    assert (corrected**2).sum() < 1.08 * (plain**2).sum()
    assert np.array_equal(errors(plan_feedback(0 * v, 32)), plain)


@pytest.mark.parametrize("batches", [1, 3])
def test_products_with_unseen_inputs_come_closer(batches):
    random = np.random.default_rng(2)
    matrix, factors = (
        random.standard_normal((ROWS, WIDTH), "f4"),
        random.uniform(0.7, 1.4, WIDTH).astype("f4"),
    )
    factors[::3] *= -1
    seen, directions = inputs(600, seed=3), None
    seen[0] *= 1e3  # as a first token is
    for batch in np.split(seen, batches):
        directions = principal_directions(batch, 64, directions)
    x, rotation = inputs(500, seed=4), hadamard_matrix(WIDTH)

    def error(team, feedback):
        arrays = allocate(INT4.layout(ROWS // 16, WIDTH))
        launch(team, kernels.pack, arrays, matrix, factors, feedback, format=INT4)
        product = (x / factors @ rotation) @ INT4.dequantize(arrays).T / kernels.rotation_block(WIDTH)
        return ((product - x @ matrix.T) ** 2).sum()

    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        assert error(team, feedback_for(directions, factors, team)) < 0.66 * error(team, None)


@pytest.mark.parametrize(("tokens", "count"), [(1, 0), (15, 0), (100, 6), (2000, 125), (4000, 192)])
def test_few_tokens_give_few_directions(tokens, count):
    assert principal_directions(inputs(tokens, seed=5), 192).rows.shape == (count, WIDTH)


def test_silent_inputs_ask_for_no_feedback():
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        directions = principal_directions(np.zeros((99, WIDTH), "f4"), 64)
        feedback = feedback_for(directions, np.ones(WIDTH, "f4"), team)
    assert not feedback.correction.any()


def test_a_narrow_group_far_from_the_centre_is_not_clipped(team, guarded):
    """Rotation makes such groups of one huge weight."""
    random = np.random.default_rng(6)
    signs = np.repeat(random.choice([-1, 1], (ROWS, WIDTH // 32)), 32, axis=1)
    matrix = (12 * signs + random.standard_normal((ROWS, WIDTH))).astype("f4")
    arrays = guarded.allocate(INT4.layout(ROWS // 16, WIDTH))
    launch(team, kernels.pack, arrays, matrix, None, None, format=INT4)
    assert ((INT4.dequantize(arrays) - matrix) ** 2).mean() < 0.001 * (matrix**2).mean()
