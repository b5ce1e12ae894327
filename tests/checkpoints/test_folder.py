import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from corewise import CorewiseError
from corewise._checkpoints import open_checkpoint


def load(model, revision=None):
    return open_checkpoint(model, revision, families=["llama"])


@pytest.mark.parametrize("layout", ["model", "sharded"])
def test_opens_a_folder(request, layout):
    folder = request.getfixturevalue(layout)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5], "top_p": 0.5}')
    checkpoint = load(folder)
    assert (checkpoint.name, checkpoint.location, checkpoint.config.family) == (str(folder), folder, "llama")
    assert checkpoint.generation.eos_token_ids == {2, 5}
    assert checkpoint.generation.sampling == {"top_p": 0.5}
    assert checkpoint.tensors() is checkpoint.tensors()
    assert checkpoint.tensors().read("matrix")[3].tolist() == [9, 10, 11]
    assert checkpoint.tensors().read("gain").tolist() == [1, 1, 1]


def test_a_relative_folder_wins_over_the_hub_and_outlives_a_change_of_directory(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    checkpoint = load("model")
    monkeypatch.chdir(model)
    assert set(checkpoint.tensors()) == {"matrix", "gain"}


def test_fingerprint_follows_the_config_and_the_weights(sharded):
    first = load(sharded).fingerprint
    (sharded / "README.md").write_text("Unrelated")
    assert load(sharded).fingerprint == first
    (sharded / "config.json").write_text('{"model_type": "llama", "rope_theta": 5e5}')
    assert load(sharded).fingerprint != first


@pytest.mark.skipif(os.name == "nt", reason="Windows reports no change time")
def test_fingerprint_sees_an_overwrite_that_keeps_size_and_date(sharded):
    shard = sharded / "two.safetensors"
    first, before = load(sharded).fingerprint, shard.stat()
    while shard.stat().st_ctime_ns == before.st_ctime_ns:  # file clocks tick coarsely
        time.sleep(0.002)
        shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(sharded).fingerprint != first


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "There is no folder") for name in ("./gone", "../gone", "a/b/c", "gone/", "~/gone-7f3a")),
        (Path("gone"), "There is no folder"),
        ("gone.safetensors", "There is no folder"),
        ("two words", "There is no folder"),
        pytest.param("x" * 5000, "Cannot open the folder", id="too long"),
        ("model/model.safetensors", "is not a folder"),
        ("model/config.json", "is not a folder"),
        ("model.Q4_0.gguf", "There is no file model.Q4_0.gguf"),
        (".", "has no config.json"),
        *((name, "must be a folder, or a hub id") for name in ("", "a\0b", None, 7)),
    ],
)
def test_names_that_are_no_model(model, monkeypatch, name, message):
    monkeypatch.chdir(model.parent)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CorewiseError, match=message):
        load(name)


def test_a_folder_has_no_revision(model):
    with pytest.raises(CorewiseError, match="only hub models have revisions"):
        load(model, "main")


def test_other_weight_formats(model):
    (model / "model.safetensors").rename(model / "model.onnx")
    with pytest.raises(CorewiseError, match="has neither"):
        load(model)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../two.safetensors", "beside it"),
        ("/two.safetensors", "beside it"),
        ("..\\two.safetensors", "beside it"),
        ("C:two.safetensors", "beside it"),
        ("config.json", "beside it"),
        (2, "beside it"),
        ("gone.safetensors", r"Cannot read the weights in .*gone\.safetensors"),
        ("one.safetensors", '"gain" in one.safetensors, which does not hold it'),
        ("copy.safetensors", '"matrix" is in copy.safetensors and one.safetensors'),
    ],
)
def test_bad_index(sharded, shard, message):
    shutil.copy(sharded / "one.safetensors", sharded / "copy.safetensors")
    index = {"weight_map": {"matrix": "one.safetensors", "gain": shard}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CorewiseError, match=message):
        load(sharded).tensors()


def test_the_fingerprint_stays_as_stored_batch_results_have_it(model, monkeypatch):
    status = SimpleNamespace(st_size=1, st_mtime_ns=2, st_ino=3, st_ctime_ns=4)
    monkeypatch.setattr("corewise._checkpoints.source.stat_weights", lambda _: status)
    assert open_checkpoint(model, families=["llama"]).fingerprint[:16] == "3a9a38ee0ab3d499"
