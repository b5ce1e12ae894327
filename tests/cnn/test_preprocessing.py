import numpy as np
import pytest
from PIL import Image

from corewise import CorewiseError
from corewise._cnn.preprocessing import Preprocessing
from support.cnns import PREPROCESSOR, photo

CROPPED = {"do_center_crop": True, "crop_size": 224}


@pytest.mark.parametrize(
    ("config", "resize", "crop"),
    [
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875}, 256, 224),
        ({"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}}, (384, 384), 384),
        ({"size": {"shortest_edge": 256, "longest_edge": None}, **CROPPED}, 256, 224),
        ({"size": {"shortest_edge": 224}, "crop_pct": 0.9, **CROPPED}, 248, 224),
        ({"size": {"height": 200, "width": 200}, "crop_size": 9, "do_center_crop": False}, (200, 200), 200),
        ({"size": 256, "crop_size": 224}, 256, 224),
        ({"image_processor_type": "ViTImageProcessor", "size": 224, "crop_size": 9}, (224, 224), 224),
        ({"size": 224}, (224, 224), 224),
    ],
)
def test_geometry(config, resize, crop):
    found = Preprocessing.parse(config, "it")
    assert (found.resize, found.crop) == (resize, (crop, crop))


@pytest.mark.parametrize("size", [(61, 44), (44, 97), (36, 36), (5, 3)])
def test_it_is_a_resize_and_then_a_crop(size):
    image = photo(0, size)
    width, height = (int(36 * side / min(size)) for side in size)
    top, left = (height - 32) // 2, (width - 32) // 2
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[top:, left:][:32, :32]
    found = Preprocessing.parse(PREPROCESSOR, "it")(image)
    assert (found * PREPROCESSOR["image_std"] + PREPROCESSOR["image_mean"]) * 255 == pytest.approx(
        pixels, abs=1.01
    )


def test_a_thin_strip_is_not_enlarged_whole():
    found = Preprocessing.parse({"size": {"shortest_edge": 256}, **CROPPED}, "it")
    assert found(Image.new("RGB", (1, 2_000_000), "white")) == pytest.approx(np.ones((224, 224, 3)))


def test_tuples_serve_as_lists():
    config = PREPROCESSOR | {key: tuple(PREPROCESSOR[key]) for key in ("image_mean", "image_std")}
    assert Preprocessing.parse(config, "it") == Preprocessing.parse(PREPROCESSOR, "it")


def test_channels_can_be_flipped():
    flipped = Preprocessing.parse({"size": 1, "do_flip_channel_order": True, "do_rescale": False}, "it")
    assert flipped(Image.new("RGB", (3, 3), (1, 2, 3))).ravel().tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"size": None},
        {"size": 10**9},
        {"size": {"shortest_edge": 36, "longest_edge": 40}},
        {"crop_size": 99},
        {"crop_pct": 7},
        {"image_std": [1, 0, 1]},
        {"image_mean": [1, 2]},
        {"resample": "cubic"},
        {"do_resize": False},
        {"do_pad": True},
        {"mean": [0.5] * 3},
        {"do_flip_channel_order": "no"},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_named(change):
    with pytest.raises(CorewiseError, match=rf"In it, (.*unknown key ')?{next(iter(change))}\b"):
        Preprocessing.parse(PREPROCESSOR | change, "it")
