"""Exports a transformers classifier to ONNX: `python -m corewise._cnn.exporter FOLDER FILE`.

It runs as a child process, and is the only code that imports torch. It writes the file only if our
preprocessing and the exported graph both match transformers.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from corewise._cnn import onnx_files
from corewise._cnn.loading import description_metadata
from corewise._cnn.preprocessing import Preprocessing
from corewise._cnn.runtimes import onnxruntime
from corewise._errors import CorewiseError

_OPSET = 18
_PIXEL_TOLERANCE = 2.5  # of 255. Pillow and torchvision round differently as they resize


def export(folder: str, path: Path) -> None:
    runtime = onnxruntime()  # before torch imports it
    import torch
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    local = {"local_files_only": True, "trust_remote_code": False}
    network, loading = AutoModelForImageClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **local
    )
    if missing := sorted(loading["missing_keys"]):
        raise CorewiseError(f"It has no weights for {missing[0]}, so it is not a trained classifier")
    processor = AutoImageProcessor.from_pretrained(folder, **local)
    config = json.loads(processor.to_json_string())
    pixels = torch.from_numpy(_checked_samples(processor, config))
    with torch.inference_mode():
        logits = network.eval()(pixels).logits.numpy()
    batch = {0: torch.export.Dim("batch")}
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    program = torch.onnx.export(network, (pixels,), dynamic_shapes=(batch,), opset_version=_OPSET, **names)
    model = _without_traces(program.model_proto)
    ours = runtime.InferenceSession(model.SerializeToString()).run(None, {"pixel_values": pixels.numpy()})[0]
    if not np.abs(ours - logits).max() <= 1e-3 * np.abs(logits).max():
        raise CorewiseError("The exported graph does not give the model's scores")
    labels = [str(network.config.id2label[index]) for index in range(logits.shape[1])]
    is_multi_label = network.config.problem_type == "multi_label_classification"
    onnx_files.annotate(model, description_metadata(labels, config, is_multi_label=is_multi_label))
    onnx_files.write(model, path)


def _checked_samples(processor: Any, config: dict[str, Any]) -> Any:
    """Checks our preprocessing against `processor` on a wide and a tall image, and returns its samples."""
    preprocessing = Preprocessing.parse(config, "its preprocessor_config.json")
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    images = [colours.resize(size, Image.Resampling.BILINEAR) for size in ((501, 334), (334, 501))]
    theirs = processor(images, return_tensors="pt")["pixel_values"].numpy()
    ours = np.stack([preprocessing(image).transpose(2, 0, 1) for image in images])
    if ours.shape != theirs.shape or np.abs(ours - theirs).max() > _PIXEL_TOLERANCE * max(preprocessing.gain):
        raise CorewiseError(f"corewise cannot prepare images as its {type(processor).__name__} does")
    return theirs


def _without_traces(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drops torch's stack traces, which hold local paths, and names each layer after its weight."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    taken = {node.name for node in graph.node}
    for node in graph.node:
        layer = node.input[1].removesuffix(".weight") if node.op_type in ("Conv", "Gemm") else node.name
        if layer not in taken:
            node.name = layer
            taken.add(layer)
    return model


if __name__ == "__main__":
    try:
        export(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(f"\n{str(error).strip().partition(chr(10))[0].rstrip('.')[:400] or type(error).__name__}.")
