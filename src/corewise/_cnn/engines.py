"""ONNX Runtime and OpenVINO behind one call, each instance on cores of its own."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from corewise import _checks as check
from corewise._cnn import images, onnx_files
from corewise._cnn.model import Array, OnnxModel, as_type
from corewise._cnn.onnx_files import PortSpec
from corewise._cnn.runtimes import onnxruntime, openvino, openvino_core
from corewise._cnn.settings import CnnSettings
from corewise._errors import CorewiseError
from corewise._runtime.placement import Placement, partition_machine, place
from corewise._runtime.team import pin_thread
from corewise._runtime.topology import detect_topology

Session: TypeAlias = Callable[[Mapping[str, Array]], list[Array]]
"""From the inputs by name to the outputs in order. It lets go of the GIL, and serves one thread at a time."""

_SOURCE_LINES = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")
"""OpenVINO says where in its code each error passed."""


@dataclass(frozen=True)
class InferenceInstance:
    model: OnnxModel
    engine: str
    session: Session
    placement: Placement | None = None  # OpenVINO pins its own threads
    leader_cpus: tuple[int, ...] = ()

    @contextmanager
    def placed(self) -> Iterator[None]:
        """For the thread that calls `run`, which takes part in the work."""
        with self.placement.applied() if self.placement else nullcontext():
            if self.leader_cpus:
                pin_thread(self.leader_cpus)
            yield

    def run(self, samples: Array) -> Array:
        """The scores, or else the first output, for up to the settings' batch of samples."""
        count = len(samples)
        if missing := (self.model.fixed_batch or count) - count:
            samples = np.concatenate([samples, np.zeros_like(samples, shape=(missing, *samples.shape[1:]))])
        with translate_errors(self.engine, "run", self.model):
            found = self.session({self.model.inputs[0].name: samples})
        outputs = self.model.heads[0].read(found) if self.model.heads else found[0]
        if outputs.shape[:1] != (len(samples),):
            raise CorewiseError(
                f"{self.model.name} gave {list(outputs.shape)} for a batch of {len(samples)}, "
                "and not a row for each. Try a batch of 1."
            )
        return outputs[:count]


def load_instances(model: OnnxModel, settings: CnnSettings) -> list[InferenceInstance]:
    """Ready for batches of `model.sample`."""
    with _loading(settings.engine, model):
        if settings.engine == "openvino":
            compiled = compile_openvino(model, settings)
            sessions = [_openvino_session(compiled, settings) for _ in range(settings.instances)]
            return [InferenceInstance(model, settings.engine, session) for session in sessions]
        return [_ort_instance(model, settings, placement) for placement in _placements(settings)]


def _load_raw_session(model: OnnxModel, settings: CnnSettings) -> Session:
    """One session that takes whatever shapes the file allows."""
    settings = settings._replace(instances=1)
    with _loading(settings.engine, model):
        if settings.engine == "openvino":
            return _openvino_session(compile_openvino(model, settings, for_samples=False), settings)
        return _ort_instance(model, settings, _placements(settings)[0]).session


@contextmanager
def _loading(engine: str, model: OnnxModel) -> Iterator[None]:
    """An engine reads the file for itself, perhaps long after its labels and preprocessing were read."""
    try:
        with translate_errors(engine, "load", model):
            yield
    finally:
        model.check_unchanged(onnx_files.read(model.path)[1])


@contextmanager
def translate_errors(engine: str, verb: str, model: OnnxModel) -> Iterator[None]:
    try:
        yield
    except CorewiseError:
        raise
    except Exception as error:  # neither engine has a base class for its errors
        cause = " ".join(_SOURCE_LINES.sub("", str(error)).split())[:500].rstrip(".")
        advice = " Try onnxruntime, which has more ops." if (engine, verb) == ("openvino", "load") else ""
        raise CorewiseError(f"{engine} cannot {verb} {model.name}: {cause}.{advice}") from None


def open_ort(
    model: Path | bytes, threads: int, worker_cpus: Sequence[Sequence[int]] = (), **options: object
) -> Any:
    """An `InferenceSession` of a path, or of a file's content. `worker_cpus` has the CPUs of each worker."""
    runtime = onnxruntime()
    session_options = runtime.SessionOptions()
    session_options.intra_op_num_threads, session_options.log_severity_level = (
        threads,
        4,
    )  # its errors come as exceptions too
    session_options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # decoding needs the cores too
    if worker_cpus:
        cpus = ";".join(",".join(str(cpu + 1) for cpu in core) for core in worker_cpus)  # it counts from 1
        session_options.add_session_config_entry("session.intra_op_thread_affinities", cpus)
    for name, value in options.items():
        setattr(session_options, name, value)
    source, weights = (model, {}) if isinstance(model, bytes) else _for_ort(model)
    if weights:
        session_options.add_external_initializers(list(weights), list(weights.values()))
    session = runtime.InferenceSession(source, session_options, ["CPUExecutionProvider"])
    session.external_weights = weights  # which it may go on reading
    return session


def _for_ort(path: Path) -> tuple[str | bytes, dict[str, Any]]:
    """What to open, and any weights to pass beside it.

    ONNX Runtime maps external data, and would then follow whatever is written over it. So that is read here,
    into the graph if protobuf can hold it. Nor does it take a path whose bytes are not UTF-8.
    """
    proto, _ = onnx_files.read(path)
    external_bytes = onnx_files.external_bytes(proto, path)
    if not external_bytes and not re.search("[\ud800-\udfff]", str(path)):
        return str(path), {}
    if proto.ByteSize() + external_bytes <= onnx_files.MAX_BYTES:
        return bytes(onnx_files.read(path, with_weights=True)[0].SerializeToString()), {}
    data, arrays = onnx_files.split_weights(proto, path)
    return data, {name: onnxruntime().OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}


def _placements(settings: CnnSettings) -> list[Placement]:
    machine = detect_topology()
    if settings.instances == 1:
        return [place(machine, threads=settings.threads)]
    partitions = partition_machine(
        machine, settings.instances
    )  # which keeps each to a socket, unless told not to
    if any(each.threads < settings.threads for each in partitions):
        partitions = partition_machine(
            machine, settings.instances, cores=machine.cpus if machine.can_pin else None
        )
    return [place(machine, cores=each.cores, numa=each.numa) for each in partitions]


def _pinned_cores(placement: Placement, threads: int) -> tuple[tuple[int, ...], ...]:
    """A core for each thread, or after a pause the system often wakes two on one, which halves the speed.

    None with fewer threads than cores, where two processes would be pinned to the same ones.
    """
    own = placement.topology
    return own.cores if own.can_pin and threads == len(own.cores) else ()


def _ort_instance(model: OnnxModel, settings: CnnSettings, placement: Placement) -> InferenceInstance:
    leader, *workers = _pinned_cores(placement, settings.threads) or [()]
    with placement.applied():  # which the session's threads and its weights keep
        session = open_ort(model.path, settings.threads, workers)
    return InferenceInstance(
        model, settings.engine, lambda feeds: session.run(None, feeds), placement, leader
    )


def compile_openvino(
    model: OnnxModel, settings: CnnSettings, *, for_samples: bool = True, **config: object
) -> Any:
    """Its threads come from one pool for the whole process, so instances are its streams, which it pins."""
    network = openvino_core().read_model(model.path)
    if for_samples:
        batch = model.fixed_batch or openvino().Dimension(1, settings.batch)
        network.reshape(openvino().PartialShape([batch, *model.sample.shape]))
    config |= {
        "INFERENCE_PRECISION_HINT": "bf16" if settings.precision == "bf16" else "f32",  # never its own choice
        "INFERENCE_NUM_THREADS": settings.threads * settings.instances,
    }
    if settings.instances > 1:
        config |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(settings.instances)}
    if settings.instances > 1 or (for_samples and _pinned_cores(_placements(settings)[0], settings.threads)):
        config |= {"ENABLE_CPU_PINNING": True}
    return openvino_core().compile_model(network, "CPU", config)


def _openvino_session(compiled: Any, settings: CnnSettings) -> Session:
    request = compiled.create_infer_request()

    def infer(feeds: Mapping[str, Array]) -> list[Array]:
        if settings.instances == 1:
            return list(request.infer(dict(feeds)).to_tuple())
        request.start_async(dict(feeds))  # only then does it run on a stream's own thread
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return infer


class RawSession:
    """It serves one thread at a time."""

    def __init__(self, model: OnnxModel, settings: CnnSettings) -> None:
        self._model, self._engine = model, settings.engine
        self._session = _load_raw_session(model, settings)

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        feeds = _checked_feeds(self._model, inputs)
        with translate_errors(self._engine, "run", self._model):
            outputs = self._session(feeds)
        return {port.name: output for port, output in zip(self._model.outputs, outputs, strict=True)}


def read_inputs(model: OnnxModel, files: Sequence[Path]) -> dict[str, Array]:
    """The arrays for `RawSession.run`, from one .npy file for each input, in the model's order."""
    names = [port.name for port in model.inputs]
    arrays = [each for each in map(images.read, files[: len(names)]) if isinstance(each, np.ndarray)]
    if not len(files) == len(arrays) == len(names):
        raise CorewiseError(f"With --output, give a .npy file for each input, in order: {', '.join(names)}.")
    return dict(zip(names, arrays, strict=True))


def _checked_feeds(model: OnnxModel, inputs: object) -> dict[str, Array]:
    names = [port.name for port in model.inputs]
    feeds = inputs if isinstance(inputs, Mapping) else dict.fromkeys(names[:1], inputs)
    if set(feeds) != set(names):
        raise CorewiseError(f"{model.name} takes arrays named {', '.join(names)}, and no others.")
    return {port.name: _checked_array(feeds[port.name], port) for port in model.inputs}


def _checked_array(array: object, port: PortSpec) -> Array:
    if not isinstance(array, np.ndarray):
        raise check.invalid(port.name, array, f"an array of {port}")
    if not array.size or not port.takes(array.shape):
        raise CorewiseError(f"{port.name} must be {port}, not {list(array.shape)}.")
    return as_type(array, port.dtype, port.name)
