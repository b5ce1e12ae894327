"""Tiny GGUF files and random tensors of every type, made with the `gguf` package."""

import gguf
import numpy as np

from corewise._checkpoints.gguf.blocks import BLOCKS


def random_blocks(kind, shape, rng, std=0.05):
    """The bytes `[..., row, bytes]` of a random tensor, with every code and small scale in use.

    The `gguf` package cannot quantize to most types, so the bytes are drawn and the floats among them set.
    """
    block, ggml_type = BLOCKS[kind], gguf.GGMLQuantizationType[kind]
    data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml_type), np.uint8)
    fields = data.reshape(-1).view([(name, "u1", (size,)) for name, size in block.field_bytes.items()])
    if kind == "MXFP4":
        fields["e"] = 128 + round(np.log2(std / 6)) + rng.integers(-1, 2, fields["e"].shape)
        return data

    middle = (2**block.scheme.bits - 1) / 2  # minima that centre the weights on zero
    scales = rng.uniform(0.5, 1.5, (len(fields), 1)) * rng.choice([-1, 1], (len(fields), 1))

    def set_floats(size):
        for name, ratio in (("d", 1), ("m", -middle), ("dmin", middle)):
            if name in block.field_bytes:
                fields[name] = (scales * size * ratio).astype(np.float16).view(np.uint8)

    set_floats(1)
    set_floats(std / gguf.dequantize(data, ggml_type).std())
    return data


def random_quantized(kind, shape, rng, std=0.05):
    return BLOCKS[kind].decode(random_blocks(kind, shape, rng, std))
