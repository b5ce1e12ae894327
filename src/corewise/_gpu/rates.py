"""A short trial of a GPU, with the matmul that a model would use."""

from time import perf_counter
from typing import NamedTuple

from corewise._gpu.kernels import Columns, Kernels, MatrixBuffers, QuantizedRows
from corewise._gpu.protocol import Job, ProgramId
from corewise._kernels.formats import INT4, PANEL
from corewise._runtime.memory import packed_size

_WIDTH, _PREFILL_TOKENS = 4096, 64
_PANELS = (8, 32, 128, 512, 2048, 7168)
"""A slow adapter is timed on a small matrix. The last is 250 MB, which no GPU's cache holds."""
_ENOUGH_S = 0.005
_REPEATS, _TINY_REPEATS = 4, 128

DISPATCHES_PER_LAYER = 11
"""Four matmuls, the quantization before each, and three kernels of attention."""


class GpuRates(NamedTuple):
    read_bytes_per_s: float
    """Of weights, in decode."""
    operations_per_s: float
    """In prefill."""
    dispatch_s: float
    """The least that a kernel takes, or that it takes to record."""
    round_trip_s: float


def measure_rates(kernels: Kernels) -> GpuRates:
    """Its buffers stay allocated."""
    gpu = kernels.gpu
    sizes = [count for count in _PANELS if _layout_bytes(count) <= gpu.adapter.binding_bytes]
    weights = {name: kernels.allocate(spec.nbytes) for name, spec in INT4.layout(sizes[-1], _WIDTH).items()}
    x = QuantizedRows(*map(kernels.allocate, (_PREFILL_TOKENS * _WIDTH, 4 * _PREFILL_TOKENS, 4)))
    out = kernels.allocate(4 * _PREFILL_TOKENS * PANEL * sizes[-1])

    def program(tokens: int, panels: int, repeats: int) -> ProgramId:
        matrix = MatrixBuffers(INT4.bits, panels, _WIDTH, panels * PANEL, **weights)
        return gpu.compile([*kernels.matmul(tokens, Columns(out, matrix.outputs), x, matrix)] * repeats)

    def panels_per_s(tokens: int) -> float:
        for panels in sizes:
            if (
                seconds := gpu.time([kernels.batch_size(tokens)], program(tokens, panels, _REPEATS))
            ) > _ENOUGH_S:
                break
        return _REPEATS * panels / seconds

    def step_s(launches: int) -> float:
        job, times = Job([kernels.batch_size(1)], program(1, 1, launches), out.id, 4), []
        for _ in range(4):
            start = perf_counter()
            list(gpu.run([job]))
            times.append(perf_counter() - start)
        return min(times)

    return GpuRates(
        panels_per_s(1) * _layout_bytes(1),
        panels_per_s(_PREFILL_TOKENS) * 2 * _PREFILL_TOKENS * PANEL * _WIDTH,
        max(0, step_s(_TINY_REPEATS) - (round_trip_s := step_s(0))) / _TINY_REPEATS,
        round_trip_s,
    )


def _layout_bytes(panels: int) -> int:
    return packed_size(INT4.layout(panels, _WIDTH))
