"""Two and three ranks against one."""

import numpy as np
import pytest

from corewise import LLM
from support.engine import engine_of
from support.families import write_variant
from support.gguf_files import write_gguf
from support.models import kl_divergence, median_divergence, random_tokens, write_model
from support.quantized_models import write_quantized

pytestmark = pytest.mark.cluster

TOKENS = random_tokens(100)
EXACT = {"weights": "fp32", "kv": "fp32", "threads": 1}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}


def logits_of(model, **keywords):
    with LLM(model, **keywords) as llm:
        return llm.logits(TOKENS)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("dense"), **NINE_HEADS, attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Four heads on two KV heads, so that three ranks repeat one of them. It has sinks and windows too."""
    folder = tmp_path_factory.mktemp("mixture")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.layouts.EXPERT_INNER", 64)
        return write_variant(folder, "gpt_oss", intermediate_size=64)


@pytest.fixture(scope="module")
def one(dense):
    with LLM(dense, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def two(dense):
    with LLM(dense, **EXACT, ranks=2) as llm:
        yield llm


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["dense", "mixture"])
def test_logits(request, name, ranks):
    model = request.getfixturevalue(name)
    exact = logits_of(model, **EXACT)
    assert kl_divergence(exact, logits_of(model, **EXACT, ranks=ranks)) < 1e-9
    alone, shared = (logits_of(model, weights="int4", threads=1, ranks=count) for count in (1, ranks))
    assert median_divergence(exact, shared) < 1.15 * median_divergence(exact, alone)
    assert median_divergence(alone, shared) < median_divergence(exact, alone) / 4


@pytest.mark.parametrize("name", ["bloom", "gemma2"])
def test_slopes_and_norms_after_a_sum(tmp_path, name):
    model = write_variant(tmp_path, name)
    assert kl_divergence(logits_of(model, **EXACT), logits_of(model, **EXACT, ranks=2)) < 1e-9


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_gguf(folder / "m.gguf", "Q4_K", kinds={"attn_v": "Q6_K", "token_embd": "Q6_K"}),
        lambda folder: write_quantized(folder, act_order=True)[0],
    ],
    ids=["gguf", "act-order"],
)
def test_files_that_keep_their_formats(tmp_path, write):
    alone, shared = (logits_of(write(tmp_path), kv="fp32", threads=1, ranks=ranks) for ranks in (1, 2))
    assert np.linalg.norm(shared - alone) < 0.03 * np.linalg.norm(alone)


def test_bits_depend_only_on_the_layout(dense, monkeypatch):
    """Not on threads, chunks, the route that a sum takes, or whether ranks send their top k or all logits."""
    settings = {"nodes": "localhost:3", "weights": "int4"}
    sampled = {"max_tokens": 6, "seed": 1, "ignore_eos": True}

    def results(**keywords):
        with LLM(dense, **settings, **keywords) as llm:
            return llm.logits(TOKENS).tobytes(), llm.generate(TOKENS[:9], **sampled).token_ids

    usual = results(threads=1)
    assert results(threads=2, max_batch_tokens=46) == usual
    monkeypatch.setenv("MPIR_CVAR_NOLOCAL", "1")  # MPICH takes each rank for another machine, so no window
    monkeypatch.setattr("corewise._engine.parallel.driver.shortlists_for", lambda draws: [])
    assert results(threads=1) == usual


@pytest.mark.parametrize(
    "keywords",
    [
        {"temperature": 0},
        {},
        {"top_k": 0, "temperature": 1.5, "top_p": 1},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 3, 300: 3}},
        {"regex": "[a-f]{30}"},
        {"n": 3},
    ],
    ids=str,
)
def test_a_batch_draws_the_same_tokens(one, two, keywords):
    def tokens(llm):
        outputs = llm.generate([TOKENS[:70], TOKENS[5:9], "Hello"], max_tokens=24, seed=3, **keywords)
        return [each.token_ids for each in np.ravel(np.array(outputs, object))]

    assert tokens(two) == tokens(one)


def test_log_probabilities_are_of_the_whole_vocabulary(one, two):
    alone, shared = (
        llm.generate(TOKENS[:20], max_tokens=8, seed=0, logprobs=3, prompt_logprobs=1) for llm in (one, two)
    )
    for a, b in zip(
        [*alone.logprobs, *alone.prompt_logprobs[1:]],
        [*shared.logprobs, *shared.prompt_logprobs[1:]],
        strict=True,
    ):
        assert (a.token_id, a.logprob) == (b.token_id, pytest.approx(b.logprob, abs=1e-4))


def test_a_prefix_that_ends_inside_a_page_is_reused(one, two):
    first = random_tokens(90, seed=5)
    second = first[:80] + TOKENS[:5]
    two.generate(first, max_tokens=1)
    output = two.generate(second, max_tokens=12, temperature=0)
    assert output.stats.cached_tokens == 80
    assert output.token_ids == one.generate(second, max_tokens=12, temperature=0).token_ids


def test_ties_past_a_shortlists_room_fall_back_on_full_logits(tmp_path):
    def repeat_rows(tensors):
        tensors["model.embed_tokens.weight"][:] = np.repeat(
            tensors["model.embed_tokens.weight"][::8], 8, axis=0
        )

    model = write_model(tmp_path, **NINE_HEADS, attention_bias=True, mlp_bias=True, edit=repeat_rows)
    with LLM(model, **EXACT) as alone, LLM(model, **EXACT, ranks=2) as shared:
        a, b = (llm.generate(TOKENS, max_tokens=20, top_k=2, seed=0).token_ids for llm in (alone, shared))
    assert a == b
    assert len({token % 8 for token in a}) > 4


def test_a_draft_model_runs_on_the_same_ranks(dense, two):
    keywords = {"max_tokens": 30, "seed": 2, "ignore_eos": True}
    with LLM(dense, **EXACT, ranks=2, draft=dense, speculate=3) as drafted:
        output = drafted.generate(TOKENS[:20], **keywords)
    assert output.token_ids == two.generate(TOKENS[:20], **keywords).token_ids
    assert output.stats.acceptance_rate > 0.5


def test_the_profile_is_rank_zeros(two):
    with two.profile() as profile:
        two.generate("Hello", max_tokens=4, ignore_eos=True)
    assert profile.as_dict()["decode"]["kernels"]["all-reduce"]["seconds"] > 0
    assert len(engine_of(two).runner.driver.rank_infos) == 2
