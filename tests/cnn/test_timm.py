"""timm's checkpoints. timm needs torchvision, so the oracle is transformers' ResNet with the same tensors."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from corewise import CorewiseError
from corewise._cnn.loading import open_onnx_model
from corewise.vision import Classifier
from support.cnns import photo

DATA = {"input_size": [3, 32, 32], "crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.25] * 3}
CONFIG = {"architecture": "resnext50_32x4d", "num_classes": 3, "pretrained_cfg": DATA}


def write_resnext(folder, edit=None, **changes):
    random, tensors = np.random.RandomState(0), {}

    def conv(name, norm, outputs, inputs, side):
        tensors[f"{name}.weight"] = random.standard_normal((outputs, inputs, side, side)) / side / inputs**0.5
        for part in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            tensors[f"{norm}.{part}"] = random.uniform(0.1, 1, outputs)

    conv("conv1", "bn1", 8, 3, 7)
    for block in ("layer1.0", "layer1.1", "layer2.0", "layer3.0", "layer4.0"):
        for number, shape in enumerate([(4, 8, 1), (4, 2, 3), (8, 4, 1)], 1):
            conv(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        if not block.startswith("layer1"):
            conv(f"{block}.downsample.0", f"{block}.downsample.1", 8, 8, 1)
    tensors |= {"fc.weight": random.standard_normal((3, 8)), "fc.bias": np.zeros(3)}
    if edit:
        edit(tensors)
    save_file({name: each.astype(np.float32) for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return tensors


def numpy_logits(tensors, x):
    def windows(x, side, stride, fill=0.0):
        padded = np.pad(x, [(0, 0), *[(side // 2, side // 2)] * 2], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]

    def conv(x, name, norm, stride=1):
        weight = tensors[f"{name}.weight"]
        groups, seen = len(x) // weight.shape[1], windows(x, weight.shape[2], stride)
        pairs = zip(np.split(weight, groups), np.split(seen, groups), strict=True)
        y = np.concatenate([np.einsum("oikl,ihwkl->ohw", *pair) for pair in pairs])
        gain, bias, mean, variance = (
            tensors[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = windows(conv(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(3, 4))
    for block, stride in (("1.0", 1), ("1.1", 1), ("2.0", 2), ("3.0", 2), ("4.0", 2)):
        path = f"layer{block}"
        y = conv(x, f"{path}.conv1", f"{path}.bn1").clip(0)
        y = conv(conv(y, f"{path}.conv2", f"{path}.bn2", stride).clip(0), f"{path}.conv3", f"{path}.bn3")
        x = (y + (conv(x, f"{path}.downsample.0", f"{path}.downsample.1", 2) if stride > 1 else x)).clip(0)
    return tensors["fc.weight"] @ x.mean(axis=(1, 2))


def test_a_resnext_needs_no_torch_and_keeps_its_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("corewise._cnn.loading.find_spec", lambda _: None)
    tensors = write_resnext(tmp_path, label_names=["n1", "n2", "n3"], label_descriptions={"n2": "cat"})
    sample = open_onnx_model(tmp_path).prepare(photo(0))
    wanted = np.exp(numpy_logits(tensors, sample))
    with Classifier(tmp_path) as classifier:
        scores = {each.label: each.score for each in classifier.classify(sample, top_k=3)}
    assert [scores[label] for label in ("n1", "cat", "n3")] == pytest.approx(wanted / wanted.sum(), rel=1e-4)


def test_the_crop_is_where_torchvision_puts_it(tmp_path):
    write_resnext(tmp_path)
    image = photo(0, (47, 33))  # its margins are 15 and 1, whose halves round to 8 and 0
    wanted = (np.asarray(image)[:32, 8:40] / 255 - 0.5) / 0.25
    assert np.allclose(open_onnx_model(tmp_path).prepare(image).transpose(1, 2, 0), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "resnetblur50"}, 'not "resnetblur50".*onnx_export'),
        ({"model_args": {"act_layer": "silu"}}, "model_args"),
        ({"pretrained_cfg": DATA | {"crop_mode": "border"}}, "crop_mode"),
        ({"num_classes": 4}, "fc.weight"),
        ({"edit": lambda tensors: tensors.pop("layer3.0.bn2.bias")}, "lacks .*layer3.0.bn2.bias"),
        ({"edit": lambda tensors: tensors.update({"layer1.0.se.fc1.bias": np.ones(2)})}, "no place for"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, changes, message):
    write_resnext(tmp_path, **changes)
    with pytest.raises(CorewiseError, match=message):
        open_onnx_model(tmp_path)


def as_transformers(name):
    for pattern, replacement in (
        (r"^conv1", "embedder.embedder.convolution"),
        (r"^bn1", "embedder.embedder.normalization"),
        (r"^layer(\d)\.", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers."),
        (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
        (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ):
        name = re.sub(pattern, replacement, name)
    return f"resnet.{name}".replace("resnet.fc", "classifier.1")


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (
            "timm/resnet18.a1_in1k",
            {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        ),
        ("timm/resnet50.a1_in1k", {}),
    ],
)
def test_the_hubs_resnets_score_as_their_tensors_do_in_transformers(name, sizes):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import ResNetConfig, ResNetForImageClassification

    network = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes)).eval()
    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    network.load_state_dict({as_transformers(key): torch.tensor(each) for key, each in tensors.items()})
    sample = open_onnx_model(name).prepare(photo(0, (500, 375)))
    wanted = network(torch.tensor(sample)[None]).logits[0].softmax(dim=0).detach().numpy()
    with Classifier(name) as classifier:
        top = classifier.classify(sample)
        assert classifier.labels[285] == "Egyptian cat"
    assert [each.score for each in top] == pytest.approx(wanted[[each.index for each in top]], rel=1e-3)
    assert top[0].index == wanted.argmax()
