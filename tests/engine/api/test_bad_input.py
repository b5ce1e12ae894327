"""Each mistake gets one error that names it, and the engine stays usable."""

import dataclasses

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api import loading as assembly
from corewise._engine.memory import MemoryRequirements, plan_memory
from support.engine import corewise_threads
from support.models import random_tokens, write_model

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def usable(llm):
    before = llm.generate("Hello", max_tokens=5, temperature=0).token_ids
    yield llm
    assert llm.generate("Hello", max_tokens=5, temperature=0).token_ids == before


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (["fine", ""], "Item 1 of the batch: The prompt is empty"),
        ([5] * 512, "512 tokens, and the context holds 512"),
        ("x" * 10**7, "at least [0-9,]+ tokens"),
        (range(10**12), "1,000,000,000,000 tokens"),
        ([5, 320], "Token id 1 of the prompt must be a whole number from 0 to 319, not 320"),
        ([-1], "not -1"),
        ([2**64], "from 0 to 319"),
        ([5.0], "not 5.0"),
        ([True], "not True"),
        ([5, None], "not None"),
        (np.array([0.5]), "not 0.5"),
        (None, "text or a list of token ids"),
        (b"bytes", "text or a list of token ids"),
        ("\ud800", "lone surrogate"),
        ([{"role": "user", "content": "Hi"}], "Pass them to chat"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_prompts(usable, prompt, message):
    with pytest.raises(CorewiseError, match=message):
        usable.generate(prompt)


BAD_KEYWORDS = {
    "max_tokens": [-1, 1.5, "3", True],
    "temperature": [-0.1, NAN, INF, "hot", 10**400],
    "top_p": [0, 1.01, NAN],
    "top_k": [-1, 0.5],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, -1, INF],
    "presence_penalty": [2.1, NAN],
    "frequency_penalty": [-2.1],
    "logit_bias": [{320: 1}, {-1: 1}, {"x": 1}, {5: NAN}, {5: INF}, {5: "1"}, [5]],
    "seed": [1.5, 2**64, "1"],
    "stop": ["", [""], [5], 5, ["x"] * 65, "x" * 1001],
    "ignore_eos": ["no", 1],
    "n": [0, 1025, 2.0],
    "logprobs": [-1, 101],
    "prompt_logprobs": [1.5],
    "regex": ["(", 5],
    "choice": [[], "abc"],
    "json_schema": [{"type": "nonsense"}, "{"],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in BAD_KEYWORDS for value in BAD_KEYWORDS[name]],
    ids=lambda value: repr(value)[:20],
)
def test_keywords(usable, name, value):
    for call in (usable.generate, usable.stream):  # a stream refuses at once, not at its first piece
        with pytest.raises(CorewiseError, match=name):
            call("Hello", **{name: value})


def test_a_misspelt_keyword(usable):
    with pytest.raises(CorewiseError, match="Did you mean temperature"):
        usable.generate("Hello", temprature=0)


def test_numpy_numbers_and_json_keys_are_fine(llm):
    keywords = {
        "max_tokens": np.int64(2),
        "temperature": np.float32(0.5),
        "logit_bias": {"7": np.float32(100)},
    }
    assert llm.generate([np.int32(5)], **keywords).token_ids == [7, 7]


def test_a_request_that_can_draw_nothing_fails_alone(usable):
    bystander = usable.stream("Hello", max_tokens=300, ignore_eos=True)
    with pytest.raises(CorewiseError, match="rule out every token"):
        usable.generate("Hello", choice=["x"], logit_bias={3 + ord("x"): -INF})
    assert list(bystander)[-1].stats.generated_tokens == 300


def test_logits_that_overflow_are_an_error_for_their_request_only(tmp_path):
    def explode(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = np.arange(320) == 7
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    with LLM(write_model(tmp_path, edit=explode), weights="fp32") as llm:
        before = llm.logits([5, 6])
        for call in (llm.generate, llm.logits):
            with pytest.raises(CorewiseError, match="NaN or infinite"):
                call([5, 6, 8, 7])
        assert np.array_equal(llm.logits([5, 6]), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", "int7"),
        ("weights", None),
        ("kv", "int4"),
        ("threads", 0),
        ("threads", 10**6),
        ("max_context", 0),
        ("max_context", 513),
        ("speculate", "on"),
        ("speculate", 16),
        ("speculate", True),
        ("prefix_cache", "no"),
        ("max_batch_tokens", 0),
        ("max_batch_sequences", 0),
        ("batching", "lazy"),
        ("batch_window_ms", -1),
        ("kv_memory", "lots"),
        ("kv_memory", "1kB"),
        ("kv_memory", "1000TB"),
        ("template", "nonesuch"),
        ("revision", "main"),
    ],
)
def test_settings(tiny_model, name, value):
    before = corewise_threads()
    with pytest.raises(CorewiseError, match=name):
        LLM(tiny_model, **{name: value})
    assert corewise_threads() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "mamba.*not supported.*nearest family is mamba2"),
        ({"hidden_act": "relu6"}, "relu6.*not supported.*silu"),
        ({"vocab_size": 200}, "its tokenizer gives the id"),
    ],
)
def test_models(tmp_path, changes, message):
    before = corewise_threads()
    with pytest.raises(CorewiseError, match=message):
        LLM(write_model(tmp_path, **changes))
    assert corewise_threads() == before


def test_chatting_with_no_template(tmp_path):
    with LLM(write_model(tmp_path, chat_template=None)) as llm:
        with pytest.raises(CorewiseError, match="no chat template"):
            llm.chat([{"role": "user", "content": "Hi"}])
        assert len(llm.generate(random_tokens(3), max_tokens=1).token_ids) == 1


def test_a_model_too_large_is_refused_with_the_sizes_before_its_weights_are_read(tmp_path, monkeypatch):
    config = write_model(tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"intermediate_size": 96', '"intermediate_size": 1000000'))
    topology = dataclasses.replace(assembly.detect_topology(), memory_bytes=10**9)
    monkeypatch.setattr(assembly, "detect_topology", lambda: topology)
    with pytest.raises(
        CorewiseError, match=r"needs [\d.]+ GB of memory \(1.5 GB of weights.*1.0 GB is available"
    ):
        LLM(tmp_path, weights="fp32")
    with pytest.raises(CorewiseError, match="1,000,000 inputs, and int4 sums hold 131,072"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("spare_mb", "given", "budget", "warns"),
    [
        (100_000, {}, (8192, 1024), False),  # every sequence can have a whole context, and no more is taken
        (2000, {}, (8192, 500), False),  # a quarter of what is spare
        (200, {}, (8192, 128), False),  # more, for one whole context
        (100, {}, (5120, 80), True),
        (100, {"max_context": 6400}, (6400, 100), False),
        (2000, {"kv_memory": 10**7}, (640, 10), True),
    ],
)
def test_memory_defaults(caplog, spare_mb, given, budget, warns):
    settings = {"model_context": 8192, "max_context": None, "kv_memory": None, "max_sequences": 8} | given
    assert (
        plan_memory("m", MemoryRequirements(10**9, 0, 10**6), (1200 + spare_mb) * 10**6, **settings) == budget
    )
    assert ("not m's full 8,192" in caplog.text) == warns
