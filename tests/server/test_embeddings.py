"""Embedding models and rerankers in the server, through real clients."""

import base64
import hashlib
import threading

import numpy as np
import ollama
import pytest

from corewise import CorewiseError, Embedder, Reranker
from corewise._engine.config import EngineConfig
from corewise._engine.encoder_runner import EncoderRunner
from corewise._server.app import create_app
from corewise._server.http import Access
from corewise._server.on_demand import PoolConfig, open_pool
from corewise._server.service import ServiceOptions
from corewise._text.vocabularies import cl100k
from support.encoders import QUERY, TEXTS, write_encoder
from support.engine import wait_until
from support.server import refusal, serving_app

PATH = "/v1/embeddings"
SHORT, LONG = TEXTS[:3], "a " * 500
HELLO_WORLD = [15339, 1917]
"""As tiktoken encodes it."""


@pytest.fixture(scope="module")
def named(tmp_path_factory, tiny_model):
    cases = {"unit": "bert", "plain": "roberta", "ranker": "bert-ranker"}
    folders = {name: write_encoder(tmp_path_factory.mktemp(name), case) for name, case in cases.items()}
    return {name: str(folder) for name, folder in (folders | {"chat": tiny_model}).items()}


@pytest.fixture(scope="module")
def served(named):
    """Neither flag suits an encoder, so both must pass it by."""
    log, config = [], EngineConfig("", weights="int4", max_context=8192, kv_memory="50MB")
    with (
        open_pool(PoolConfig(named), config, "", ServiceOptions(), log.append) as pool,
        serving_app(create_app(pool, Access(), log=log.append), log) as served,
    ):
        served.pool, served.ollama = pool, ollama.Client(served.url, trust_env=False)
        yield served


@pytest.fixture(scope="module")
def embedder(named):
    with Embedder(named["unit"]) as loaded:
        yield loaded


def vectors(served, given, model="unit", **fields):
    response = served.post(PATH, model=model, input=given, **fields)
    assert response.status_code == 200, response.text
    return np.float32([each["embedding"] for each in response.json()["data"]])


def test_openais_client_gets_the_librarys_bits(served, embedder):
    for encoding in ({}, {"encoding_format": "float"}):  # its default is base64
        answer = served.openai.embeddings.create(model="unit", input=SHORT, **encoding)
        assert np.array_equal(np.float32([each.embedding for each in answer.data]), embedder.embed(SHORT))
    cut = served.openai.embeddings.create(model="unit", input="a b", dimensions=8)
    assert np.array_equal(np.float32(cut.data[0].embedding), embedder.embed("a b", dimensions=8))
    assert (cut.model, cut.usage.prompt_tokens) == ("unit", 4)
    assert np.array_equal(vectors(served, "a", input_type="search_query"), embedder.embed(["ask: a"]))
    assert served.metric("encoded_texts_total", model="unit") >= 8


def test_token_ids_are_the_models_own_or_openais(served, embedder):
    expected = embedder.embed(["hello world"])
    own = embedder._model.inputs.encode(["hello world"], str, truncate=False)[0].ids.tolist()
    for given in (own, [own], HELLO_WORLD, [HELLO_WORLD]):
        assert np.array_equal(vectors(served, given), expected)
    unframed = [71, 68, 75, 75, 78]  # no tokenizer spells "hello" letter by letter
    assert "are neither" in refusal(served.post(PATH, model="unit", input=unframed))["message"]
    assert vectors(served, unframed, tokenizer="model").shape == (1, 64)
    assert "either" in refusal(served.post(PATH, model="plain", input=[0, 16, 2]))["message"]


def test_the_vocabulary_is_the_one_that_tiktoken_publishes():
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(cl100k.tokens()))
    published = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
    assert hashlib.sha256(b"".join(lines)).hexdigest() == published


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "must have 1 to 2,048"),
        ({"input": ["a"] * 2049}, "must have 1 to 2,048"),
        ({"input": ["a", 1]}, "input[1] must be a string"),
        ({"input": [[1], "a"]}, "input[1] must be a list of token ids"),
        ({"input": [101, 10**30, 102]}, "Each id of input"),
        ({"input": [101, -1, 102]}, "Each id of input"),
        ({"input": {"a": 1}}, "input must be a string"),
        ({"input": ["a", LONG]}, "input[1] has 502 tokens, and the model takes 160"),
        ({"input": "a", "dimensions": 65}, "from 1 to 64"),
        ({"input": "a", "model": "chat"}, "for embedding models, and chat is of kind chat"),
        ({"input": "a", "model": None}, "model is required"),
    ],
)
def test_refusals(served, fields, message):
    assert message in refusal(served.post(PATH, **{"model": "unit"} | fields))["message"]


def test_an_embedding_model_does_not_chat(served):
    assert refusal(served.post("/v1/completions", model="unit", prompt="a"))["code"] == "wrong_model_kind"


def test_reranking(served, named):
    logits = Reranker(named["ranker"]).score(QUERY, TEXTS, truncate=True)
    order = np.argsort(-logits).tolist()
    jina = served.post("/v1/rerank", query=QUERY, documents=[{"text": each} for each in TEXTS], truncate=True)
    results = jina.json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(i, TEXTS[i]) for i in order]
    scores = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[order])), rtol=1e-6)
    cohere = served.post("/v2/rerank", query=QUERY, documents=TEXTS, top_n=1, max_tokens_per_doc=4096)
    assert cohere.json()["results"] == [{"index": order[0], "relevance_score": scores[0]}]
    assert served.post("/v1/rerank", query=QUERY, documents=[]).json()["results"] == []
    assert "documents[3] has" in refusal(served.post("/v1/rerank", query=QUERY, documents=TEXTS))["message"]


def test_ollamas_client(served, named):
    client, expected = served.ollama, Embedder(named["plain"]).embed(["a b", LONG], truncate=True)
    answer = client.embed("plain:latest", ["a b", LONG])
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(answer.embeddings, unit, atol=1e-6)
    assert answer.prompt_eval_count > 160
    assert answer.total_duration > answer.load_duration > 0
    assert np.linalg.norm(client.embed("plain", "a", dimensions=4).embeddings, axis=1) == pytest.approx([1])
    assert np.array_equal(np.float32(client.embeddings("plain", "a b").embedding), expected[0])
    assert (client.embed("plain").embeddings, client.embeddings("plain").embedding) == ([], [])
    with pytest.raises(ollama.ResponseError, match=r"input\[0\] has"):
        client.embed("plain", [LONG], truncate=False)
    with pytest.raises(ollama.ResponseError, match="prompt has"):
        client.embeddings("plain", LONG)


def test_they_are_listed_loaded_and_unloaded_like_any_model(served):
    kinds = {each.id: each.kind for each in served.openai.models.list()}
    assert kinds == {"unit": "embedding", "plain": "embedding", "ranker": "reranker", "chat": "chat"}
    assert served.ollama.show("unit").capabilities == ["embedding"]

    def running():
        return {each.model: each for each in served.ollama.ps().models}.get("unit:latest")

    served.ollama.embed("unit", "a")
    assert (running().context_length, running().details.quantization_level) == (160, "int8")
    served.ollama.embed("unit", "a", keep_alive=0)
    wait_until(lambda: running() is None)


def test_a_hang_up_stops_the_work(served, monkeypatch):
    step, steps, may_go_on = EncoderRunner.step, [], threading.Event()

    def held(*arguments):
        steps.append(may_go_on.wait(60))
        return step(*arguments)

    vectors(served, "a")
    (service,) = (each for each in served.pool._services() if each.name == "unit")
    monkeypatch.setattr(EncoderRunner, "step", held)
    with served.send(PATH, model="unit", input=["a " * 100] * 500):
        wait_until(lambda: service.model._jobs)
    wait_until(lambda: not service.is_busy)
    may_go_on.set()
    wait_until(lambda: not service.model._jobs)
    assert len(steps) == 1


def test_a_server_of_one_model_can_truncate_by_default(named, embedder):
    log = []
    with (
        open_pool(
            None, EngineConfig(named["unit"]), "unit", ServiceOptions(truncate=True), log.append
        ) as pool,
        serving_app(create_app(pool, Access(), log=log.append), log) as served,
    ):
        assert np.array_equal(vectors(served, LONG), embedder.embed([LONG], truncate=True))
        assert served.post("/api/embeddings", prompt=LONG).status_code == 200
        assert refusal(served.post(PATH, input=LONG, truncate=False))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("option", "message"), [({"weights": "int4"}, "one of auto, int8"), ({"lora": "a"}, "cannot have lora")]
)
def test_a_server_of_one_model_refuses_options_that_it_cannot_follow(named, option, message):
    with pytest.raises(CorewiseError, match=message):
        open_pool(None, EngineConfig(named["unit"], **option), "unit", ServiceOptions(), print).__enter__()
