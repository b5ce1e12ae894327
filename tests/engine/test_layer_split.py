"""The arithmetic of a split between the CPU and a GPU, which needs no GPU."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise import CorewiseError
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.config import EngineConfig
from corewise._engine.layer_split import SplitPlanner
from corewise._engine.memory import KVBudget
from corewise._engine.split_runner import micro_batches
from corewise._kernels import KV_FORMATS
from corewise._measure.plan.shapes import open_shape
from corewise._models.convert.mixed_precision import choose_quant_specs
from corewise._models.families import FAMILIES, record
from corewise._models.graph import CacheLayout, SequenceChunk
from corewise._models.graph.split import layers_of
from corewise._runtime.memory import discard, reserve
from support.families import VARIANTS

GB = 10**9
HOST_BUDGET = KVBudget(context=131_072, pages=8192)


def graph_of(config):
    return record(PretrainedConfig.parse(ConfigReader(config, "config"), FAMILIES))


def planner(**options):
    graph = open_shape("llama3-8b").graph
    return SplitPlanner(
        "m", graph, choose_quant_specs("int4", graph, None)[1], None, EngineConfig("m", **options)
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_only_one_tensor_crosses_between_layers(name):
    graph = graph_of(VARIANTS[name])
    for layer in layers_of(graph):
        made, later = {op.output for op in layer}, graph.fused_ops[graph.fused_ops.index(layer[-1]) + 1 :]
        assert len({source for op in layer for source in op.inputs} - made) == 1
        assert {source for op in later for source in op.inputs} & made == {layer[-1].output}


def test_each_device_holds_its_share_of_a_windowed_models_pages():
    graph = graph_of(VARIANTS["gemma3_text"] | {"num_hidden_layers": 24, "sliding_window_pattern": 6})
    layers, whole = layers_of(graph), CacheLayout(graph, KV_FORMATS["int8"])
    split = CacheLayout(graph, KV_FORMATS["int8"], {op.output for layer in layers[:12] for op in layer})
    assert split.windows == whole.windows
    assert [*map(len, split.groups)] == [*map(len, split.remote_groups)] == [2] * 6
    for groups in (split.groups, split.remote_groups):
        assert [{kv.window for kv in group.values()} for group in groups] == [
            {each} for each in whole.windows
        ]


def test_auto_takes_the_most_layers_that_leave_room_for_a_useful_context():
    auto = planner(gpu_layers="auto")
    count, budget = auto.fit(HOST_BUDGET, 4 * GB, 2 * GB)
    assert auto.share(count).nbytes(budget.pages) <= 4 * GB < auto.share(count + 1).nbytes(32_768 // 64)
    assert 32_768 <= budget.context == 64 * budget.pages
    assert auto.fit(HOST_BUDGET, 80 * GB, 2 * GB) == (32, KVBudget(131_072, 2048))
    assert auto.fit(HOST_BUDGET, GB // 10, 2 * GB)[0] == 0
    assert planner(gpu_layers="auto", max_context=2048).fit(KVBudget(2048, 8192), 4 * GB, 2 * GB)[0] > count


def test_a_number_of_layers_shrinks_only_a_default_context():
    count, budget = planner(gpu_layers=99).fit(HOST_BUDGET, 5 * GB, 2 * GB)
    assert count == 32
    assert 4096 <= budget.context < 32_768
    assert planner(gpu_layers=4).fit(HOST_BUDGET, 80 * GB, 128 << 20)[1] == KVBudget(992 * 64, 992)
    for fixed in ({"max_context": 131_072}, {"kv_memory": "35GB"}):
        with pytest.raises(CorewiseError, match=r"32 of m's layers need .* Lower gpu_layers to \d,? ?"):
            planner(gpu_layers=99, **fixed).fit(HOST_BUDGET, 4 * GB, 2 * GB)
    with pytest.raises(CorewiseError, match="one layer's KV cache must fit a buffer of 134 MB"):
        planner(gpu_layers=4, max_context=131_072).fit(HOST_BUDGET, 80 * GB, 128 << 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": -1}, "auto, or a number of layers"),
        ({"gpu_layers": "all"}, "auto, or a number of layers"),
        ({"gpu_layers": True}, "auto, or a number of layers"),
        ({"gpu_layers": 1, "ranks": 2}, "cannot be used with ranks"),
        ({"gpu_layers": "auto", "prompt_cache": "folder"}, "cannot be used with prompt_cache"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(CorewiseError, match=message):
        EngineConfig("m", **options)


@settings(derandomize=True, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20)), min_size=1, max_size=5), st.integers(1, 30)
)
def test_micro_batches_keep_every_token_and_row_of_logits(chunks, size):
    def rows(batch):
        return [
            (chunk.block_table, position, token, position >= chunk.end - chunk.logit_rows)
            for chunk in batch
            for position, token in enumerate(chunk.tokens, chunk.position)
        ]

    batch = [SequenceChunk(range(n), 7, [index], min(n, wanted)) for index, (n, wanted) in enumerate(chunks)]
    parts = list(micro_batches(batch, size))
    assert [row for part in parts for row in rows(part)] == rows(batch)
    assert all(len(rows(part)) == size for part in parts[:-1])
    assert all(chunk.tokens for part in parts for chunk in part)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the pages at once")
def test_discarding_an_array_spares_its_neighbours():
    block = reserve(5 << 20)
    block[:] = 1
    discard(block[100:1_000_000].view(np.float32).reshape(-1, 5))
    (zeros,) = np.nonzero(block == 0)
    assert 100 <= zeros[0] < zeros[-1] < 1_000_000
    assert len(zeros) > 850_000
