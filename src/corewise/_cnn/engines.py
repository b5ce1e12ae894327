"""ONNX Runtime and OpenVINO sessions behind one interface, with each instance on cores of its own."""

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
"""Maps inputs by name to outputs in graph order. It releases the GIL, and is not thread-safe."""

_SOURCE_LINES = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")
"""The C++ source locations in OpenVINO's error messages."""


@dataclass(frozen=True)
class InferenceInstance:
    """One copy of a model that runs one batch at a time: an ONNX Runtime session, or an OpenVINO stream."""

    model: OnnxModel
    engine: str
    session: Session
    placement: Placement | None = None  # OpenVINO pins its own threads
    leader_cpus: tuple[int, ...] = ()

    @contextmanager
    def placed(self) -> Iterator[None]:
        """Binds the thread that will call `run` to the instance's cores, since it computes too."""
        with self.placement.applied() if self.placement else nullcontext():
            if self.leader_cpus:
                pin_thread(self.leader_cpus)
            yield

    def run(self, samples: Array) -> Array:
        """The scores, or else the first output, with a row for each sample. A fixed batch is zero-padded."""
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
    """Loads `settings.instances` instances, for batches of `model.sample`."""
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
    """Checks that the file which the engine read is still the one that gave the labels and preprocessing."""
    try:
        with translate_errors(engine, "load", model):
            yield
    finally:
        model.check_unchanged(onnx_files.read(model.path)[1])


@contextmanager
def translate_errors(engine: str, verb: str, model: OnnxModel) -> Iterator[None]:
    """Turns an engine's exceptions into a `CorewiseError` of one line."""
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
    """An `InferenceSession` for a path or a serialized model. `options` are fields of `SessionOptions`."""
    runtime = onnxruntime()
    session_options = runtime.SessionOptions()
    session_options.intra_op_num_threads = threads
    session_options.log_severity_level = 4  # fatal only, since errors are raised too
    session_options.add_session_config_entry("session.force_spinning_stop", "1")  # frees cores for decoding
    if worker_cpus:
        cpus = ";".join(",".join(str(cpu + 1) for cpu in core) for core in worker_cpus)  # 1-based
        session_options.add_session_config_entry("session.intra_op_thread_affinities", cpus)
    for name, value in options.items():
        setattr(session_options, name, value)
    source, weights = (model, {}) if isinstance(model, bytes) else _ort_source(model)
    if weights:
        session_options.add_external_initializers(list(weights), list(weights.values()))
    session = runtime.InferenceSession(source, session_options, ["CPUExecutionProvider"])
    session.external_weights = weights  # keeps them alive, since the session may not have copied them
    return session


def _ort_source(path: Path) -> tuple[str | bytes, dict[str, Any]]:
    """The path or bytes to open, and any initializers to pass beside them.

    ONNX Runtime maps external data, so the weights would change if their file were overwritten. They are read
    here instead, into the graph if protobuf can hold them. A path that is not UTF-8 is also passed as bytes.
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
    partitions = partition_machine(machine, settings.instances)  # each within one socket
    if any(each.threads < settings.threads for each in partitions):
        all_cores = machine.cpus if machine.can_pin else None  # naming them lets a partition span sockets
        partitions = partition_machine(machine, settings.instances, cores=all_cores)
    return [place(machine, cores=each.cores, numa=each.numa) for each in partitions]


def _pinned_cores(placement: Placement, threads: int) -> tuple[tuple[int, ...], ...]:
    """A core for each thread. Unpinned, two threads often wake on one core, which halves the speed.

    Empty with fewer threads than cores, where two processes would be pinned to the same ones.
    """
    own = placement.topology
    return own.cores if own.can_pin and threads == len(own.cores) else ()


def _ort_instance(model: OnnxModel, settings: CnnSettings, placement: Placement) -> InferenceInstance:
    leader, *workers = _pinned_cores(placement, settings.threads) or [()]
    with placement.applied():  # the session's threads inherit the affinity, and its weights the NUMA policy
        session = open_ort(model.path, settings.threads, workers)
    return InferenceInstance(
        model, settings.engine, lambda feeds: session.run(None, feeds), placement, leader
    )


def compile_openvino(
    model: OnnxModel, settings: CnnSettings, *, for_samples: bool = True, **config: object
) -> Any:
    """A `CompiledModel` with a stream for each instance. OpenVINO has one thread pool, and pins it itself."""
    network = openvino_core().read_model(model.path)
    if for_samples:
        batch = model.fixed_batch or openvino().Dimension(1, settings.batch)
        network.reshape(openvino().PartialShape([batch, *model.sample.shape]))
    config |= {
        "INFERENCE_PRECISION_HINT": "bf16"
        if settings.precision == "bf16"
        else "f32",  # it may default to BF16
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
        request.start_async(dict(feeds))  # only async requests run on a stream's own threads
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return infer


class RawSession:
    """Runs any model on whole arrays, with no preprocessing or batching. It is not thread-safe."""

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
