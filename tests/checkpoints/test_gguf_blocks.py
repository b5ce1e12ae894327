import gguf
import numpy as np
import pytest

from corewise._checkpoints.gguf.blocks import BLOCKS
from support.gguf_files import random_quantized


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("shape", [(1, 256), (2, 3, 768), (1100, 512)], ids=["block", "stack", "chunks"])
def test_any_bytes_mean_what_they_do_to_ggml(kind, shape):
    ggml_type = gguf.GGMLQuantizationType[kind]
    data = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml_type), "u1")
    tensor = BLOCKS[kind].decode(data)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tensor.astype(np.float32), gguf.dequantize(data, ggml_type))
    assert tensor.codes.max() < 2**tensor.scheme.bits


@pytest.mark.parametrize("kind", BLOCKS)
def test_codes_and_factors_keep_about_the_size_of_the_file(kind):
    tensor = random_quantized(kind, (4, 256), np.random.default_rng(0))
    kept = tensor.codes.size * tensor.scheme.bits / 8 + sum(array.nbytes for array in tensor.factors.values())
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert 1 <= kept / (4 * 256 / weights * nbytes) < 1.04
