"""A GGUF's tensors under the names, shapes and row order that they had before llama.cpp converted them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.blocks import BLOCKS
from corewise._checkpoints.gguf.header import GgufTensorInfo
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat, Tensors, consecutive
from corewise._checks import quote
from corewise._errors import CorewiseError

RowOrder = NDArray[np.integer[Any]]
"""For each row of the transformers tensor, the GGUF row that holds it."""

Transform = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""A function of each value."""


@dataclass(frozen=True)
class HfMapping:
    """How a GGUF maps to its transformers checkpoint. Tensors are keyed by stems such as `attn_q`."""

    config: dict[str, Any]
    names: Mapping[str, str]
    """`.weight` or `.bias` is added unless the key has it. One `{}` is the layer, a second the expert."""
    orders: Mapping[str, RowOrder] = field(default_factory=dict)
    transposed: Collection[str] = ()
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    """Undo what conversion did to the values of vectors."""
    unit_axes: Mapping[str, int] = field(default_factory=dict)
    """Where conversion squeezed an axis of length 1 out of a `.weight` of floats."""


@dataclass(frozen=True)
class GgufTensorView:
    """A transformers tensor: the rows of `parts`, concatenated and permuted. A stack's rows are axis 1."""

    parts: tuple[GgufTensorInfo, ...]
    is_stack: bool
    order: RowOrder | None
    is_transposed: bool
    transform: Transform | None
    unit_axis: int | None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        shape[self.is_stack] *= len(self.parts)
        return tuple(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        if self.unit_axis is not None:
            return (*shape[: self.unit_axis], 1, *shape[self.unit_axis :])
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    @property
    def kind(self) -> str:
        return "F32" if self.transform else self.parts[0].kind

    def read(self, rows: range) -> NDArray[Any] | QuantizedTensor:
        if self.unit_axis == 0:
            return replace(self, unit_axis=None).read(range(self.stored_shape[0])).astype(np.float32)[None]
        is_across = self.is_transposed and not self.is_stack
        data = self._gather(range(self.stored_shape[0]) if is_across else rows)
        if block := BLOCKS.get(self.kind):
            assert not is_across or len(rows) == self.shape[0], "blocks cannot be cut along their inputs"
            return replace(block.decode(data), is_transposed=self.is_transposed)
        if self.is_transposed:
            data = np.ascontiguousarray(
                data.T[rows.start : rows.stop] if is_across else data.swapaxes(-1, -2)
            )
        if self.unit_axis is not None:
            data = np.expand_dims(data, self.unit_axis)
        with np.errstate(all="ignore"):  # a value that is not finite is refused by name later
            return self.transform(data.astype(np.float32)) if self.transform else data

    def _gather(self, rows: range) -> NDArray[Any]:
        """Permutes rows while they are still packed."""
        if self.order is None or not rows:
            return self.parts[0].read(rows)
        if self.is_stack:
            return np.concatenate([part.read(rows) for part in self.parts], axis=1).take(self.order, axis=1)
        wanted = self.order[rows.start : rows.stop]
        if len(self.parts) > 1:
            return np.concatenate([part.read(range(part.shape[0])) for part in self.parts]).take(
                wanted, axis=0
            )
        first, stop = int(wanted.min()), int(wanted.max()) + 1
        return self.parts[0].read(range(first, stop)).take(wanted - first, axis=0)


class GgufTensors(Tensors):
    def __init__(self, hparams: GgufHparams, mapping: HfMapping) -> None:
        self._views: dict[str, GgufTensorView] = {}
        super().__init__(hparams.source, self._views)
        self._experts = hparams.experts
        stored = dict(hparams.tensors)
        for key, target in mapping.names.items():
            stem = key.partition(".")[0]
            for layer, suffix, name in _candidates(key, target, hparams.layers):
                if tensor := stored.pop(name, None):
                    view = GgufTensorView(
                        (tensor,),
                        is_stack=stem.endswith("_exps"),
                        order=mapping.orders.get(stem),
                        is_transposed=stem in mapping.transposed and name.endswith(".weight"),
                        transform=mapping.transforms.get(stem),
                        unit_axis=mapping.unit_axes.get(stem) if name.endswith(".weight") else None,
                    )
                    self._add(target.replace("{}", str(layer), 1) + suffix, view)
        if stored:
            raise CorewiseError(
                f"{self.model} has the tensor {quote(next(iter(stored)))}, which is not supported for its "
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

    def _add(self, name: str, view: GgufTensorView) -> None:
        (tensor,) = view.parts
        if tensor.kind in BLOCKS and (
            view.transform or view.unit_axis is not None or len(tensor.shape) - view.is_stack < 2
        ):
            raise self.inconsistent(f"{quote(name)} is stored as {tensor.kind}, which only matrices can be")
        if view.is_stack and (len(tensor.shape) < 2 or tensor.shape[0] != self._experts):
            raise self.inconsistent(f"{quote(name)} is no stack of its {self._experts:,} experts")
        if "{}" in name:
            for expert in range(self._experts):
                self._views[name.format(expert)] = replace(view, parts=(tensor.at(expert),), is_stack=False)
        elif other := self._views.get(name):
            if (other.parts[0].shape, other.parts[0].kind) != (tensor.shape, tensor.kind):
                raise CorewiseError(
                    f"{self.model} stores the parts of {quote(name)} in different types or shapes, which is "
                    "not supported. Choose another quantization."
                )
            self._views[name] = replace(view, parts=(*other.parts, tensor))
        else:
            self._views[name] = view


def _candidates(key: str, target: str, layers: int) -> Iterator[tuple[int, str, str]]:
    """Each tensor that a row of the table may stand for: its layer, the suffix to add, and its name."""
    for layer in range(layers if "{}" in target else 1):
        for suffix in ("",) if "." in key else (".weight", ".bias"):
            yield layer, suffix, f"blk.{layer}.{key}{suffix}" if "{}" in target else key + suffix
