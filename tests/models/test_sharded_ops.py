"""The sharding rules of unfused ops. The ranks take turns in this process, and NumPy adds up their sums."""

from itertools import pairwise

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._kernels import KV_FORMATS, trusted_isa
from corewise._kernels.formats import FP32
from corewise._models.convert import WeightLoader
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig
from corewise._models.graph import BatchCapacity, CacheLayout, KVCache, LoweredGraph, QuantSpec, SequenceChunk
from corewise._models.graph.ops import Attention
from corewise._models.graph.sharding import AllReduce, Shard, ShardWeights
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology
from support import tiny
from support.custom_families import FORWARDS, norm, project, write_custom
from support.families import reference_logits, write_variant
from support.stored_logits import TOKENS

COUNT = 40


class Rank(LoweredGraph):
    def __init__(self, shard, weights, team):
        self.pauses, self.partial_sums, self.vocabulary = [], [], shard.head.matrix.outputs
        layout = CacheLayout(shard, KV_FORMATS["fp32"])
        kv = KVCache(layout, len(layout.groups))
        super().__init__(shard, ShardWeights(shard, weights), kv, BatchCapacity(COUNT, 1, COUNT), team)
        self.fill([SequenceChunk(TOKENS[:COUNT], 0, range(kv.pages), COUNT)])
        self.programs = [Program(self.calls[a:b]) for a, b in pairwise([0, *self.pauses, None])]

    def _emit(self, op, out):
        if isinstance(op, AllReduce):
            self.pauses.append(len(self.calls))
            self.partial_sums.append(self[op.x])
        op.emit(self, out)


def sharded_logits(model, shares):
    loader = WeightLoader(model.checkpoint, model.graph, "fp32")
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        weights = loader.load(model.tokenizer, team)
        shards = [Shard(model.graph, loader.quant_specs, shares, rank) for rank in range(len(shares))]
        ranks = [Rank(shard, weights, team) for shard in shards]
        for turn in range(len(ranks[0].programs)):
            if turn:
                total = sum(rank.partial_sums[turn - 1] for rank in ranks)
                for rank in ranks:
                    rank.partial_sums[turn - 1][:] = total
            for rank in ranks:
                team.run(rank.programs[turn])
    return np.hstack([rank.logits[:, : rank.vocabulary] for rank in ranks])


@pytest.mark.parametrize("name", FORWARDS)
def test_three_ranks_give_the_logits_of_one(tmp_path, monkeypatch, name):
    folder = write_custom(tmp_path, monkeypatch, FORWARDS[name])
    logits = sharded_logits(ModelSource.open(folder), [1, 1, 1])
    assert abs(logits - reference_logits(folder)[:COUNT]).max() < 2e-4


@pytest.mark.parametrize("name", [name for name in tiny.VARIANTS if name not in tiny.ONE_RANK])
def test_two_ranks_give_a_newer_familys_logits(variant, name):
    logits = sharded_logits(ModelSource.open(variant(name)), [1, 1])
    assert abs(logits - reference_logits(variant(name))[:COUNT]).max() < 2e-4


@pytest.mark.parametrize("name", tiny.ONE_RANK)
def test_a_family_that_ranks_cannot_split_is_refused_before_its_weights_are_read(tmp_path, name):
    write_variant(tmp_path, name, edit=dict.clear)
    with pytest.raises(CorewiseError, match=r"cannot be split between ranks\. Use one rank"):
        Shard(ModelSource.open(tmp_path).graph, lambda *_: QuantSpec(FP32), [1, 1], 0)


def test_the_output_gate_is_split_with_its_heads(tmp_path, monkeypatch):
    graph = ModelSource.open(write_custom(tmp_path, monkeypatch, FORWARDS["output_gate"])).graph
    shard = Shard(graph, lambda *_: QuantSpec(FP32), [1, 1], 1)
    assert all(
        2 * len(each.inputs) * each.rows == each.whole.width * each.whole.rows for each in shard.matrices[:-1]
    )


def test_a_norm_across_the_heads_of_several_ranks_is_refused(tmp_path, monkeypatch):
    def attention(x, layer):
        qkv = (blocks.linear(x, part) for part in blocks.separate_qkv(f"{layer}.attn", layer.model))
        attended = Attention(*qkv, layer.model.head_dim, 1.0, None)
        return project(norm(attended, f"{layer}.sub_norm"), f"{layer}.out", x.width)

    folder = write_custom(
        tmp_path, monkeypatch, lambda config: llama.stack(DecoderConfig.read(config), attention)
    )
    with pytest.raises(CorewiseError, match="cannot be split between ranks"):
        Shard(ModelSource.open(folder).graph, lambda *_: QuantSpec(FP32), [1, 1], 0)
