"""This machine's GPUs, for `doctor` and `plan`."""

from typing import Any, NamedTuple

import psutil

from corewise._errors import EngineError
from corewise._gpu.device import Gpu, NoGpu
from corewise._gpu.kernels import Kernels
from corewise._gpu.rates import DISPATCHES_PER_LAYER, GpuRates, measure_rates

__all__ = ["DISPATCHES_PER_LAYER", "MeasuredGpu", "examine_gpus", "measure_gpu"]

_MOST_BYTES = 1 << 40


class MeasuredGpu(NamedTuple):
    name: str
    room_bytes: int
    rates: GpuRates


def examine_gpus() -> dict[str, Any]:
    """The facts, under the keys of `corewise doctor --json`."""
    try:
        with Gpu() as gpu:
            chosen = gpu.open().adapter
    except (NoGpu, EngineError) as error:
        return {"gpus": [], "gpus_reason": str(error)}
    return {
        "gpus": [each._asdict() | {"chosen": each is chosen} for each in gpu.adapters],
        "gpus_reason": None,
    }


def measure_gpu() -> MeasuredGpu:
    """The one that `gpu_layers` would use."""
    with Gpu() as gpu:
        adapter = gpu.open().adapter
        room_bytes = gpu.room_bytes(
            psutil.virtual_memory().available if adapter.shares_memory else _MOST_BYTES
        )
        return MeasuredGpu(adapter.name, room_bytes, measure_rates(Kernels(gpu)))
