"""gpt-oss's experts: 4-bit floats, two to a byte, with a power of two for every 32.

…_blocks  [experts, outputs, inputs / 32, 16]
…_scales  [experts, outputs, inputs / 32]      each 2^(byte - 127)
"""

from corewise._checkpoints.bitstreams import unpack
from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.quantized import QuantizedTensor, StoredFormat
from corewise._checkpoints.shards import Shards

_SCHEME = SCHEMES["MXFP4"]  # GGUF packs them otherwise, but its codes and scales mean the same
_MAX_EXPONENT = 252  # with any more, the largest code overflows a float; 255 means NaN


class Mxfp4Stack:
    """It stands for `[experts, inputs, outputs]`, which is how the unquantized model holds them."""

    storage = StoredFormat(_SCHEME)

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards = shards
        self.parts = [f"{name}_blocks", f"{name}_scales"]
        experts, outputs, groups, _ = shards.require(self.parts[0], ["U8"], (None, None, None, 16))
        shards.require(self.parts[1], ["U8"], (experts, outputs, groups))
        self.shape = (experts, 32 * groups, outputs)

    def read(self, rows: slice) -> QuantizedTensor:
        blocks, scales = (self._shards.read(part, rows) for part in self.parts)
        if scales.max(initial=0) > _MAX_EXPONENT:
            raise self._shards.not_finite(self.parts[1])
        _, inputs, outputs = self.shape
        codes = unpack(blocks.reshape(-1, inputs // 2), 4).reshape(-1, outputs, inputs)
        return QuantizedTensor(_SCHEME, codes, dict.fromkeys(_SCHEME.arrays, scales), is_transposed=True)
