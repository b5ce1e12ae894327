"""The memory that a plan sets aside for buffers, against all that lowering a step allocates."""

from types import SimpleNamespace

import pytest

from corewise._engine.parallel.mpi import Slots
from corewise._engine.parallel.shard_lowering import LoweredShard
from corewise._kernels import KV_FORMATS
from corewise._kernels.formats import INT8
from corewise._models.graph import BatchCapacity, CacheLayout, KVCache, LoweredGraph, PackedWeights, QuantSpec
from corewise._models.graph.sharding import Shard, ShardWeights
from corewise._runtime import memory
from corewise._runtime.jit import ISAS
from corewise._runtime.memory import ArraySpec
from support.families import VARIANTS

TOKENS = 2048


def allocated(graph, ranks):
    """By one rank, but for its logits. Nothing is compiled, and no page is touched."""
    weights, lower, rest = PackedWeights(graph, lambda *_: QuantSpec(INT8)), LoweredGraph, ()
    if ranks > 1:
        graph, lower = Shard(graph, lambda *_: QuantSpec(INT8), [1] * ranks, 0), LoweredShard
        world = SimpleNamespace(rank=0, size=ranks)
        world.slots = lambda *spec, **_: Slots(ArraySpec(*spec).allocate(), None)
        weights, rest = ShardWeights(graph, weights), (world,)
    kv, team = (
        KVCache(CacheLayout(graph, KV_FORMATS["int8"]), 1),
        SimpleNamespace(size=1, isa=ISAS["generic"]),
    )
    sizes, reserve = [], memory.reserve
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "reserve", lambda size: sizes.append(size) or reserve(size))
        patch.setattr(LoweredGraph, "call", lambda *_, **__: None)
        logits = lower(graph, weights, kv, BatchCapacity(TOKENS, 1, 64), team, *rest).logits
    return sum(sizes) - logits.nbytes


def test_each_layer_of_experts_has_a_routing_of_its_own(cost_of):
    few, many = (cost_of(VARIANTS["qwen3_moe"] | {"num_hidden_layers": count})[0] for count in (2, 12))
    more = allocated(many.shape.graph, 1) - allocated(few.shape.graph, 1)
    assert many.needs(TOKENS).buffers - few.needs(TOKENS).buffers == more > 0


def test_the_buffers_of_ranks_include_their_sums(cost_of):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}
    cost, _ = cost_of(VARIANTS["llama"] | sizes)
    assert 1 < cost.needs(TOKENS, 8).buffers / allocated(cost.shape.graph, 8) < 1.5
