"""Whether CNNs give the right answers: `python -m benchmarks.vision_accuracy PART PHOTOS`.

The photographs are dealt alternately into those that `vision quantize` gets and those that it never sees.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from corewise._cnn.images import find_images
from corewise._cnn.int8.accuracy import wilson_interval
from corewise._cnn.runtimes import installed_engines
from corewise.vision import Classifier

RESNET = "microsoft/resnet-50"


def top_classes(model: str | Path, photos: list[Path], engine: str, threads: int | None) -> np.ndarray:
    with Classifier(model, engine=engine, threads=threads, tuned="off") as classifier:
        return np.array([result.top[0].index for result in classifier.classify_all(photos)])


def show(title: str, exact: np.ndarray, found: np.ndarray) -> None:
    same = int((exact == found).sum())
    low, high = wilson_interval(same / len(exact), len(exact))
    print(f"{title}: {same} of {len(exact)}, {same / len(exact):.1%} ({low:.1%} to {high:.1%})", flush=True)


def parity(photos: list[Path], options: argparse.Namespace) -> None:
    """From the files on, so that decoding and preprocessing count."""
    import torch
    from transformers import AutoModelForImageClassification
    from transformers.image_utils import load_image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    photos = photos[:: max(1, len(photos) // 200)][:200]
    network = AutoModelForImageClassification.from_pretrained(options.model).eval()
    processor = AutoImageProcessor.from_pretrained(options.model)
    with torch.inference_mode():
        inputs = (processor(load_image(str(photo)), return_tensors="pt") for photo in photos)
        exact = np.array([int(network(**each).logits.argmax()) for each in inputs])
    for engine in installed_engines():
        found = top_classes(options.model, photos, engine, options.threads)
        show(f"FP32 in {engine} against transformers", exact, found)


def int8(photos: list[Path], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not options.int8.exists():
            for photo in photos[::2]:
                Path(folder, photo.name).symlink_to(photo.resolve())
            command = ["vision", "quantize", options.model, "--calibration", folder, "-o", options.int8]
            command += ["--min-agreement", options.min_agreement]
            command += ["--threads", options.threads] if options.threads else []
            subprocess.run([sys.executable, "-m", "corewise", *map(str, command)], check=True)
    unseen = photos[1::2]
    exact = top_classes(options.model, unseen, "onnxruntime", options.threads)
    print(f"FP32's most frequent class has {np.bincount(exact).max() / len(exact):.0%} of the photographs")
    for engine in installed_engines():
        found = top_classes(options.int8, unseen, engine, options.threads)
        show(f"INT8 in {engine} against FP32, unseen", exact, found)


def depthwise(photos: list[Path], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as options.model:
        write_mobilenet(Path(options.model), photos[::2][:: max(1, len(photos) // 64)])
        int8(photos, options)


def write_mobilenet(folder: Path, photos: list[Path]) -> None:
    """Random, with ten classes. Its batch norms are fitted to photographs, or all would get one class."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = {"image_processor_type": "MobileNetV2ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    images = [Image.open(photo).convert("RGB") for photo in photos]
    pixels = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")["pixel_values"]
    torch.manual_seed(0)
    network = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10, classifier_dropout_prob=0.0))
    with torch.no_grad():
        for name, norm in network.named_modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                if "reduce" not in name:  # as in trained networks, most units are on. Else it is chaotic
                    norm.bias.fill_(1.0)
        network.classifier.bias -= network.train()(pixels).logits.mean(dim=0)
    network.save_pretrained(folder)


def main() -> None:
    parts = {part.__name__: part for part in (parity, int8, depthwise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("photos", type=Path, help="a folder")
    parser.add_argument("--model", default=RESNET)
    parser.add_argument("--int8", type=Path, metavar="FILE", help="made unless it exists")
    parser.add_argument("--min-agreement", default="0.98")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.part != "parity" and not options.int8:
        parser.error(f"{options.part} needs --int8")
    parts[options.part](find_images([options.photos]), options)


if __name__ == "__main__":
    main()
