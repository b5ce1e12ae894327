"""Gemma 4's per-layer embeddings, which stay in their file."""

import os
import shutil

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._checkpoints import random_access
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader, conversion, row_tables
from corewise._models.graph.sharding import Shard, ShardWeights
from corewise._models.graph.weights import weight_layout
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.families import VARIANTS, random_tensors, reference_logits, sample, stored, write_variant
from support.models import median_divergence
from support.saved_files import logits, save
from support.stored_logits import TOKENS

TABLE = "model.embed_tokens_per_layer.weight"
STORED_TABLE = "model.language_model.embed_tokens_per_layer.weight"
EXACT = {"weights": "fp32", "kv": "fp32", "max_context": len(TOKENS), "threads": 1, "prefix_cache": False}


@pytest.fixture
def live(variant, tmp_path):
    return save(variant("gemma4"), tmp_path / "live.safetensors", "fp32")


def test_the_table_is_converted_and_read_in_blocks_and_is_not_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(row_tables, "BLOCK_WEIGHTS", 60 * 128)
    monkeypatch.setattr(random_access, "_BATCH_BYTES", 100_000)
    read, heights = conversion.ChecksummedReads.read, []

    def watched(self, name, *rows):
        values = read(self, name, *rows)
        heights.extend([len(values)] * (name == TABLE))
        return values

    monkeypatch.setattr(conversion.ChecksummedReads, "read", watched)
    with LLM(write_variant(tmp_path, "gemma4"), **EXACT) as llm:
        assert abs(sample(llm.logits(TOKENS)) - stored("gemma4")).max() < 2e-4
    assert heights == [128, 128, sum(heights) - 256]

    model = ModelSource.open(tmp_path)
    layout = weight_layout(model.graph, WeightLoader(model.checkpoint, model.graph, "fp32").quant_specs)
    others = sum(spec.nbytes for spec in layout.values()) - layout[f"{TABLE}:records"].nbytes
    assert llm.weight_bytes == pytest.approx(others, rel=0.01)


def test_int4_is_close_and_the_same_from_the_cache_a_saved_file_and_memory(variant, tmp_path, monkeypatch):
    folder = variant("gemma4")
    cached = logits(folder)
    assert np.array_equal(logits(save(folder, tmp_path / "saved.safetensors")), cached)
    with LLM(folder, threads=1) as llm:
        assert 0 < median_divergence(reference_logits(folder), llm.logits(TOKENS)) < 0.25
    monkeypatch.setattr(
        "corewise._models.convert.loading.weights_folder", lambda: tmp_path / "saved.safetensors"
    )
    assert np.array_equal(logits(folder), cached)


def test_a_running_model_outlives_a_rename_over_its_file_and_its_removal(live, tiny_model, tmp_path):
    with LLM(live, **EXACT) as llm:
        before = llm.logits(TOKENS)
        save(tiny_model, tmp_path / "new.safetensors", "fp32").replace(live)
        assert np.array_equal(llm.logits(TOKENS), before)
        live.unlink()
        assert np.array_equal(llm.logits(TOKENS), before)


def test_a_rank_reads_the_same_rows_from_the_file(live):
    model, ids = ModelSource.open(live), np.array(TOKENS)
    loader, (table,) = (
        WeightLoader(model.checkpoint, model.graph, "auto"),
        set(model.graph.tables) - {model.graph.head.matrix},
    )
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        weights = ShardWeights(
            Shard(model.graph, loader.quant_specs, [1, 1], 1), loader.view(model.tokenizer, team)
        )
    rows = np.empty((len(ids), 64), np.float32)
    weights.row_reader(table)(ids, rows.view(np.uint8))
    assert np.array_equal(rows[:, :60], random_tensors(VARIANTS["gemma4"])[STORED_TABLE][ids])


def _copy_a_tuned_model_over(path):
    def tune(tensors):
        tensors[STORED_TABLE][TOKENS[-1], 3] += 1

    tuned = write_variant(path.parent / "tuned", "gemma4", edit=tune)
    shutil.copyfile(save(tuned, path.parent / "new.safetensors", "fp32"), path)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 5000), _copy_a_tuned_model_over])
def test_a_write_to_the_file_is_an_error_and_never_a_crash_or_other_logits(live, change):
    with LLM(live, **EXACT) as llm:
        llm.logits(TOKENS)
        change(live)
        with pytest.raises(CorewiseError, match=r"live\.safetensors was overwritten while"):
            llm.logits(TOKENS)
