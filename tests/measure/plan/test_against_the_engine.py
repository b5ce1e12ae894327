"""What a plan says of sizes and steps is held against the code that really loads and runs a model."""

from functools import partial

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._engine.pages import PagingSpec
from corewise._engine.profile import _attended
from corewise._engine.scheduler import BatchLimits
from corewise._measure.plan.schedule import BurstWorkload, schedule
from corewise._models.convert import WeightLoader
from corewise._models.graph import SequenceChunk
from support.engine import engine_of, recorded_steps
from support.gguf_files import write_gguf
from support.models import write_model
from support.quantized_models import write_fp8, write_quantized
from support.saved_files import FIXTURE


@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_the_steps_are_the_engines(tiny_model, monkeypatch, batching):
    workload, limits = BurstWorkload(5, 70, 40), BatchLimits(48, 3, static=batching == "static")
    prompts = np.random.RandomState(0).randint(3, 200, workload[:2]).tolist()
    keywords = {"max_batch_tokens": 48, "max_batch_sequences": 3, "speculate": "off", "prefix_cache": False}
    with LLM(tiny_model, batching=batching, **keywords) as llm, recorded_steps(llm, monkeypatch) as batches:
        llm.generate(prompts, max_tokens=workload.output_tokens, ignore_eos=True)

    steps = schedule(workload, limits, PagingSpec())
    repeats = steps.repeats.astype(int)
    assert len(repeats) < len(batches)
    assert np.repeat(steps.tokens, repeats).tolist() == [sum(len(s.tokens) for s in b) for b in batches]
    assert np.repeat(steps.logit_rows, repeats).tolist() == [sum(s.logit_rows for s in b) for b in batches]
    for stretches, end in ((steps.first, 70), (steps.last, 109)):
        ends = [n for n, batch in enumerate(batches, 1) for s in batch if s.position + len(s.tokens) == end]
        assert np.cumsum(repeats)[stretches].tolist() == ends
    keys, pairs = np.sum([_attended(batch, None) for batch in batches], axis=0)
    assert steps.keys[None] @ repeats == pytest.approx(keys, rel=0.01)
    assert steps.pairs[None] @ repeats == pytest.approx(pairs, rel=0.01)


def test_a_window_bounds_keys_and_pages():
    steps = schedule(BurstWorkload(1, 4096, 2), BatchLimits(128, 1), PagingSpec((256,), 128))
    assert (steps.keys[256][-2], steps.pairs[256][-2]) == _attended(
        [SequenceChunk(range(128), 3968, (), 1)], 256
    )
    assert (steps.keys[256][-1], steps.peak_pages) == (256, 4 + 1 + 2)


def test_sizes_and_operations_are_those_of_the_loaded_model(llm, tiny_model, cost_of):
    cost, _ = cost_of(tiny_model)
    matmuls = [work for work in engine_of(llm).runner.work if work.weight_bytes]
    assert cost.weight_bytes == llm.weight_bytes
    assert cost.matmul_bytes.total() == pytest.approx(sum(work.weight_bytes for work in matmuls), rel=0.01)
    for late in (False, True):
        planned = sum(count for kind, count in cost.matmul_operations.items() if kind.logit_rows_only == late)
        assert planned == sum(work.operations for work in matmuls if work.logit_rows_only == late)


def test_a_rank_is_planned_with_its_own_embedding(tiny_model, cost_of):
    cost, _ = cost_of(tiny_model, weights="fp32")
    embedding = 4 * 320 * 64
    assert cost.needs(1, ranks=2).weights == pytest.approx(cost.weight_bytes / 2 + embedding, rel=0.01)


def loaded_bytes(path):
    model = ModelSource.open(path)
    return WeightLoader(model.checkpoint, model.graph, "auto").weight_bytes


def test_a_gguf_is_planned_in_its_own_formats(tmp_path, cost_of):
    path = write_gguf(tmp_path / "model.gguf", "Q4_K", kinds={"attn_v": "Q6_K"})
    cost, _ = cost_of(path)
    assert (cost.weights, cost.weight_bytes) == ("Q4_K, Q6_K", loaded_bytes(path))


def test_a_saved_file_is_planned_as_it_is_and_needs_no_room_to_convert(cost_of):
    cost, _ = cost_of(FIXTURE)
    assert (cost.weight_bytes, cost.conversion_bytes) == (loaded_bytes(FIXTURE), 0)


@pytest.mark.parametrize("settings", [{"symmetric": True}, {"method": "awq"}])
def test_a_declared_quantization_is_planned_from_the_config_alone(tmp_path, cost_of, settings):
    folder, _ = write_quantized(tmp_path, torch_dtype="float32", **settings)
    assert cost_of(folder / "config.json")[0].weight_bytes == pytest.approx(loaded_bytes(folder), rel=0.01)
    with pytest.raises(CorewiseError, match="already quantized"):
        cost_of(folder / "config.json", weights="int8")


def test_fp8_is_planned_by_its_headers_or_its_config_or_as_a_recipe(tmp_path, cost_of):
    untied = partial(write_model, tie_word_embeddings=False, torch_dtype="float32")
    some, _ = write_fp8(tmp_path / "some", write=untied, chooses=lambda name: "mlp" in name)
    assert cost_of(some)[0].weight_bytes == loaded_bytes(some)
    folder, twin = write_fp8(tmp_path, write=untied)
    assert cost_of(folder / "config.json")[0].weight_bytes == loaded_bytes(folder)
    assert cost_of(folder / "config.json", weights="int4")[0].weight_bytes == loaded_bytes(twin)
