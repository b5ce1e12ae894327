"""Whatever is done to a model's file, the model has the weights that it was opened with, or is refused."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints import container
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader, conversion
from corewise._models.graph.sharding import Shard, ShardWeights
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.families import write_variant
from support.gguf_files import write_gguf
from support.models import write_model
from support.saved_files import logits, save


@pytest.fixture
def live(tiny_model, tmp_path):
    return save(tiny_model, tmp_path / "live.safetensors")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("new"), seed=1)
    return save(folder, folder / "new.safetensors")


def opened(name, recipe="auto", *, get=WeightLoader.view, threads=1):
    model = ModelSource.open(name)
    loader = WeightLoader(model.checkpoint, model.graph, recipe)
    with Team(trusted_isa(), detect_topology(), threads) as team:
        weights = get(loader, model.tokenizer, team)
    return Shard(model.graph, loader.quant_specs, [1, 1], 1), weights, loader


def contents(shard, weights):
    pieces = [piece for step in shard.fused_ops for stack in step.stacks for piece in weights.pieces(stack)]
    arrays = [array for piece in pieces for array in piece.arrays.values()]
    return [array.tobytes() for array in (*arrays, *weights.arrays.values())]


RUNNING = """
import os, shutil, sys
from corewise import LLM
live, new = sys.argv[1:]
with LLM(live, threads=1, prefix_cache=False) as llm:
    before = llm.logits([5, 6, 7])
    os.truncate(live, 0)
    assert (llm.logits([5, 6, 7]) == before).all()
    shutil.copyfile(new, live)
    assert (llm.logits([5, 6, 7]) == before).all()
"""


def test_a_running_model_outlives_cp_over_its_file(live, new):
    done = subprocess.run([sys.executable, "-c", RUNNING, live, new], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def overwrite(path):
    """In place, as `cp -p` from a file of the same size and date would."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 4)
        file.write(bytes(status.st_size - file.tell()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("kind", ["saved", "cached", "gguf"])
def test_a_rank_outlives_a_write_to_its_file(live, tmp_path, cache_folder, kind):
    earlier = {*cache_folder.glob("weights/*.weights")}
    names = {
        "saved": live,
        "cached": write_model(tmp_path / "a"),
        "gguf": write_gguf(tmp_path / "b.gguf", "Q4_0"),
    }
    shard, whole, _ = opened(names[kind], "fp32" if kind == "cached" else "auto")
    own = ShardWeights(shard, whole)
    before = contents(shard, own)
    for path in (live, names["gguf"], *{*cache_folder.glob("weights/*.weights")} - earlier):
        overwrite(path)
    assert contents(shard, own) == before


def test_a_rank_refuses_a_file_that_changes_after_its_check(live):
    shard, whole, _ = opened(live)
    overwrite(live)
    with pytest.raises(CorewiseError, match=r"live\.safetensors changed while"):
        ShardWeights(shard, whole)


def test_a_rank_reads_the_same_part_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_CHUNK_BYTES", 1000)
    folder = write_variant(tmp_path, "gpt_oss")
    (shard, lazy, _), (_, whole, _) = opened(folder, "fp32"), opened(folder, "fp32", get=WeightLoader.load)
    assert contents(shard, ShardWeights(shard, lazy)) == contents(shard, ShardWeights(shard, whole))


@pytest.mark.parametrize("change", [shutil.copyfile, lambda _, path: os.truncate(path, 5000)])
def test_a_file_that_changes_during_a_load_is_refused(live, new, change):
    model = ModelSource.open(live)
    change(new, live)
    with (
        Team(trusted_isa(), detect_topology(), 1) as team,
        pytest.raises(CorewiseError, match="changed while"),
    ):
        WeightLoader(model.checkpoint, model.graph, "auto").load(model.tokenizer, team)


def test_a_source_that_changes_during_conversion_is_refused_and_not_cached(tmp_path, monkeypatch):
    folder, pack = write_model(tmp_path / "model"), conversion.pack_matrix
    with monkeypatch.context() as patch:
        patch.setattr(
            conversion, "pack_matrix", lambda *given: overwrite(folder / "model.safetensors") or pack(*given)
        )
        with pytest.raises(CorewiseError, match="changed while"):
            logits(folder, weights="fp32")
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert np.array_equal(logits(folder, weights="fp32"), logits(copy, weights="fp32"))


def test_a_source_that_changes_before_conversion_is_refused(tmp_path):
    model = ModelSource.open(write_model(tmp_path))
    write_model(tmp_path, seed=1, rope_theta=123.0)
    with (
        Team(trusted_isa(), detect_topology(), 1) as team,
        pytest.raises(CorewiseError, match="changed while"),
    ):
        WeightLoader(model.checkpoint, model.graph, "fp32").load(model.tokenizer, team)


def test_the_digest_that_ranks_compare_covers_every_weight_and_the_config(tmp_path):
    def nudge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1

    one, copy = write_model(tmp_path / "one"), write_model(tmp_path / "copy", shards=2)
    converted, cached = (opened(one)[2].digest for _ in range(2))
    assert converted == cached != opened(write_model(tmp_path / "tuned", edit=nudge))[2].digest
    assert opened(copy, get=WeightLoader.load, threads=3)[2].digest == converted
    assert opened(write_model(tmp_path / "stretched", rope_theta=123.0))[2].digest != converted
