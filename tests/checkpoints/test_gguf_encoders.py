"""Embedding models and rerankers in GGUF, against the checkpoints that they were converted from."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from corewise import CorewiseError
from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.source import EncoderSource
from corewise._text.encoder_tokenizer import EncoderTokenizer
from corewise._text.vocabularies import read_spec
from support import converter
from support.encoders import (
    CASES,
    CONTEXT,
    TEXTS,
    UNIGRAMS,
    WORDPIECES,
    encode,
    in_numpy,
    numpy_results,
    stored,
    write_encoder,
)
from support.tokenizer import write_tokenizer


def write_bert(folder, name, *, quantizes=False):
    """As llama.cpp's converter does, which drops the pooler."""
    tensors = load_file(write_encoder(folder / name, name) / "model.safetensors")
    writer, names = (
        gguf.GGUFWriter(folder / "bert.gguf", "bert"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2),
    )
    sizes = {"block_count": 2, "context_length": 200, "embedding_length": 64, "feed_forward_length": 128}
    for key, size in (sizes | {"attention.head_count": 2, "pooling_type": 1}).items():
        writer.add_uint32(f"bert.{key}", size)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [t if t.startswith("[") and t[1:] else t[2:] if t[:2] == "##" else f"▁{t}" for t in WORDPIECES]
    )
    for own, values in tensors.items():
        stem, _, suffix = own.removeprefix("bert.").rpartition(".")
        kind = gguf.GGMLQuantizationType["Q8_0" if quantizes and values.shape == (128, 64) else "F32"]
        if stem != "pooler.dense":
            target = "cls.output" if stem == "classifier" else names.get_name(stem)
            writer.add_tensor(f"{target}.{suffix}", gguf.quantize(values, kind), raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return folder / "bert.gguf"


def test_bert_gives_its_checkpoints_vectors(tmp_path):
    np.testing.assert_allclose(
        numpy_results(write_bert(tmp_path, "bert"), TEXTS[:3]), stored("bert")[:3], atol=2e-5
    )


def test_floats_are_converted_and_quantized_tensors_kept(tmp_path):
    assert EncoderSource.open(write_bert(tmp_path, "bert")).plan(EncoderConfig("")).loader.weights == "int8"
    quantized = EncoderSource.open(write_bert(tmp_path, "bert", quantizes=True))
    assert quantized.plan(EncoderConfig("")).loader.weights == "auto"
    with pytest.raises(CorewiseError, match=r"already quantized \(Q8_0\)"):
        quantized.plan(EncoderConfig("", weights="int8"))


def test_a_cross_encoder_without_its_pooler_is_refused(tmp_path):
    with pytest.raises(CorewiseError, match="lacks part of its classifier"):
        EncoderSource.open(write_bert(tmp_path, "bert-ranker"))


def test_unigram_gives_its_checkpoints_ids(tmp_path):
    tokens, scores = zip(*UNIGRAMS, ("[PAD99]", -1e4), strict=True)
    kinds = np.array([3, 3, 3, 2, *[1] * (len(tokens) - 5), 5])
    fields = {"model": "t5", "tokens": list(tokens), "scores": np.array(scores), "token_type": kinds}
    ours = EncoderTokenizer(read_spec({f"tokenizer.ggml.{key}": value for key, value in fields.items()}))
    theirs = EncoderSource.open(write_encoder(tmp_path, "xlm-roberta")).tokenizer
    assert ours.bodies(TEXTS, CONTEXT) == theirs.bodies(TEXTS, CONTEXT)
    assert (ours.before, ours.after, ours.pair_frame()) == (theirs.before, theirs.after, theirs.pair_frame())


CONVERTED = ["bert", "roberta", "xlm-roberta", "modernbert", "nomic", "qwen3", "gemma"]
CONVERTED += ["xlm-roberta-ranker", "modernbert-ranker"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The converter is given a byte-level vocabulary for all, so results are compared on equal ids."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name in CONVERTED:
        # A GGUF cannot say which of Gemma's layers slide: it is five of every six.
        sliding = {"layer_types": ["sliding_attention"] * 2} if name == "gemma" else {}
        changes = {"config": CASES[name].config | sliding}
        write_encoder(root / name, name, **changes)
        write_tokenizer(write_encoder(root / f"{name}-copy", name, **changes))
        jobs += [(root / f"{name}-copy", root / f"{name}.gguf", "--sentence-transformers-dense-modules")]
    # The bare one goes first, since the converter keeps its list of dense layers from one job to the next.
    converter.convert([(root / "gemma-copy", root / "bare-gemma.gguf"), *jobs])
    return root


@pytest.mark.reference
@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_file_gives_its_checkpoints_results(converted, name):
    original, file = EncoderSource.open(converted / name), EncoderSource.open(converted / f"{name}.gguf")
    encoded = encode(original, [TEXTS[0], TEXTS[3]])
    expected = in_numpy(original, encoded)
    if original.kind == "embedding":
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert file.kind == original.kind
    np.testing.assert_allclose(in_numpy(file, encoded), expected, atol=2e-5)


@pytest.mark.reference
def test_embedding_gemma_without_its_dense_layers_is_refused(converted):
    with pytest.raises(CorewiseError, match="without EmbeddingGemma's dense layers"):
        EncoderSource.open(converted / "bare-gemma.gguf")
