"""gpt-oss's MXFP4 experts."""

from corewise._checkpoints.packed.bits import unpack
from corewise._checkpoints.packed.specs import MAX_EXPONENT, MXFP4
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat


class Mxfp4Stack:
    """4-bit floats, two to a byte, with a power-of-two scale for every 32.

        NAME_blocks  [experts, outputs, inputs / 32, 16]
        NAME_scales  [experts, outputs, inputs / 32]      each 2^(byte - 127)

    Its shape is `[experts, inputs, outputs]`, as in the unquantized model.
    """

    storage = StoredFormat(MXFP4)

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards = shards
        self.parts = [f"{name}_blocks", f"{name}_scales"]
        experts, outputs, groups, _ = shards.require(self.parts[0], ["U8"], (None, None, None, 16))
        shards.require(self.parts[1], ["U8"], (experts, outputs, groups))
        self.shape = (experts, 32 * groups, outputs)

    def read(self, rows: slice) -> QuantizedTensor:
        blocks, scales = (self._shards.read(part, rows) for part in self.parts)
        if scales.max(initial=0) > MAX_EXPONENT:
            raise self._shards.not_finite(self.parts[1])
        _, inputs, outputs = self.shape
        codes = unpack(blocks.reshape(-1, inputs // 2), 4).reshape(-1, outputs, inputs)
        return QuantizedTensor(MXFP4, codes, dict.fromkeys(MXFP4.arrays, scales), is_transposed=True)
