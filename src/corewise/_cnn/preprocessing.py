"""Image preprocessing, as a transformers `preprocessor_config.json` describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from corewise import _checks as check
from corewise._errors import CorewiseError

Size: TypeAlias = tuple[int, int]
"""Height and width."""

TIMM_PROCESSOR = "TimmWrapperImageProcessor"

_MAX_SIDE = 8192
_IMAGENET_CROP = 224 / 256
_IMAGENET_COLOURS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_PROCESSOR_KEYS = ("image_processor_type", "feature_extractor_type")
_KEYS = {
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
    *("do_flip_channel_order", "do_convert_rgb", "include_top", "do_pad", "rescale_offset"),
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize, centre-crop, then `pixels * gain + offset` for each channel."""

    resize: int | Size  # the shorter side, keeping the aspect ratio, or both sides
    crop: Size
    resample: Image.Resampling
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    is_bgr: bool = False
    rounds_margins: bool = False
    """Whether half of an odd margin is rounded to even, as torchvision does, and not down."""

    def __call__(self, image: Image.Image, channels: int = 3) -> NDArray[np.float32]:
        """[height, width, channels]. Only the crop is computed, or a thin strip would grow to gigabytes."""
        (height, width), (rows, columns) = self._resized(image), self.crop
        whole = round if self.rounds_margins else int
        top, left = whole((height - rows) / 2), whole((width - columns) / 2)
        x_scale, y_scale = image.width / width, image.height / height
        right, bottom = (
            min((left + columns) * x_scale, image.width),
            min((top + rows) * y_scale, image.height),
        )
        box = left * x_scale, top * y_scale, right, bottom
        cropped = (image if channels == 3 else image.convert("L")).resize((columns, rows), self.resample, box)
        pixels = np.asarray(cropped).reshape(rows, columns, channels)
        gain, offset = (np.array(each[:channels], np.float32) for each in (self.gain, self.offset))
        values: NDArray[np.float32] = pixels * gain + offset
        return values[..., ::-1] if self.is_bgr else values

    @property
    def keeps_bytes(self) -> bool:
        return set(self.gain) == {1} and not any(self.offset)

    def _resized(self, image: Image.Image) -> Size:
        if isinstance(self.resize, tuple):
            return self.resize
        shorter = min(image.size)
        return int(self.resize * image.height / shorter), int(self.resize * image.width / shorter)

    @classmethod
    def parse(cls, config: Mapping[str, Any], name: str) -> Self:
        try:
            _check_keys(config)
            for key in ("do_pad", "rescale_offset"):
                if config.get(key):
                    raise CorewiseError(f"{key} is not supported. Prepare the arrays yourself.")
            if not _is_on(config, "do_resize"):
                raise CorewiseError("do_resize must be true, or images would not fit the model.")
            resample = Image.Resampling(check.integer("resample", config.get("resample", 2), 0, 5))
            is_bgr = _is_on(config, "do_flip_channel_order", default=False)
            return cls(
                *_geometry(config),
                resample,
                *_colours(config),
                is_bgr,
                _processor_type(config) == TIMM_PROCESSOR,
            )
        except CorewiseError as error:
            raise CorewiseError(f"In {name}, {error}") from None


def imagenet_config(size: Size) -> dict[str, Any]:
    """The standard ImageNet preprocessing, as torchvision's classifiers use it, for a crop of `size`."""
    sides = {"height": size[0], "width": size[1]}
    resize = {"shortest_edge": int(size[0] / _IMAGENET_CROP)} if size[0] == size[1] else sides
    return {"size": resize, "do_center_crop": True, "crop_size": sides, **_IMAGENET_COLOURS}


def _processor_type(config: Mapping[str, Any]) -> str:
    return next((str(config[key]) for key in _PROCESSOR_KEYS if config.get(key)), "")


def _check_keys(config: Mapping[str, Any]) -> None:
    """Refuses unknown keys in a hand-written config, as typos. transformers writes many that we ignore."""
    if not _processor_type(config):
        check.known_keys("the config", config, sorted(_KEYS))


def _geometry(config: Mapping[str, Any]) -> tuple[int | Size, Size]:
    processor, size = _processor_type(config), _size("size", config.get("size"))
    # transformers always writes do_center_crop. In a hand-written config, crop_size alone turns it on.
    implies_crop = not processor and config.get("crop_size") is not None
    is_cropped = _is_on(config, "do_center_crop", default=implies_crop)
    crop = _as_size(_size("crop_size", config.get("crop_size"))) if is_cropped else None
    default_pct = _IMAGENET_CROP if processor.startswith(("ConvNext", "Levit")) else 1
    crop_pct = check.number("crop_pct", config.get("crop_pct") or default_pct, 0.1, 1)
    if processor.startswith("ConvNext") and isinstance(size, int) and size >= 384:  # warped, with no crop
        return _as_size(size), _as_size(size)
    if crop is None and crop_pct == 1 and isinstance(config["size"], int):  # a square, in older configs
        size = _as_size(size)
    crop = crop or _as_size(size)
    resize = (
        int(size / crop_pct) if isinstance(size, int) else (int(size[0] / crop_pct), int(size[1] / crop_pct))
    )
    if any(side < cropped for side, cropped in zip(_as_size(resize), crop, strict=True)):
        raise CorewiseError("crop_size must not be larger than size.")
    return resize, crop


def _size(name: str, value: object) -> int | Size:
    if isinstance(value, dict):
        value = {key: side for key, side in value.items() if side is not None}
    match value:
        case {"height": height, "width": width, **rest} if not rest:
            return check.integer(name, height, 1, _MAX_SIDE), check.integer(name, width, 1, _MAX_SIDE)
        case {"shortest_edge": side, **rest} if not rest:
            return check.integer(name, side, 1, _MAX_SIDE)
        case int():
            return check.integer(name, value, 1, _MAX_SIDE)
    raise check.invalid(name, value, "a number, or an object with shortest_edge, or with height and width")


def _as_size(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else size


def _colours(config: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    gain, offset = np.ones(3), np.zeros(3)
    if _is_on(config, "do_rescale"):
        gain *= check.number("rescale_factor", config.get("rescale_factor", 1 / 255), 0, 1e4, above_low=True)
    has_mean_or_std = "image_mean" in config or "image_std" in config  # which MobileViT has, and does not use
    if _is_on(
        config,
        "do_normalize",
        default=has_mean_or_std and not _processor_type(config).startswith("MobileViT"),
    ):
        mean, std = _channels(config, "image_mean", -1e4), _channels(config, "image_std", 1e-4)
        gain, offset = gain / std, -mean / std
        if config.get("include_top"):  # EfficientNet divides twice
            gain, offset = gain / std, offset / std
    return tuple(gain.tolist()), tuple(offset.tolist())


def _channels(config: Mapping[str, Any], key: str, lowest: float) -> NDArray[np.float64]:
    values = config.get(key)
    values = values if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, 3):
        raise check.invalid(key, values, "one number or three")
    return np.array([check.number(key, value, lowest, 1e4) for value in values])


def _is_on(config: Mapping[str, Any], key: str, *, default: bool = True) -> bool:
    return default if config.get(key) is None else check.flag(key, config[key])
