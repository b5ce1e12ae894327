"""The recurrent kernels on awkward shapes, against the recurrence written out token by token."""

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels import LOG_ROWS, LOG_SLOTS, GateWeights, LayerState, StateHeads, UnaryOp
from corewise._models.graph import BatchCapacity, SavedState, SequenceChunk, StatePlan
from corewise._models.graph.batch import StateArrays
from support.kernels import counted, launch

TOKENS = 21
STATES = 4


class Layer:
    """A state is two pages, which take the tiles in turn. They begin full of NaN."""

    def __init__(self, team, guarded, tiles, tile_floats, log_width):
        self.team, self.guarded = team, guarded
        memory = guarded.copy(np.full((2 * STATES, -(-tiles // 2) * tile_floats), np.nan, "f4"))
        places = np.array([(tile % 2, tile // 2 * tile_floats) for tile in range(tiles)], np.int64)
        self.state = LayerState(memory, places, guarded.zeros((LOG_SLOTS * LOG_ROWS, log_width)))

    def step(self, *chunks):
        """Each chunk is its rows of input, first position, source, and saves, as `(length, state number)`."""

        def saved(length, number):
            return SavedState(length, [2 * number + 1, 2 * number] if length else [])

        arrays = StateArrays(BatchCapacity(2 * TOKENS, 2, TOKENS), 2, 2 * STATES)
        arrays.fill(
            SequenceChunk(
                [0] * len(x),
                at,
                [],
                0,
                0,
                StatePlan(saved(*source), [saved(*each) for each in saves], 3 + slot),
            )
            for slot, (x, at, source, *saves) in enumerate(chunks)
        )
        x = self.guarded.copy(np.concatenate([chunk[0] for chunk in chunks]))
        out = self.guarded.zeros((len(x), self.width))
        self.launch(out, x, arrays.metadata)
        return out


class Conv(Layer):
    inputs = width = 48

    def __init__(self, team, guarded, random):
        super().__init__(team, guarded, 3, 4 * 16, 48)
        self.taps, self.bias = random.standard_normal((1, 3, 48), "f4"), random.standard_normal(48, "f4")

    def launch(self, out, x, metadata):
        constants = {"dilation": 2, "unary_ops": (UnaryOp("relu"),)}
        launch(
            self.team, kernels.causal_conv, out, x, metadata, self.state, self.taps, self.bias, **constants
        )

    def wanted(self, x):
        x = np.pad(x, [(4, 0), (0, 0)])
        return [
            np.maximum((x[at : at + 5 : 2] * self.taps[0]).sum(axis=0) + self.bias, 0) for at in range(TOKENS)
        ]


class Delta(Layer):
    heads = StateHeads(num_heads=6, num_key_heads=3, key_dim=20, value_dim=57, tiled=True)

    def __init__(self, team, guarded, random):
        heads = self.heads
        super().__init__(
            team, guarded, heads.num_heads * heads.strips, np.prod(heads.tile_shape), heads.operand_width
        )
        self.width, self.qkv = heads.value_width, 2 * heads.key_width + heads.value_width
        self.inputs = self.qkv + 2 * heads.num_heads
        self.a_log = np.linspace(-3, 4, heads.num_heads, dtype="f4")
        self.dt_bias, self.skip = random.standard_normal((2, heads.num_heads), "f4")

    def launch(self, out, x, metadata, kernel=kernels.gated_delta_rule, skip=None, **constants):
        operands = self.guarded.zeros((len(x), self.heads.operand_width))
        arguments = out, x, x[:, self.qkv :], counted(len(x)), operands, metadata, self.state
        launch(
            self.team,
            kernel,
            *arguments,
            GateWeights(self.a_log, self.dt_bias, skip),
            heads=self.heads,
            **constants,
        )

    def wanted(self, x):
        heads = self.heads
        state = np.zeros((heads.num_heads, heads.key_dim, heads.value_dim))
        for row in x.astype(np.float64):
            dt, logit = row[self.qkv :].reshape(2, -1, 1, 1)
            yield self.update(
                state, row[: self.qkv], np.logaddexp(dt + self.dt_bias[:, None, None], 0), logit
            ).ravel()

    def update(self, state, qkv, dt, logit):
        q, k = (np.tile(each.reshape(3, 1, 20), (2, 1, 1)) for each in (qkv[:60], qkv[60:120]))
        q, k = (each / np.sqrt((each**2).sum(axis=2, keepdims=True) + 1e-6) for each in (q, k))
        state *= np.exp(-np.exp(self.a_log)[:, None, None] * dt)
        state += k.mT @ (qkv[120:].reshape(6, 1, 57) - k @ state) / (1 + np.exp(-logit))
        return q @ state / 20**0.5


class Mamba(Delta):
    heads = StateHeads(num_heads=18, num_key_heads=2, key_dim=7, value_dim=40)

    def launch(self, out, x, metadata):
        super().launch(out, x, metadata, kernels.mamba2_scan, self.skip, dt_limits=(0.2, 1.5))

    def update(self, state, xbc, dt, _):
        (b, c), x, dt = (
            xbc[720:].reshape(2, 2, 1, 7).repeat(9, axis=1),
            xbc[:720].reshape(18, 1, 40),
            dt.clip(0.2, 1.5),
        )
        state *= np.exp(-np.exp(self.a_log)[:, None, None] * dt)
        state += b.mT @ x * dt
        return c @ state + self.skip[:, None, None] * x


@pytest.mark.parametrize("kind", [Conv, Delta, Mamba])
def test_chunks_snapshots_and_drafts_give_the_same_bits_as_one_pass(team, guarded, kind):
    random = np.random.default_rng(0)
    layer = kind(team, guarded, random)
    x, other = random.standard_normal((2, TOKENS, layer.inputs), "f4")
    whole = layer.step((x, 0, (0, 0), (8, 1), (TOKENS, 0)))
    np.testing.assert_allclose(whole, list(layer.wanted(x)), atol=2e-5, rtol=1e-4)

    # From the snapshot, one certain token and five drafts, of which three are right.
    drafted = np.concatenate([x[8:12], other[:2]])
    both = layer.step((drafted, 8, (8, 1), (9, 2)), (x[:5], 0, (0, 0), (5, 3)))
    assert np.array_equal(both[:4], whole[8:12])
    assert np.array_equal(both[6:], whole[:5])
    # A draft model adds to the log without touching the state.
    assert np.array_equal(layer.step((x[12:13], 12, (9, 2))), whole[12:13])
    both = layer.step((x[13:], 13, (9, 2), (14, 2)), (x[8:], 8, (8, 1), (TOKENS, 3)))
    assert np.array_equal(both, np.concatenate([whole[13:], whole[8:]]))


@pytest.mark.parametrize(
    "plan",
    [
        None,
        StatePlan(SavedState(31, [0]), [SavedState(32, [1])]),
        StatePlan(SavedState(30, [0]), [SavedState(33, [1])]),
        StatePlan(SavedState(30, [4]), [SavedState(32, [1])]),
        StatePlan(SavedState(30, [0]), [SavedState(31, [1])]),
        StatePlan(SavedState(30, [0]), [SavedState(31, [1])], LOG_SLOTS),
        StatePlan(SavedState(13, [0]), [SavedState(32, [1])], 0),
        StatePlan(SavedState(20, [0]), [SavedState(25, [1])], 0),
    ],
)
def test_a_plan_that_would_send_a_kernel_astray_is_refused(plan):
    with pytest.raises(AssertionError):
        StateArrays(BatchCapacity(8, 1, 64), 1, 4).fill([SequenceChunk([0, 0], 30, [], 0, 0, plan)])
