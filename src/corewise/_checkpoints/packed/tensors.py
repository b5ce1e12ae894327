"""A quantized checkpoint's tensors: each packed weight stands in for its parts."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from corewise._checkpoints.packed.gptq import AwqMatrix, GptqMatrix, GroupedMatrix
from corewise._checkpoints.packed.mxfp4 import Mxfp4Stack
from corewise._checkpoints.packed.scaled import ScaledTensor, scaled_names
from corewise._checkpoints.packed.settings import Quantization
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import QuantizedTensor, Shaped, StoredFormat, Tensors
from corewise._checks import quote

_ACTIVATION_SCALES = re.compile(
    r"([._]activation_scale|\.input_scale_ub|\.input_global_scale|\.[kv]_bias"
    r"|\.(input|output|q|k|v|kv|prob)_(scale|zero_point))$"
)
"""For quantizing activations and the KV cache, which corewise does in its own way."""

_Packed: TypeAlias = GroupedMatrix | Mxfp4Stack | ScaledTensor


class PackedTensors(Tensors):
    """A quantized checkpoint's tensors. Modules that have no packed parts pass through."""

    def __init__(self, shards: Shards, settings: Quantization, *, has_conv1d: bool) -> None:
        """`has_conv1d` says that every matrix but the head is `[inputs, outputs]`, as in GPT-2."""
        self._shards, self._has_activation_scales = shards, settings.specs is not None
        self._packed = dict(_find_packed(shards, settings, has_conv1d))
        parts = {part for packed in self._packed.values() for part in packed.parts}
        plain: dict[str, Shaped] = {name: shards[name] for name in shards if name not in parts}
        if twice := [name for name in self._packed if name in plain]:
            raise shards.inconsistent(f"it holds {quote(twice[0])} both quantized and not")
        super().__init__(shards.model, {**plain, **self._packed})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._packed[name].read(rows) if name in self._packed else self._shards.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._packed[name].storage if name in self._packed else self._shards.storage(name)

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        super().check(expected, ignorable=lambda name: ignorable(name) or self._is_spare(name))

    def _is_spare(self, name: str) -> bool:
        return (
            bool(_ACTIVATION_SCALES.search(name)) if self._has_activation_scales else self._is_zero_bias(name)
        )

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros if it had none."""
        module, _, part = name.rpartition(".")
        is_bias = part == "bias" and f"{module}.weight" in self._packed and name in self._shards
        return is_bias and not self._shards.read(name).any()


def _find_packed(shards: Shards, settings: Quantization, has_conv1d: bool) -> Iterator[tuple[str, _Packed]]:
    if settings.specs is not None:
        yield from ((name, ScaledTensor(shards, name, settings.specs)) for name in scaled_names(shards))
        return
    matrix = AwqMatrix if settings.method == "awq" else GptqMatrix
    for name in shards:
        if settings.method == "mxfp4":
            if (stack := name.removesuffix("_blocks")) != name:
                yield stack, Mxfp4Stack(shards, stack)
        elif (module := name.removesuffix(".qweight")) != name:
            is_conv1d = has_conv1d and module != "lm_head"
            yield f"{module}.weight", matrix(shards, module, settings, is_conv1d=is_conv1d)
