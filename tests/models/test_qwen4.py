"""What is particular to Qwen4: its hashes, its settings, and groups and n-grams that span steps."""

from functools import reduce
from operator import xor

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._kernels.formats import FP32
from corewise._models.convert.random_weights import random_weights
from corewise._models.families import FAMILIES, ngrams, record
from corewise._models.graph import QuantSpec
from corewise._models.graph.ops.ngrams import EmbedNGrams, NGramHash
from corewise._models.graph.weights import row_tables
from corewise._runtime.cpu import host_isas
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.engine import held, start_watched
from support.families import VARIANTS, reference_logits, write_variant
from support.stored_logits import TOKENS

ODD = "qwen4_moe_text-odd"
EXACT = {"weights": "fp32", "kv": "fp32", "max_context": 256}


def parse(members):
    return PretrainedConfig.parse(ConfigReader(members, "config.json"), FAMILIES)


def test_the_hash_and_shards_are_those_of_the_published_checkpoint():
    published = {
        "eos_token_id": 248_044,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "split_ngram_parts": 128,
    }
    config = parse({"model_type": "qwen4_exp_text"} | published)
    hash = ngrams.hashes(config)[1]
    assert hash.multipliers == (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)
    assert hash.sizes[:4] == (20_000_003, 20_000_023, 20_000_033, 20_000_047)
    table = ngrams.embed("", hash, config)
    assert isinstance(table, EmbedNGrams)
    assert [shard.shape for shard in table.shards] == [(2_500_012, 160)] * 128


@pytest.mark.reference
def test_every_table_has_the_hash_that_transformers_derives():
    from transformers import AutoConfig
    from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextNGramEmbedding

    config = AutoConfig.for_model(**VARIANTS[ODD])
    for table, (layer, hash) in enumerate(ngrams.hashes(parse(VARIANTS[ODD])).items()):
        theirs = Qwen4MoeTextNGramEmbedding(config, config.ple_embed_dim, layer, table)
        assert hash == (
            (*theirs.layer_multipliers.tolist(),),
            (*theirs.head_vocab_sizes,),
            theirs.eos_token_id,
        )


def test_ngrams_stop_at_the_end_of_a_document_and_span_chunks():
    end, last = 9, 2**22 - 1
    hash = NGramHash((2**41 - 1, 1_234_567_890_123, 987_654_321_987, 3), (2**28 - 57, 11, 2**28 + 3), end)
    text, wanted = [0, last, 5, 6, 7, end, 8, last, 0, 1, end, end, 4, 3, 2, last], []
    for position, token in enumerate(text):
        before = [*text[:position][::-1], end]
        ids = token, *before[: before.index(end)], end, end, end
        terms = [id * by for id, by in zip(ids, hash.multipliers, strict=False)]
        wanted.append(
            [sum(hash.sizes[:at]) + reduce(xor, terms[: at + 2]) % hash.sizes[at] for at in range(3)]
        )
    for cut in range(len(text)):
        assert hash.rows([((), text[:cut]), (text[:cut][-3:], text[cut:])]).tolist() == wanted


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_compress_ratio": 3}, "groups of other sizes"),
        ({"indexer_budget": 11}, "multiple of the 2 tokens"),
        ({"indexer_kv_heads": 2}, "several key heads"),
        ({"indexer_head_dim": 6}, "indexer_head_dim must be .* 8 to"),
        ({"max_position_embeddings": 2**23}, "indexing over 4,194,304 tokens"),
        ({"hc_count": 1}, "hc_count must be"),
        ({"output_gate_type": "tanh"}, "output_gate_type must be"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids"),
        ({"ple_embed_dim": 40}, "multiple of the 6 heads"),
        ({"eos_token_id": []}, "eos_token_id must be"),
        ({"ngram_vocab_sizes": [23] * 6}, "not consecutive primes"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(CorewiseError, match=message):
        record(parse(VARIANTS[ODD] | changes))


def test_a_checkpoint_that_was_hashed_otherwise_is_refused(tmp_path):
    with pytest.raises(CorewiseError, match="layer_multipliers differs from the values that its config"):
        reference_logits(write_variant(tmp_path, ODD, seed=8))


@pytest.mark.parametrize("name", ["qwen4_exp", ODD])
def test_chunks_drafts_and_cached_prefixes_that_end_within_a_group_change_no_bit(variant, name):
    prompts = [TOKENS[:72], TOKENS[:67] + TOKENS[:9], TOKENS[28:33] * 7, TOKENS[:1]]
    warm = {"max_tokens": 50, "ignore_eos": True, "temperature": 3.0, "top_k": 0, "seed": 1}
    with LLM(variant(name), **EXACT, threads=1, speculate="off", prefix_cache=False) as llm:
        alone = [start_watched(llm, prompt, **warm)() for prompt in prompts]
        prompts.append([*prompts[0], *alone[0][0].token_ids, 5])  # a next turn
        alone.append(start_watched(llm, prompts[-1], **warm)())
    busy = {"threads": 2, "max_batch_tokens": 33, "speculate": 5, "draft": variant("qwen4_text")}
    with LLM(variant(name), **EXACT, **busy) as llm:
        with held(llm):
            waits = [start_watched(llm, prompt, **warm) for prompt in prompts[:-1]]
        results = [wait() for wait in waits] + [start_watched(llm, prompts[-1], **warm)()]
    assert 0 < results[0][0].stats.acceptance_rate < 1
    assert results[-1][0].stats.cached_tokens == 71
    for (output, rows), (wanted, wanted_rows) in zip(results, alone, strict=True):
        assert output.token_ids == wanted.token_ids
        assert np.array_equal(rows, wanted_rows)


def test_random_weights_need_no_room_for_a_table_of_terabytes():
    huge = {"ngram_vocab_size_base": 2**28, "heads_per_ngram": 8, "ple_embed_dim": 16 * 128}
    graph = record(parse(VARIANTS["qwen4_exp_text"] | huge))
    with Team(host_isas()[0], detect_topology(), threads=1) as team:
        weights = random_weights(graph, lambda *_: QuantSpec(FP32), team)
    (table,) = row_tables(graph)
    assert weights.records(table).nbytes > 2e12
    row = np.ones((1, 4 * 128), np.uint8)
    weights.row_reader(table)(np.array([table.rows - 1]), row)
    assert not row.any()
