"""Hub models against transformers itself."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from corewise import CorewiseError
from corewise._cnn import loading as export
from corewise._cnn.preprocessing import Preprocessing
from corewise.vision import Classifier
from support.cnns import LABELS, photo, tiny_cnn


def test_without_torch_the_error_names_the_extra(tmp_path, monkeypatch):
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr(export, "find_spec", lambda _: None)
    with pytest.raises(CorewiseError, match=r"needs torch.*vision-export"):
        Classifier(tmp_path)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Of the hub model `a/b`, with no hub to ask and no torch to export it."""
    folder = tmp_path / "models--a--b" / "snapshots" / ("c" * 40)
    folder.mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(folder.name)
    for name in (*export.CONFIG_FILES, "model.safetensors"):
        (folder / name).touch()
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(export, "find_spec", lambda _: True)
    monkeypatch.setattr(export, "_export", lambda name, folder, path: tiny_cnn(path))
    return folder


def test_an_export_serves_offline_once_the_download_is_deleted(snapshot):
    Classifier("a/b").close()
    shutil.rmtree(snapshot)
    assert Classifier("a/b").labels == tuple(LABELS)


def test_a_cache_that_cannot_be_written_is_named(snapshot, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(CorewiseError, match="Set COREWISE_CACHE"):
        Classifier("a/b")


@pytest.mark.reference
def test_resnet_50_is_exported_once_and_scores_as_in_transformers(monkeypatch):
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    name, images = "microsoft/resnet-50", [photo(0, (500, 375)), photo(1, (90, 210))]
    network = AutoModelForImageClassification.from_pretrained(name).eval()
    inputs = AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    wanted = network(**inputs).logits.softmax(dim=1).detach().numpy()
    Classifier(name).close()
    monkeypatch.setattr(export, "find_spec", lambda _: None)
    with Classifier(name) as classifier:
        for result, scores in zip(classifier.classify_all(images), wanted, strict=True):
            assert result.top[0].label == network.config.id2label[scores.argmax()]
            assert [each.score for each in result.top] == pytest.approx(np.sort(scores)[:-6:-1], rel=0.02)


@pytest.mark.reference
def test_a_backbone_without_a_head_is_refused(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    with pytest.raises(CorewiseError, match="not a trained classifier"):
        Classifier(tmp_path)


@pytest.mark.reference
@pytest.mark.parametrize(
    "kind",
    [
        "Bit",
        "ConvNext",
        "EfficientNet",
        "Levit",
        "MobileNetV1",
        "MobileNetV2",
        "MobileViT",
        "PoolFormer",
        "ViT",
    ],
)
def test_images_are_prepared_as_each_processor_does(tmp_path, kind):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = {"image_processor_type": f"{kind}ImageProcessor"}
    config |= {"size": 224, "crop_size": 200} if kind == "MobileViT" else {}  # its defaults would pad
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    processor = AutoImageProcessor.from_pretrained(tmp_path)
    ours = Preprocessing.parse(json.loads(processor.to_json_string()), kind)
    for image in photo(0, (501, 334)), photo(1, (97, 160)):
        theirs = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        assert np.abs(ours(image).transpose(2, 0, 1) - theirs).max() <= 2.5 * max(ours.gain)
