"""Our INT8 quantizer against ONNX Runtime's and NNCF's: `python -m benchmarks.vision_quantizers PHOTOS OUT`.

Each quantizes every layer from the same calibration images. Each file is then scored against FP32 on other
images, in both engines. `--guard` instead counts the layers that our accuracy guard keeps in float with
`ort-7bit`. NNCF is no dependency of ours, so install it first.
"""

import argparse
import random
import sys
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from types import SimpleNamespace

import numpy as np
import onnx

from corewise._cnn import int8, onnx_files
from corewise._cnn.images import find_images
from corewise._cnn.int8.accuracy import ImageSplit
from corewise._cnn.int8.calibration import CalibratedGraph
from corewise._cnn.int8.network import FloatGraph
from corewise._cnn.int8.qdq import as_float, plan
from corewise._cnn.int8.quantization import _AccuracyGuard
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.profile import profile
from corewise._cnn.runtimes import installed_engines, onnxruntime
from corewise._cnn.settings import CnnSettings

_LAYER_OPS = ("Conv", "Gemm", "MatMul", "FullyConnected")


def with_corewise(model: OnnxModel, samples: Array, path: Path) -> None:
    calibrated = CalibratedGraph(model, samples, threads=1)
    onnx_files.write(calibrated.to_onnx(calibrated.layers.keys()), path)


def with_onnxruntime(model: OnnxModel, samples: Array, path: Path, *, reduce_range: bool) -> None:
    """`reduce_range` gives 7-bit weights, which its docs advise for CPUs without VNNI."""
    from onnxruntime import quantization

    quantization.quant_pre_process(model.path, path, skip_symbolic_shape=True)
    _quantize_static(path, path, _feeds(model, samples), reduce_range=reduce_range)


def with_nncf(
    model: OnnxModel, samples: Array, path: Path, *, overflow_fix: str, preset: str = "PERFORMANCE"
) -> None:
    """`overflow_fix` says which layers get 7-bit weights. The preset MIXED has asymmetric activations."""
    sys.modules["openvino_telemetry"] = None  # so that NNCF falls back on its no-op stub
    import nncf

    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix[overflow_fix])
    dataset = nncf.Dataset(_feeds(model, samples))
    options = {"preset": nncf.QuantizationPreset[preset], "advanced_parameters": advanced}
    quantized = nncf.quantize(onnx.load(model.path), dataset, subset_size=len(samples), **options)
    onnx.save(quantized, path)


QUANTIZERS: dict[str, Callable[[OnnxModel, Array, Path], None]] = {
    "corewise": with_corewise,
    "ort-7bit": partial(with_onnxruntime, reduce_range=True),
    "ort-8bit": partial(with_onnxruntime, reduce_range=False),
    "nncf-7bit": partial(with_nncf, overflow_fix="ENABLE"),
    "nncf-default": partial(with_nncf, overflow_fix="FIRST_LAYER"),
    "nncf-mixed": partial(with_nncf, overflow_fix="FIRST_LAYER", preset="MIXED"),
}


class OrtCalibratedGraph:
    """`ort-7bit` in the place of `CalibratedGraph`. It quantizes the nodes that ours would."""

    def __init__(self, model: OnnxModel, samples: Array, folder: Path) -> None:
        self._network, self._folder = FloatGraph(model), folder
        self.layers = self._network.layers
        onnx.save(as_float(self._network), folder / "float.onnx")
        self._quantize(_feeds(model, samples))  # fills its calibration cache

    def to_onnx(self, layers: Set[str]) -> onnx.ModelProto:
        chosen = plan(self._network, layers)
        fused = {node.name for node in self._network.nodes if node.output[0] in chosen.int8_outputs}
        return self._quantize([], nodes_to_quantize=sorted(chosen.int8_nodes | fused))

    def _quantize(self, feeds: list[dict[str, Array]], **options: object) -> onnx.ModelProto:
        source, output, cache = (self._folder / name for name in ("float.onnx", "int8.onnx", "ranges.json"))
        _quantize_static(source, output, feeds, reduce_range=True, calibration_cache_path=cache, **options)
        return onnx.load(output)


def _quantize_static(source: Path, output: Path, feeds: list[dict[str, Array]], **options: object) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    quantize_static(source, output, reader, per_channel=True, activation_type=QuantType.QUInt8, **options)


def _feeds(model: OnnxModel, samples: Array) -> list[dict[str, Array]]:
    return [{model.inputs[0].name: sample[None]} for sample in samples]


def log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def print_scores(name: str, path: Path, samples: Array, exact: Array) -> None:
    model = open_onnx_model(path)
    for engine in installed_engines():
        settings = CnnSettings(engine, "int8", threads=1, instances=1, batch=1)
        found, ops = int8.outputs_of(model, settings, samples), profile(model, settings, runs=3)
        kl = (np.exp(log_softmax(exact)) * (log_softmax(exact) - log_softmax(found))).sum(axis=1)
        layers = [op for op in ops if op.op != "Convert" and any(kind in op.op for kind in _LAYER_OPS)]
        print(
            f"{name} in {engine}: top-1 {int8.agreement(exact, found):.1%}, "
            f"KL {kl.mean():.4f} ± {kl.std(ddof=1) / len(kl) ** 0.5:.4f}, "
            f"logit RMS error {np.sqrt(np.mean((found - exact) ** 2)):.3f}, "
            f"{sum(not op.is_float for op in layers)} of {len(layers)} layers run in INT8",
            flush=True,
        )


def guard_onnxruntime(model: OnnxModel, split: ImageSplit, target: float, path: Path) -> None:
    """The guard stops by the scoring images, which flatters the file that it writes to `path`."""
    with TemporaryDirectory() as folder:
        graph = OrtCalibratedGraph(model, split.calibration, Path(folder))
        result = _AccuracyGuard(model, graph, split, 1, Path(folder, "trial.onnx")).search(target)
        onnx.save(graph.to_onnx(graph.layers.keys() - result.float_layers), path)
    print(f"The guard keeps {len(result.float_layers)} layers in float: {result.float_layers}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder")
    parser.add_argument("out", type=Path, help="a folder for the INT8 files. Those that exist are reused")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    parser.add_argument("--calibration", type=int, default=100, metavar="IMAGES")
    parser.add_argument("--scoring", type=int, default=200, metavar="IMAGES")
    parser.add_argument("--guard", type=float, metavar="AGREEMENT")
    options = parser.parse_args()

    onnxruntime()  # with its telemetry off, before either library imports it
    model = open_onnx_model(options.model)
    photos = random.Random(0).sample(find_images([options.photos]), options.calibration + options.scoring)
    calibration, scoring = np.split(int8.read_samples(model, photos), [options.calibration])
    exact = int8.outputs_of(model, CnnSettings("onnxruntime", "fp32", 1, 1, 1), scoring)
    options.out.mkdir(exist_ok=True)
    if options.guard:
        split = ImageSplit(calibration, scoring, photos[options.calibration :])
        guard_onnxruntime(model, split, options.guard, path := options.out / "ort-guarded.onnx")
        print_scores("ort-guarded", path, scoring, exact)
        return
    for name in options.quantizers:
        if not (path := options.out / f"{name}.onnx").exists():
            start = process_time()
            QUANTIZERS[name](model, calibration, path)
            print(f"{name}: quantized in {process_time() - start:.0f} CPU-seconds", flush=True)
        print_scores(name, path, scoring, exact)


if __name__ == "__main__":
    main()
