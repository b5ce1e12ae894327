"""The families of embedding models and rerankers, with their pipelines and tokenizers."""

import json

import numpy as np
import pytest

from corewise import LLM, CorewiseError, Embedder, Reranker
from corewise._engine.embedding.source import EncoderSource
from support.encoders import (
    CASES,
    EMBEDDERS,
    QUERY,
    numpy_results,
    sentence_transformers_results,
    stored,
    texts_of,
    write_encoder,
)


def on_kernels(folder, name):
    if name in EMBEDDERS:
        return Embedder(folder, weights="fp32", truncate=True).embed(texts_of(name))
    return Reranker(folder, weights="fp32", truncate=True).score(QUERY, texts_of(name))


@pytest.mark.parametrize("name", CASES)
def test_numpy_gives_what_sentence_transformers_gave(tmp_path, name):
    results = numpy_results(write_encoder(tmp_path, name), texts_of(name))
    np.testing.assert_allclose(results, stored(name), atol=2e-5)


@pytest.mark.parametrize("name", ["bert-pooled", "gemma"])
def test_the_kernels_do_too(tmp_path, name):
    np.testing.assert_allclose(on_kernels(write_encoder(tmp_path, name), name), stored(name), atol=2e-5)


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_sentence_transformers_live(tmp_path, name):
    folder = write_encoder(tmp_path, name)
    np.testing.assert_allclose(
        on_kernels(folder, name), sentence_transformers_results(folder, name), atol=2e-5
    )


@pytest.mark.reference
def test_a_real_model_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", texts_of("bert")
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    for weights, least in (("fp32", 0.99999), ("auto", 0.995)):
        assert np.vecdot(Embedder(name, weights=weights).embed(texts), expected).min() >= least


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "other positions"),
        ("bert", "config.json", {"is_decoder": True}, "causal attention"),
        ("bert", "config.json", {"model_type": "t5"}, '"t5" is not supported'),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode must be one of"),
        ("bert", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat messages"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "must be one of query"),
        ("nomic", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers is 2"),
        ("qwen3", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of their own"),
        ("qwen3", "config.json", {"is_causal": False}, "bidirectional attention"),
        ("gemma", "2_Dense/config.json", {"in_features": 32}, "2_Dense/linear takes 32"),
        ("gemma", "2_Dense/config.json", {"use_residual": True}, "residual dense layers"),
        ("gemma", "2_Dense/config.json", {"activation_function": "os.system"}, "this activation"),
        ("bert-ranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "several labels"),
        ("qwen3-ranker", "1_LogitScore/config.json", {"true_token_id": 320}, "from 0 to 319"),
    ],
)
def test_what_would_change_a_result_unseen_is_refused(tmp_path, name, file, changes, message):
    path = write_encoder(tmp_path, name) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(CorewiseError, match=message):
        EncoderSource.open(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "this module in place 2"),
        ({"type": "custom.Pooling"}, "this module in place 2"),
        ({"path": "../1_Pooling"}, "folder of its own"),
        ({"path": "elsewhere"}, "elsewhere/config.json is missing"),
    ],
)
def test_an_unknown_or_missing_module_is_refused(tmp_path, changes, message):
    path = write_encoder(tmp_path, "bert") / "modules.json"
    first, second, third = json.loads(path.read_text())
    path.write_text(json.dumps([first, second | changes, third]))
    with pytest.raises(CorewiseError, match=message):
        EncoderSource.open(tmp_path)


def test_a_model_of_another_kind_is_told_where_it_belongs(tmp_path, tiny_model):
    embedder, reranker = (write_encoder(tmp_path / name, name) for name in ("qwen3", "bert-ranker"))
    for load, model, message in (
        (Embedder, tiny_model, "generates text, not an embedding model. Use it with LLM"),
        (Embedder, reranker, "is a reranker, not an embedding model. Use it with Reranker"),
        (Reranker, embedder, "is an embedding model, not a reranker"),
        (LLM, embedder, "is an embedding model, not a model that generates text. Use it with Embedder"),
        (LLM, reranker, "is a reranker"),
    ):
        with pytest.raises(CorewiseError, match=message):
            load(model)
