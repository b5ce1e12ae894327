import gguf
import ml_dtypes
import numpy as np
import pytest

from corewise._checkpoints.gguf.blocks import BLOCKS, SCHEMES
from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import lossless_format
from corewise._runtime.memory import packed_size
from support.gguf_files import QUANTIZED_KINDS, write_gguf


@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
@pytest.mark.parametrize("shape", [(1, 256), (2, 3, 768), (1100, 512)], ids=["block", "stack", "chunks"])
def test_any_bytes_mean_what_they_do_to_ggml(kind, shape):
    ggml_type = gguf.GGMLQuantizationType[kind]
    data = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml_type), "u1")
    if kind == "NVFP4":  # a scale of 0xFF is a NaN to us, and so refused
        data[data == 0xFF] = 0x7F
    tensor = BLOCKS[kind].decode(data)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tensor.astype(np.float32), gguf.dequantize(data, ggml_type))
    assert tensor.shape == shape
    assert tensor.scheme.grid or tensor.codes.max() < 2**tensor.scheme.bits


@pytest.mark.parametrize(("kind", "bits", "levels"), [("Q1_0", 1, [-1, 1]), ("Q2_0", 2, [-1, 0, 1, 2])])
def test_a_scale_and_a_little_endian_stream_of_codes(kind, bits, levels):
    codes = np.random.default_rng(0).integers(2**bits, size=128 // bits).tolist()
    stream = sum(code << bits * place for place, code in enumerate(codes)).to_bytes(16, "little")
    data = np.frombuffer(np.float16(0.375).tobytes() + stream, np.uint8)[None]
    assert BLOCKS[kind].decode(data).astype(np.float32).tolist() == [[0.375 * levels[code] for code in codes]]


def test_every_fp8_byte():
    data = np.arange(256, dtype=np.uint8).reshape(4, 64)
    wanted = data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(BLOCKS["F8_E4M3"].decode(data).astype(np.float32), wanted)


@pytest.mark.parametrize("kind", BLOCKS)
def test_memory_holds_about_the_size_of_the_file(kind):
    block, held = BLOCKS[kind], packed_size(lossless_format(SCHEMES[kind]).layout(4, 4096))
    most = 1.23 if kind == "TQ1_0" else 1.04  # whose five digits to a byte are held in two bits each
    assert 1 <= held / (64 * 4096 / block.weights * block.nbytes) < most


@pytest.mark.parametrize("kind", [kind for kind in BLOCKS if SCHEMES[kind].grid])
def test_every_index_has_a_point(kind):
    grid = SCHEMES[kind].grid
    assert len(grid.points) == 4 * 2 ** (8 + (grid.high.bits if grid.high else 0))


def test_nvfp4_keeps_its_codes_beside_its_tensors_scale(tmp_path):
    def read(file, **more):
        path = write_gguf(
            tmp_path / file, "NVFP4", num_hidden_layers=1, edit=lambda stored: stored.update(more)
        )
        return ModelSource.open(path).checkpoint.tensors().read("model.layers.0.self_attn.q_proj.weight")

    plain, scaled = read("a.gguf"), read("b.gguf", **{"blk.0.attn_q.scale": np.float32([0.375])})
    assert plain.scheme == scaled.scheme == SCHEMES["NVFP4"]
    np.testing.assert_array_equal(scaled.astype(np.float32), 0.375 * plain.astype(np.float32))
