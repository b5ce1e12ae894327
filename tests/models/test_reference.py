"""Live comparisons with transformers."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.calibration_data import calibration_sequences
from support.families import VARIANTS, sample, stored
from support.models import kl_divergence, median_divergence, write_model
from support.oracle import oracle_logits
from support.stored_logits import MODELS, PATH, POSITIONS, TOKENS, transformers_logits

pytestmark = pytest.mark.reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.mark.parametrize("name", MODELS)
def test_the_stored_logits_are_transformers_own(tmp_path, name):
    live = transformers_logits(write_model(tmp_path, **MODELS[name]), TOKENS)
    assert abs(live[POSITIONS] - np.load(PATH)[name]).max() < 1e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_at_every_position(variant, name):
    live = oracle_logits(name)
    assert abs(sample(live) - stored(name)).max() < 1e-4
    for tokens_per_step in (len(TOKENS), 1):
        settings = {"max_context": len(TOKENS), "max_batch_tokens": tokens_per_step}
        with LLM(variant(name), weights="fp32", kv="fp32", **settings) as llm:
            assert kl_divergence(live, llm.logits(TOKENS)) < 1e-6


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe", "gptj", "bloom-normed"])
@pytest.mark.parametrize(("weights", "kv", "bound"), [("int8", "bf16", 0.02), ("int4", "int8", 0.25)])
def test_smaller_formats_stay_close(variant, name, weights, kv, bound):
    with LLM(variant(name), weights=weights, kv=kv, max_context=len(TOKENS)) as llm:
        assert 0 < median_divergence(oracle_logits(name), llm.logits(TOKENS)) < bound


@pytest.mark.parametrize("model", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_gpt2_gives_the_same_greedy_text(model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt, tokenizer = "The sky is blue because", AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    theirs = loaded.generate(**inputs, max_new_tokens=64, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with LLM(model, weights="fp32", kv="fp32", threads=1) as llm:
        ours = llm.generate(prompt, max_tokens=64, temperature=0)
    assert ours.token_ids == theirs.tolist()
    assert ours.text == tokenizer.decode(theirs, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def exact():
    with LLM(SMOL, weights="fp32", kv="fp32", threads=1) as llm:
        yield llm


def test_smollm_in_fp32_over_2000_tokens(exact):
    passages = calibration_sequences(ModelSource.open(SMOL).tokenizer, None, 256)
    tokens = [token for passage in [*passages, *reversed(passages), *passages] for token in passage][:2000]
    assert len(tokens) == 2000
    assert kl_divergence(transformers_logits(SMOL, tokens), exact.logits(tokens)) < 1e-8


def test_smollm_gives_the_same_greedy_text(exact):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(SMOL),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
    )
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    for penalty in (1.0, 1.3):
        ids = model.generate(**inputs, max_new_tokens=64, do_sample=False, repetition_penalty=penalty)
        theirs = ids[0, inputs["input_ids"].shape[1] :].tolist()
        ours = exact.chat(QUESTION, max_tokens=64, temperature=0, repetition_penalty=penalty)
        assert ours.token_ids == theirs
        assert ours.text == tokenizer.decode(theirs, skip_special_tokens=True)


def test_smollm_at_the_defaults_stays_close_on_its_own_answer(exact):
    prompt = model_of(exact).prompts.chat(QUESTION, None, 100).tokens
    tokens = prompt + exact.generate(prompt, max_tokens=200, temperature=0, ignore_eos=True).token_ids
    with LLM(SMOL, threads=1) as llm:
        assert kl_divergence(exact.logits(tokens)[len(prompt) :], llm.logits(tokens)[len(prompt) :]) < 0.1
