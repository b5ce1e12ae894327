"""A CNN's run settings: engine, precision, threads, instances and batch size, with their defaults."""

from typing import Any, NamedTuple

from corewise import _checks as check
from corewise._cnn.model import OnnxModel
from corewise._cnn.runtimes import ENGINES, openvino_core
from corewise._errors import CorewiseError
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology

PRECISIONS = ("fp32", "bf16", "int8")
MAX_BATCH = 256
MAX_THREADS = 1024


class CnnSettings(NamedTuple):
    engine: str
    precision: str
    threads: int  # of each instance
    instances: int
    batch: int  # the maximum batch size

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        team = threads if self.instances == 1 else f"{self.instances} instances of {threads}"
        return f"{self.engine}, {self.precision}, {team}, batch {self.batch}"


class CnnOverrides(NamedTuple):
    """The settings that a caller gave. None leaves one to the tuning or the default."""

    engine: str | None = None
    precision: str | None = None
    threads: int | None = None
    instances: int | None = None
    batch: int | None = None

    def checked(self) -> dict[str, Any]:
        """Validates the settings that were given, and returns them by name."""
        choices = {"engine": ENGINES, "precision": PRECISIONS}
        return {
            name: check.choice(name, value, choices[name])
            if name in choices
            else check.integer(name, value, 1, MAX_BATCH if name == "batch" else MAX_THREADS)
            for name, value in self._asdict().items()
            if value is not None
        }


def precisions(model: OnnxModel, engine: str) -> list[str]:
    """The precisions that `engine` runs natively on this CPU. ONNX Runtime has no BF16 convolutions."""
    if model.is_quantized:
        return ["int8"]
    if engine == "openvino" and "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return ["fp32", "bf16"]
    return ["fp32"]


def resolve_settings(model: OnnxModel, overrides: CnnOverrides) -> CnnSettings:
    """Fills in the defaults, and refuses settings that the model or this machine cannot run."""
    machine = detect_topology()
    precision = overrides.precision or ("int8" if model.is_quantized else "fp32")
    engine = overrides.engine or ("openvino" if precision == "bf16" else "onnxruntime")
    instances = overrides.instances or 1
    cores = place(machine).topology.threads if instances == 1 else machine.threads
    threads = overrides.threads or max(1, cores // instances)
    if precision not in precisions(model, engine):
        raise CorewiseError(_precision_refusal(model, engine, precision))
    if threads * instances > len(machine.cpus):
        raise CorewiseError(
            f"That is {threads * instances:,} threads, and this process may use {len(machine.cpus)} "
            "CPUs. Ask for fewer threads or instances."
        )
    if model.fixed_batch and (overrides.batch or 1) > model.fixed_batch:
        raise CorewiseError(
            f"{model.name} was exported for batches of {model.fixed_batch}, and takes no more."
        )
    return CnnSettings(engine, precision, threads, instances, overrides.batch or model.fixed_batch or 1)


def _precision_refusal(model: OnnxModel, engine: str, precision: str) -> str:
    if model.is_quantized:
        return f"{model.name} is quantized, so it runs only in int8. For {precision}, name the original."
    if precision == "int8":
        return f"{model.name} is not quantized. Make an int8 file with `corewise vision quantize`."
    return f"{engine} does not compute in {precision} on this CPU. Leave the precision out."
