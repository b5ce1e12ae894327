"""Ops that carry a state of fixed size along a sequence: short convolution, the delta rule and Mamba-2."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from corewise import _kernels as kernels
from corewise._errors import CorewiseError
from corewise._kernels import LOG_ROWS, LOG_SLOTS, GateWeights, LayerState, StateHeads, UnaryOps
from corewise._kernels.recurrent import L2_NORM_EPS, conv_tile_channels
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    OpCost,
    StateSpec,
    Tensor,
    op,
)
from corewise._models.graph.ops.elementwise import ACTIVATIONS
from corewise._models.graph.views import Weight
from corewise._runtime.jit import LANES, f32
from corewise._runtime.memory import ArraySpec, round_up

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard

_sigmoid = ACTIVATIONS["sigmoid"]


@op
class Recurrence(FusedOp):
    """An op with a state, and with a log of the inputs of draft tokens: see `_kernels.state`."""

    mixes_tokens = True

    @property
    @abstractmethod
    def state(self) -> StateSpec: ...

    @property
    @abstractmethod
    def log_width(self) -> int:
        """The floats from which one token's update can be replayed. Whole vectors."""

    @property
    @abstractmethod
    def operations(self) -> int:
        """Per token."""

    def private_bytes(self, tokens: int) -> int:
        return self._log.nbytes

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        raise CorewiseError(
            "A model with recurrent layers cannot be split between ranks. Use one rank, or instances."
        )

    def cost(self) -> OpCost:
        return OpCost(recurrence=(self.state.nbytes, self.operations))

    def work(self, name: str) -> KernelWork:
        return KernelWork(name, operations=self.operations, state_bytes=self.state.nbytes)

    def layer_state(self, ctx: "LoweredGraph") -> LayerState[Buffer]:
        return LayerState(*ctx.kv.state(self.output), self._log.allocate())

    @property
    def _log(self) -> ArraySpec:
        return ArraySpec(f32, (LOG_SLOTS * LOG_ROWS, self.log_width))


@op
class CausalConv(Tensor):
    """A depthwise convolution over each token and those just before it."""

    x: Tensor
    weight: Weight
    """`[channel, 1, tap]`, as in torch. The last tap is the token's own."""
    bias: Weight | None = None
    dilation: int = 1

    @property
    def delays(self) -> range:
        """For each tap, how many tokens back it reads."""
        return range((self.weight.shape[2] - 1) * self.dilation, -1, -self.dilation)

    def infer_width(self) -> int:
        assert self.weight.shape[:2] == (self.x.width, 1)
        assert len(self.delays) > 1
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        out = np.concatenate([self._convolve(ctx, x) for (x,) in ctx.by_sequence(ctx[self.x])])
        return out + ctx.floats(self.bias) if self.bias else out

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [np.concatenate([self._convolve(ctx, each[::-1])[::-1] for (each,) in ctx.by_sequence(grad)])]

    def lower(self) -> list[FusedOp]:
        return [FusedConv(self, self, ())]

    def _convolve(self, ctx: "NumpyReference", x: Floats) -> Floats:
        out = np.zeros_like(x)
        for delay, tap in zip(self.delays, ctx.floats(self.weight)[:, 0].T, strict=True):
            out[delay:] += x[: max(0, len(x) - delay)] * tap
        return out


@op
class FusedConv(Recurrence):
    """`output = unary_ops(conv(x))`"""

    conv: CausalConv
    unary_ops: UnaryOps

    @property
    def inputs(self) -> list[Tensor]:
        return self.conv.inputs

    @property
    def vectors(self) -> list[Weight]:
        return self.conv.weights

    @property
    def log_width(self) -> int:
        return round_up(self.output.width, LANES)

    @property
    def state(self) -> StateSpec:
        channels = conv_tile_channels(self.output.width)
        return StateSpec(self.log_width // channels, self.conv.delays[0] * channels)

    @property
    def operations(self) -> int:
        return 2 * len(self.conv.delays) * self.output.width

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        def padded(channels_last: Buffer) -> Buffer:
            array = ArraySpec(f32, (*channels_last.shape[:-1], self.log_width)).allocate()
            array[..., : self.output.width] = channels_last
            return array

        taps = padded(ctx.vector(self.conv.weight).transpose(1, 2, 0))
        bias = padded(ctx.vector(self.conv.bias)) if self.conv.bias else None
        ctx.call(
            self.work("convolution"),
            kernels.causal_conv,
            *(out, ctx[self.conv.x], ctx.batch.states.metadata, self.layer_state(ctx), taps, bias),
            dilation=self.conv.dilation,
            unary_ops=self.unary_ops,
        )


class _Head(NamedTuple):
    """One head's operands for one sequence, or their gradients."""

    q: Floats
    """`[token, key channel]`, as is `k`."""
    k: Floats
    v: Floats
    """`[token, value channel]`"""
    log_decay: Floats
    """`[token, 1]`, as is `beta`."""
    beta: Floats


@op
class LinearAttention(Tensor):
    """Gated linear attention, as `_kernels.recurrent` defines it.

    The reference unrolls the recurrence into a causal attention matrix, and so has no loop over tokens.
    """

    x: Tensor
    """The queries, keys and values of all heads."""
    gates: Tensor
    """Begins with each head's dt."""
    heads: StateHeads
    a_log: Weight
    dt_bias: Weight

    name: ClassVar[str]
    corrects: ClassVar[bool]
    """Whether what the state already recalls for a key is subtracted from the value to be written."""

    @abstractmethod
    def bind(self, ctx: "LoweredGraph", work: KernelWork, *arguments: Any) -> None:
        """Calls the op's kernel, adding its own weights and constants to `arguments`."""

    def infer_width(self) -> int:
        assert self.heads.num_heads % self.heads.num_key_heads == 0
        assert self.x.width == 2 * self.heads.key_width + self.heads.value_width
        assert self.a_log.shape == self.dt_bias.shape == (self.heads.num_heads,)
        return self.heads.value_width

    def lower(self) -> list[FusedOp]:
        return [FusedLinearAttention(self)]

    def _time_steps(self, ctx: "NumpyReference") -> tuple[Floats, Floats, Floats]:
        """The time steps and their derivatives by dt, `[token, head]`, and a unit step's log decay."""
        raw = ctx[self.gates][:, : self.heads.num_heads] + ctx.floats(self.dt_bias)
        return np.logaddexp(raw, 0), _sigmoid(raw), -np.exp(ctx.floats(self.a_log))

    def _attend(self, ctx: "NumpyReference", *operands: Floats) -> Floats:
        """From `_Head`'s fields for all heads and tokens, each `[token, head, ...]`."""
        out = np.empty_like(operands[2])
        for rows, index, head in self._each_head(ctx, *operands):
            scores, _, _, written = self._unroll(head)
            out[rows, index] = scores @ written
        return out

    def _attend_back(self, ctx: "NumpyReference", grad: Floats, *operands: Floats) -> list[Floats]:
        """The gradient of each operand of `_attend`."""
        grads = [np.zeros_like(each) for each in operands]
        for rows, index, head in self._each_head(ctx, *operands):
            places = [self.heads.key_head(index)] * 2 + [index] * 3
            for total, place, part in zip(
                grads, places, self._head_back(head, grad[rows, index]), strict=True
            ):
                total[rows, place] += part
        return grads

    def _each_head(self, ctx: "NumpyReference", *operands: Floats) -> Iterator[tuple[slice, int, _Head]]:
        q, k, *others = operands
        for rows in ctx.sequence_rows:
            for index in range(self.heads.num_heads):
                shared = (each[rows, self.heads.key_head(index)] for each in (q, k))
                yield rows, index, _Head(*shared, *(each[rows, index] for each in others))

    def _unroll(self, head: _Head) -> tuple[Floats, Floats, Floats, Floats]:
        """The scores, decays and keys' overlaps, `[token, earlier token]`, and the values written."""
        elapsed = np.cumsum(head.log_decay, axis=0, dtype=np.float64)
        log_decays = np.minimum(elapsed - elapsed.T, 0).astype(np.float32)
        decays = np.tril(np.exp(log_decays, where=log_decays > -40, out=np.zeros_like(log_decays)))
        overlaps, written = np.zeros_like(decays), head.beta * head.v
        if self.corrects:
            overlaps = np.tril(head.k @ head.k.T * decays, -1)
            written = _solve_unit_lower(head.beta * overlaps, written)
        return head.q @ head.k.T * decays, decays, overlaps, written

    def _head_back(self, head: _Head, grad: Floats) -> _Head:
        scores, decays, overlaps, written = self._unroll(head)
        grad_scores, grad_written = grad @ written.T, scores.T @ grad
        grad_system = np.zeros_like(scores)
        if self.corrects:
            flipped = (head.beta * overlaps).T[::-1, ::-1]
            grad_written = _solve_unit_lower(flipped, grad_written[::-1])[::-1]
            grad_system = np.tril(-grad_written @ written.T, -1)
        grad_qk, grad_kk = grad_scores * decays, head.beta * grad_system * decays
        grad_logs = grad_scores * scores + head.beta * grad_system * overlaps
        return _Head(
            q=grad_qk @ head.k,
            k=grad_qk.T @ head.q + (grad_kk + grad_kk.T) @ head.k,
            v=head.beta * grad_written,
            log_decay=np.cumsum((grad_logs.sum(axis=1) - grad_logs.sum(axis=0))[::-1])[::-1, None],
            beta=((grad_written * head.v).sum(axis=1) + (grad_system * overlaps).sum(axis=1))[:, None],
        )


def _solve_unit_lower(below: Floats, rows: Floats) -> Floats:
    """Solves `(I + below) @ result = rows` by halves, for a `below` that is strictly lower triangular."""
    if len(rows) <= 32:
        return np.linalg.solve(below + np.eye(len(rows), dtype=np.float32), rows).astype(np.float32)
    half = len(rows) // 2
    first = _solve_unit_lower(below[:half, :half], rows[:half])
    return np.concatenate(
        [first, _solve_unit_lower(below[half:, half:], rows[half:] - below[half:, :half] @ first)]
    )


def _by_head(x: Floats, dim: int) -> Floats:
    return x.reshape(len(x), -1, dim)


def _joined(*parts: Floats) -> Floats:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


@op
class GatedDeltaRule(LinearAttention):
    """`x` is queries and keys, which it L2-norms, and values. `gates` is dt and then beta's logit."""

    name, corrects = "delta rule", True

    def infer_width(self) -> int:
        assert self.gates.width == 2 * self.heads.num_heads
        return super().infer_width()

    def reference(self, ctx: "NumpyReference") -> Floats:
        return _joined(self._attend(ctx, *self._operands(ctx)))

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        operands, (_, slope, rate) = self._operands(ctx), self._time_steps(ctx)
        q, k, v, log_decay, beta = self._attend_back(ctx, _by_head(grad, self.heads.value_dim), *operands)
        (unit, lengths), grad_unit = self._unit_heads(ctx), np.hstack([q * self.heads.key_dim**-0.5, k])
        grad_raw = (grad_unit - unit * (grad_unit * unit).sum(axis=2, keepdims=True)) / lengths
        grad_logit = beta * operands[4] * (1 - operands[4])
        return [_joined(grad_raw, v), _joined(log_decay[..., 0] * rate * slope, grad_logit)]

    def bind(self, ctx: "LoweredGraph", work: KernelWork, *arguments: Any) -> None:
        weights = GateWeights(ctx.vector(self.a_log), ctx.vector(self.dt_bias))
        ctx.call(work, kernels.gated_delta_rule, *arguments, weights, heads=self.heads)

    def _unit_heads(self, ctx: "NumpyReference") -> tuple[Floats, Floats]:
        """The query heads and then the key heads, normed, and their norms."""
        raw = _by_head(ctx[self.x][:, : 2 * self.heads.key_width], self.heads.key_dim)
        lengths = np.sqrt((raw * raw).sum(axis=2, keepdims=True) + L2_NORM_EPS)
        return raw / lengths, lengths

    def _operands(self, ctx: "NumpyReference") -> list[Floats]:
        (q, k), (dt, _, rate) = np.split(self._unit_heads(ctx)[0], 2, axis=1), self._time_steps(ctx)
        v = _by_head(ctx[self.x][:, 2 * self.heads.key_width :], self.heads.value_dim)
        beta = _sigmoid(ctx[self.gates][:, self.heads.num_heads :])
        return [q * self.heads.key_dim**-0.5, k, v, (dt * rate)[..., None], beta[..., None]]


@op
class Mamba2(LinearAttention):
    """The selective scan. `x` is Mamba's x, B and C: values, keys and queries. Its groups are key heads."""

    skip: Weight
    """D: how much of each head's value is added to its output."""
    dt_limits: tuple[float, float] = (0.0, float("inf"))

    name, corrects = "Mamba-2", False

    def infer_width(self) -> int:
        assert (self.gates.width,) == self.skip.shape == (self.heads.num_heads,)
        return super().infer_width()

    def reference(self, ctx: "NumpyReference") -> Floats:
        operands = self._operands(ctx)
        return _joined(self._attend(ctx, *operands) + operands[2] * ctx.floats(self.skip)[:, None])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        grad, (dt, slope, rate) = _by_head(grad, self.heads.value_dim), self._time_steps(ctx)
        q, k, v, log_decay, beta = self._attend_back(ctx, grad, *self._operands(ctx))
        grad_dt = (log_decay[..., 0] * rate + beta[..., 0]) * (dt == dt.clip(*self.dt_limits))
        return [_joined(v + grad * ctx.floats(self.skip)[:, None], k, q), grad_dt * slope]

    def bind(self, ctx: "LoweredGraph", work: KernelWork, *arguments: Any) -> None:
        weights = GateWeights(*map(ctx.vector, (self.a_log, self.dt_bias, self.skip)))
        ctx.call(work, kernels.mamba2_scan, *arguments, weights, heads=self.heads, dt_limits=self.dt_limits)

    def _operands(self, ctx: "NumpyReference") -> list[Floats]:
        heads, (dt, _, rate) = self.heads, self._time_steps(ctx)
        v, k, q = np.split(ctx[self.x], [heads.value_width, heads.value_width + heads.key_width], axis=1)
        dt = dt.clip(*self.dt_limits)
        keys = (_by_head(each, heads.key_dim) for each in (q, k))
        return [*keys, _by_head(v, heads.value_dim), (dt * rate)[..., None], dt[..., None]]


@op
class FusedLinearAttention(Recurrence):
    output: LinearAttention

    @property
    def log_width(self) -> int:
        return self.output.heads.operand_width

    @property
    def scratch_width(self) -> int:
        return self.log_width

    @property
    def state(self) -> StateSpec:
        heads = self.output.heads
        return StateSpec(heads.num_heads * heads.strips, heads.tile_shape[0] * heads.tile_shape[1])

    @property
    def operations(self) -> int:
        heads = self.output.heads
        return (8 if self.output.corrects else 6) * heads.key_dim * heads.value_width

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        node = self.output
        with ctx.buffers.borrowed(ctx.capacity.tokens, self.log_width) as operands:
            inputs = ctx[node.x], ctx[node.gates], ctx.count, operands
            node.bind(
                ctx, self.work(node.name), out, *inputs, ctx.batch.states.metadata, self.layer_state(ctx)
            )
