"""A GGUF's tensors under the names, shapes and row order that they had before llama.cpp converted them."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from numpy.typing import NDArray

from corewise._checkpoints.gguf.blocks import BLOCKS
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.views import GgufTensorView, RowOrder, StoredRows, Transform
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat, Tensors, consecutive
from corewise._checks import quote
from corewise._errors import CorewiseError

__all__ = ["GgufTensors", "HfMapping", "RowOrder", "Split", "Transform"]

Split = Mapping[str, int | Sequence[int]]
"""The stems of a fused tensor's parts in order, each with its share of the rows, or its share by layer."""

_BLOCK = re.compile(r"blk\.(\d{1,9})\.", re.ASCII)
_LAYER_FIELD = re.compile(r"(?<!experts\.)\{\}")
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
"""For engines that round activations or the KV cache to FP8 or FP4. The weights do not depend on them."""


@dataclass(frozen=True)
class HfMapping:
    """How a GGUF maps to its transformers checkpoint. Tensors are keyed by stems such as `attn_q`."""

    config: dict[str, Any]
    names: Mapping[str, str]
    """Both names get the tensor's `.weight` or `.bias`, unless the key is its whole name.

    `{}` is the layer, and `experts.{}` the expert. Tensors with one target are concatenated, in this order.
    """
    layer_names: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    """By block: more `names`, or other ones. An MTP block is skipped unless it is listed."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """Tensors that the converter may have fused. One is split where the block's names lack its own stem."""
    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    transposed: Collection[str] = ()
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    """Undo what conversion did to the values of vectors."""
    unit_axes: Mapping[str, int] = field(default_factory=dict)
    """Where conversion squeezed an axis of length 1 out of a `.weight` of floats."""
    flattened: Collection[str] = ()
    """Vectors to which conversion gave more axes."""


class GgufTensors(Tensors):
    def __init__(self, hparams: GgufHparams, mapping: HfMapping) -> None:
        self._views: dict[str, GgufTensorView] = {}
        super().__init__(hparams.source, self._views)
        self.hparams, self.mapping, self._experts = hparams, mapping, hparams.experts
        self._unclaimed = {
            name: StoredRows(tensor)
            for name, tensor in hparams.tensors.items()
            if not name.endswith(_ACTIVATION_SCALES)
        }
        self._claim("", {key: target for key, target in mapping.names.items() if "{}" not in target})
        in_every_layer = {key: target for key, target in mapping.names.items() if "{}" in target}
        for layer in sorted({*range(hparams.layers), *mapping.layer_names}):
            names = {**in_every_layer, **mapping.layer_names.get(layer, {})}
            self._split_fused(layer, names)
            self._claim(f"blk.{layer}.", {key: _LAYER_FIELD.sub(str(layer), to) for key, to in names.items()})
        skipped = set(hparams.mtp_blocks) - set(mapping.layer_names)
        for name in self._unclaimed:
            if not ((block := _BLOCK.match(name)) and int(block[1]) in skipped):
                raise CorewiseError(
                    f"{self.model} has the tensor {quote(name)}, which is not supported for its "
                    "architecture and settings. Choose another model."
                )
        for name, view in self._views.items():
            if view.order is not None and len(view.order) != view.stored_shape[view.is_stack]:
                raise self.inconsistent(f"its metadata implies {len(view.order):,} rows for {quote(name)}")

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        view = self._views[name]
        return view.read(consecutive(rows, view.shape[0]))

    def storage(self, name: str) -> StoredFormat:
        kind = self._views[name].kind
        return StoredFormat(
            BLOCKS[kind].scheme if kind in BLOCKS else cast(Literal["F32", "F16", "BF16"], kind)
        )

    def _split_fused(self, layer: int, names: Collection[str]) -> None:
        """Replaces each fused tensor by its parts, under the names that they have in an unfused file."""
        for stem, split in self.mapping.splits.items():
            if stem in names:
                continue
            for suffix, whole in self._take(f"blk.{layer}.", stem, names):
                shares = [_share(share, layer) for share in split.values()]
                parts = [f"blk.{layer}.{part}{suffix}" for part in split]
                rows = whole.shape[_is_stack(stem)]
                if not all(shares) or any(rows * share % sum(shares) for share in shares):
                    raise self.inconsistent(f"the {rows:,} rows of {stem} do not split as its metadata says")
                if any(part in self._unclaimed for part in parts):
                    raise self.inconsistent(f"it has both {stem} and a part of it, in block {layer}")
                lengths = [rows * share // sum(shares) for share in shares]
                self._unclaimed.update(zip(parts, whole.split(lengths, _is_stack(stem)), strict=True))

    def _claim(self, prefix: str, names: Mapping[str, str]) -> None:
        mapping = self.mapping
        for key, target in names.items():
            stem = key.removesuffix(".weight").removesuffix(".bias")
            for suffix, stored in self._take(prefix, key, names):
                name, is_weight = target + suffix, (key + suffix).endswith(".weight")
                shape = (math.prod(stored.shape),) if stem in mapping.flattened else stored.shape
                if is_weight and (axis := mapping.unit_axes.get(stem)) is not None:
                    shape = (*shape[:axis], 1, *shape[axis:])
                if stored.kind in BLOCKS and (
                    stem in mapping.transforms or shape != stored.shape or len(shape) - _is_stack(stem) < 2
                ):
                    raise self.inconsistent(
                        f"{quote(name)} is stored as {stored.kind}, which only matrices can be"
                    )
                if stored.scale and shape != stored.shape:
                    raise self.inconsistent(f"{quote(name)} has a scale, which only matrices can have")
                view = GgufTensorView(
                    (stored.reshaped(shape),),
                    is_stack=_is_stack(stem),
                    order=mapping.orders.get(stem),
                    is_transposed=is_weight and stem in mapping.transposed,
                    transform=mapping.transforms.get(stem),
                )
                self._add(name, view)

    def _take(self, prefix: str, key: str, names: Collection[str]) -> Iterator[tuple[str, StoredRows]]:
        """The tensors that a key stands for, with their suffixes. A matrix comes with its `.scale`."""
        stem = key.removesuffix(".weight").removesuffix(".bias")
        for suffix in ("", ".weight", ".bias"):
            if not (stored := self._unclaimed.pop(name := prefix + key + suffix, None)):
                continue
            if _is_stack(stem) and (len(stored.shape) < 2 or stored.shape[0] != self._experts):
                raise self.inconsistent(f"{quote(name)} is no stack of its {self._experts:,} experts")
            may_have_scale = name.endswith(".weight") and f"{stem}.scale" not in names
            if may_have_scale and (scale := self._unclaimed.pop(f"{prefix}{stem}.scale", None)):
                count = self._experts if _is_stack(stem) else 1
                if (scale.kind, scale.shape, len(stored.shape)) != ("F32", (count,), 2 + _is_stack(stem)):
                    raise self.inconsistent(f"the scale of {quote(name)} is not one float for each matrix")
                stored = replace(stored, scale=scale.tensor)
            yield suffix, stored

    def _add(self, name: str, view: GgufTensorView) -> None:
        (part,) = view.parts
        if "{}" in name:
            for expert in range(self._experts):
                self._add(name.format(expert), replace(view, parts=(part.at(expert),), is_stack=False))
        elif other := self._views.get(name):
            if (other.parts[0].shape, other.parts[0].kind) != (part.shape, part.kind):
                raise CorewiseError(
                    f"{self.model} stores the parts of {quote(name)} in different types or shapes, which is "
                    "not supported. Choose another quantization."
                )
            self._views[name] = replace(view, parts=(*other.parts, part))
        else:
            self._views[name] = view


def _share(shares: int | Sequence[int], block: int) -> int:
    """An MTP block has the shares of the last layer."""
    return shares if isinstance(shares, int) else shares[min(block, len(shares) - 1)]


def _is_stack(stem: str) -> bool:
    return stem.endswith("_exps")
