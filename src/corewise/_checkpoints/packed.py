"""A quantized model's tensors, under the names and shapes that they have in the unquantized one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from corewise._checkpoints.fields import quote
from corewise._checkpoints.gptq import AwqMatrix, GptqMatrix, GroupedMatrix
from corewise._checkpoints.mxfp4 import Mxfp4Stack
from corewise._checkpoints.quantization import Quantization
from corewise._checkpoints.quantized import QuantizedTensor, StoredFormat
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import Shaped, Tensors

_Packed: TypeAlias = GroupedMatrix | Mxfp4Stack


class PackedTensors(Tensors):
    """The files show which modules are quantized. All the others pass through."""

    def __init__(self, shards: Shards, settings: Quantization, *, has_conv1d: bool) -> None:
        """`has_conv1d` says that every matrix but the head is `[inputs, outputs]`, as in GPT-2."""
        self._shards = shards
        self._packed = dict(_find_packed(shards, settings, has_conv1d))
        if twice := [name for name in self._packed if name in shards]:
            raise shards.inconsistent(f"it holds {quote(twice[0])} both quantized and not")
        parts = {part for packed in self._packed.values() for part in packed.parts}
        plain: dict[str, Shaped] = {name: shards[name] for name in shards if name not in parts}
        super().__init__(shards.model, {**plain, **self._packed})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._packed[name].read(rows) if name in self._packed else self._shards.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._packed[name].storage if name in self._packed else self._shards.storage(name)

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        super().check(expected, ignorable=lambda name: ignorable(name) or self._is_blank_bias(name))

    def _is_blank_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros if it had none."""
        module, _, part = name.rpartition(".")
        is_bias = part == "bias" and f"{module}.weight" in self._packed and name in self._shards
        return is_bias and not self._shards.read(name).any()


def _find_packed(shards: Shards, settings: Quantization, has_conv1d: bool) -> Iterator[tuple[str, _Packed]]:
    matrix = AwqMatrix if settings.method == "awq" else GptqMatrix
    for name in shards:
        if settings.method == "mxfp4":
            if (stack := name.removesuffix("_blocks")) != name:
                yield stack, Mxfp4Stack(shards, stack)
        elif (module := name.removesuffix(".qweight")) != name:
            is_conv1d = has_conv1d and module != "lm_head"
            yield f"{module}.weight", matrix(shards, module, settings, is_conv1d=is_conv1d)
