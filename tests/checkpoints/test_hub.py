"""The real hub client, against a small hub on the loopback interface."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

from corewise import LLM, CorewiseError
from corewise._checkpoints import open_checkpoint
from support.gguf_files import write_file, write_gguf
from support.mock_hub import NAME, running_hub
from support.models import write_model
from support.pytorch_files import save_state_dict
from support.quantized_models import write_fp8, write_quantized
from support.saved_files import FIXTURE, join, logits, split

SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    (model / "generation_config.json").write_text('{"eos_token_id": 9}')
    for name in ("tokenizer.json", "chat_template.jinja", "model.onnx", "consolidated.safetensors"):
        (model / name).write_text(f"first {name}")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(model)
        yield hub


def load(name=NAME, revision=None, families=("llama",)):
    return open_checkpoint(name, revision, families=families)


def load_whole(name=NAME, revision=None):
    checkpoint = load(name, revision)
    tensors = checkpoint.tensors()
    tensors.read(next(iter(tensors)))
    return checkpoint


def test_small_files_come_first_and_nothing_unneeded_comes_at_all(hub):
    checkpoint = load()
    assert sorted(hub.downloads) == sorted(SMALL_FILES)
    assert {path.name for path in checkpoint.folder.iterdir()} == SMALL_FILES
    assert checkpoint.generation.eos_token_ids == {2, 9}
    assert checkpoint.tensors().read("matrix")[1].tolist() == [3, 4, 5]
    assert hub.downloads[len(SMALL_FILES) :] == ["model.safetensors"]
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_headers_are_read_from_a_mirror_that_lists_no_sizes(hub):
    hub.lists_sizes = False
    assert load().tensors()["matrix"].shape == (4, 3)
    assert "model.safetensors" not in hub.downloads


def test_shards(hub, sharded):
    hub.publish(sharded)
    assert set(load().tensor_names()) == {"matrix", "gain"}
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    assert set(load_whole().tensors()) == {"matrix", "gain"}
    assert hub.downloads[-2:] == ["one.safetensors", "two.safetensors"]
    hub.requests.clear()
    load_whole()
    assert hub.requests == []


def test_additional_chat_templates_are_downloaded(hub, model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    hub.publish(model)
    assert (load().text / "additional_chat_templates/tool_use.jinja").read_text() == "with tools"


def test_older_tokenizer_files_come_only_in_place_of_tokenizer_json(hub, model):
    older = {"tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"}
    for name in older:
        (model / name).write_text(name)
    hub.publish(model)
    load()
    assert not older & set(hub.downloads)
    (model / "tokenizer.json").unlink()
    load(revision=hub.publish(model))
    assert older <= set(hub.downloads)


def test_an_unsupported_model_costs_only_its_config(hub):
    with pytest.raises(CorewiseError, match="is not supported"):
        load(families=["qwen2"])
    assert hub.downloads == ["config.json"]


def test_a_cached_model_needs_no_request_and_no_slow_import(hub):
    first = load_whole()
    hub.requests.clear()
    script = f"""
import sys
from corewise._checkpoints import open_checkpoint
checkpoint = open_checkpoint({NAME!r}, families=["llama"])
checkpoint.tensors()
print(checkpoint.fingerprint, *{{"ml_dtypes", "huggingface_hub.file_download"}} & set(sys.modules))
"""
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": constants.ENDPOINT}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == [first.fingerprint]
    assert hub.requests == []


def test_a_partial_snapshot_is_completed_from_its_own_commit(hub, model):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    (model / "chat_template.jinja").write_text("second")
    hub.publish(model)
    checkpoint = load()
    assert (checkpoint.folder / "chat_template.jinja").read_text() == "first chat_template.jinja"
    assert checkpoint.generation.eos_token_ids == {2, 9}


@pytest.mark.parametrize("missing", ["model.safetensors", "chat_template.jinja"])
def test_a_snapshot_that_is_known_to_be_partial_is_refused_offline(hub, monkeypatch, missing):
    (load_whole().folder / missing).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CorewiseError, match=r"only partly in the cache.*HF_HUB_OFFLINE"):
        load_whole()


@pytest.fixture
def copied(hub, sharded, tmp_path, monkeypatch):
    """A cache of only the ref and the files, with no links. Gives the fingerprint of the original."""
    hub.publish(sharded)
    fingerprint = load_whole().fingerprint
    for part in ("refs", "snapshots"):
        shutil.copytree(*(tmp_path / cache / "models--owner--tiny" / part for cache in ("cache", "copy")))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "copy"))
    return fingerprint


@pytest.mark.parametrize("revision", [None, "main"])
@pytest.mark.parametrize("network", ["offline", "refusing", "silent", "failing"])
def test_a_copied_cache_opens_without_the_hub(hub, copied, monkeypatch, network, revision):
    if network == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif network == "refusing":
        hub.stop()
    elif network == "silent":
        monkeypatch.setattr("corewise._checkpoints.hub._DEADLINE_S", 0.05)
        hub.answering.clear()
    else:
        hub.fault = lambda _: 503
    checkpoint = load_whole(revision=revision)
    assert (checkpoint.fingerprint, checkpoint.generation.eos_token_ids) == (copied, {2, 9})


def test_a_copied_cache_is_checked_against_the_hub_only_once(hub, copied):
    load_whole()
    hub.requests.clear()
    load_whole()
    assert hub.requests == []


@pytest.mark.parametrize("status", [404, 429, 503])
def test_any_one_request_of_a_load_or_an_update_may_fail(hub, model, tmp_path, monkeypatch, status):
    (model / "generation_config.json").unlink()
    (model / "chat_template.jinja").unlink()
    old = hub.publish(model)
    (model / "tokenizer.json").write_text("second")
    new = hub.publish(model)

    def load_and_update(failing):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"cache{failing}"))
        hub.requests.clear()
        hub.fault, hub.refs["main"] = lambda index: status if index == failing else None, old
        assert load_whole().origin["revision"] == old
        hub.refs["main"] = new
        load_whole(revision="main")
        count = len(hub.requests)
        assert load_whole().origin["revision"] == new
        return count

    for failing in range(load_and_update(None)):
        load_and_update(failing)


@pytest.mark.parametrize("status", [404, 429, 502])
def test_a_hub_that_keeps_failing_is_not_taken_to_lack_the_model(hub, status):
    hub.fault = lambda _: status
    with pytest.raises(CorewiseError, match=f"keeps answering HTTP {status}. Try again"):
        load()


def test_naming_the_branch_updates_a_cached_model(hub, model):
    old = load_whole().origin["revision"]
    (model / "chat_template.jinja").write_text("second")
    new = hub.publish(model)
    assert load().origin["revision"] == old
    hub.downloads.clear()
    assert load_whole(revision="main").origin["revision"] == new
    assert hub.downloads == ["chat_template.jinja"]
    hub.requests.clear()
    assert (load_whole().folder / "chat_template.jinja").read_text() == "second"
    assert hub.requests == []


def test_an_update_that_is_refused_or_unfinished_leaves_the_cached_model(hub, model):
    old = load_whole().origin["revision"]
    hub.publish(write_model(model))
    load(revision="main").tensors()
    (model / "config.json").write_text('{"model_type": "novel"}')
    hub.publish(model)
    with pytest.raises(CorewiseError, match="novel"):
        load(revision="main")
    hub.stop()
    assert load_whole().origin["revision"] == old


def test_revisions(hub, model):
    (model / "chat_template.jinja").write_text("second")
    commit = hub.publish(model, "refs/pr/1")
    by_ref, by_commit = load(revision="refs/pr/1"), load(revision=commit)
    assert (by_ref.folder / "chat_template.jinja").read_text() == "second"
    assert by_ref.fingerprint == by_commit.fingerprint != load().fingerprint


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("owner/typo", None, "owner/typo is neither a folder here nor a model"),
        (NAME, "v9", "has no revision 'v9'"),
        (NAME, "f" * 40, "has no revision 'fff"),
        (NAME, "../../main", "not the name of a branch"),
        (NAME, "/main", "not the name of a branch"),
        (NAME, "", "not the name of a branch"),
    ],
)
def test_wrong_names(hub, name, revision, message):
    with pytest.raises(CorewiseError, match=message):
        load(name, revision)


def test_gated(hub):
    hub.gated = True
    with pytest.raises(CorewiseError, match=r"is gated.*HF_TOKEN"):
        load()


def test_no_network(hub):
    hub.stop()
    with pytest.raises(CorewiseError, match=r"not in the cache, and fetching it .* Check the network"):
        load()


def test_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CorewiseError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        load()
    assert hub.requests == []


def test_a_cached_commit_that_left_the_hub(hub):
    load()
    hub.commits.clear()
    with pytest.raises(CorewiseError, match="has left the hub"):
        load_whole()


def test_an_unpublished_shard(hub, sharded):
    (sharded / "two.safetensors").unlink()
    hub.publish(sharded)
    with pytest.raises(CorewiseError, match=r"published without two\.safetensors"):
        load().tensors()


def test_a_damaged_copy_says_how_to_discard_it(hub):
    checkpoint = load_whole()
    os.truncate(checkpoint.folder / "model.safetensors", 20)
    with pytest.raises(CorewiseError, match=r"truncated.*hf cache rm model/owner/tiny"):
        load().tensors()


def test_too_little_disk_is_refused_before_the_download(hub, monkeypatch):
    checkpoint = load()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=50))
    with pytest.raises(CorewiseError, match=r"needs \d+ B, but .* has 50 B free"):
        checkpoint.tensors().read("gain")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "full"), "filled up"),
        (RuntimeError("Data processing error: No space left on device (os error 28)"), "filled up"),
        (OSError(errno.EROFS, "Read-only file system"), "Set HF_HOME to a writable folder"),
    ],
)
def test_a_failed_download_can_be_tried_again(hub, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    checkpoint = load()
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", fail)
        with pytest.raises(CorewiseError, match=message):
            checkpoint.tensors().read("gain")
    assert checkpoint.tensors().read("gain").tolist() == [1, 1, 1]


@pytest.fixture
def ggufs(hub, tmp_path):
    folder = tmp_path / "ggufs"
    (folder / "Q8_0").mkdir(parents=True)
    write_gguf(folder / "tiny-Q4_0.gguf", "Q4_0")
    write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", "Q8_0", tensors_per_part=12)
    hub.publish(folder)
    return folder


@pytest.mark.parametrize(
    ("choice", "files"),
    [
        ("tiny-Q4_0.gguf", ["tiny-Q4_0.gguf"]),
        ("q8_0", ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_only_the_chosen_gguf_is_fetched_and_only_once(hub, ggufs, choice, files):
    first = load(f"{NAME}:{choice}")
    assert "model.norm.weight" in first.tensor_names()
    assert hub.downloads == []
    assert first.tensors().read("model.norm.weight").shape == (256,)
    assert hub.downloads == files
    assert first.location == first.folder / files[0]
    hub.requests.clear()
    assert load(f"{NAME}:{choice}").fingerprint == first.fingerprint
    assert hub.requests == []


def test_ggufs_differ_by_file_and_by_revision(hub, ggufs):
    write_gguf(ggufs / "tiny-Q4_0.gguf", "Q4_0", num_hidden_layers=1)
    hub.publish(ggufs, "v2")
    models = [load(f"{NAME}:Q4_0"), load(f"{NAME}:Q8_0"), load(f"{NAME}:Q4_0", "v2")]
    assert [model.config.get("num_hidden_layers") for model in models] == [2, 2, 1]
    assert len({model.fingerprint for model in models}) == 3


@pytest.mark.parametrize("name", [f"{NAME}:Q5_K_M", f"{NAME}:../../tiny.gguf"])
def test_with_no_valid_choice_the_ggufs_are_listed(hub, ggufs, name):
    with pytest.raises(
        CorewiseError, match=r'FILE: "Q8_0/tiny-Q8_0-00001-of-00002.gguf", "tiny-Q4_0.gguf"\.$'
    ):
        load(name)
    assert hub.downloads == []


PAGE = f"https://huggingface.co/{NAME}"
FIRST_PART = "Q8_0/tiny-Q8_0-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (NAME, FIRST_PART),
        (f"hf.co/{NAME}", FIRST_PART),
        (f"hf.co/{NAME}:latest", FIRST_PART),
        (f"hf.co/{NAME}:q4_0", "tiny-Q4_0.gguf"),
        (f"{PAGE}/tree/main/Q8_0/", FIRST_PART),
        (f"{PAGE}/tree/main/Q8_0:Q8_0", FIRST_PART),
        (f"{PAGE}/blob/main/Q8_0/tiny-Q8_0-00002-of-00002.gguf", FIRST_PART),
        (f"{PAGE}/resolve/main/tiny%2DQ4_0.gguf?download=true", "tiny-Q4_0.gguf"),
        (f"{PAGE}?show_file_info=tiny-Q4_0.gguf", "tiny-Q4_0.gguf"),
    ],
)
def test_a_link_or_the_default_picks_a_gguf_from_the_configured_hub(hub, ggufs, monkeypatch, name, file):
    first = load(name)
    assert first.location.as_posix().endswith(f"{hub.refs['main']}/{file}")
    assert hub.downloads[0] == file
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load(name).fingerprint == load(name, first.origin["revision"]).fingerprint == first.fingerprint


@pytest.mark.parametrize(
    "rest", ["", ":latest", "/tree/main", "/blob/main/config.json", "/resolve/main/model.safetensors"]
)
def test_a_link_to_a_model_in_the_transformers_format(hub, rest):
    assert load(PAGE + rest).fingerprint == load().fingerprint
    assert load(f"{constants.ENDPOINT}/{NAME}{rest}").fingerprint == load().fingerprint


@pytest.mark.parametrize("variant", ["tiny-UD-Q4_0.gguf", "tiny-Q4_0-MTP.gguf"])
def test_a_cached_variant_does_not_take_over_a_tag(hub, ggufs, variant):
    shutil.copy(ggufs / "tiny-Q4_0.gguf", ggufs / variant)
    hub.publish(ggufs)
    assert load(f"{NAME}:{variant}").location.name == variant
    assert load(f"{NAME}:Q4_0").location.name == "tiny-Q4_0.gguf"


def test_a_link_to_a_subfolder_on_a_branch(hub, model, tmp_path):
    for index, folder in enumerate(["small", "large"]):
        shutil.copytree(model, tmp_path / "repo" / folder)
        (tmp_path / "repo" / folder / "generation_config.json").write_text(f'{{"eos_token_id": {index}}}')
    hub.publish(tmp_path / "repo", "refs/pr/1")
    large = load_whole(f"{PAGE}/tree/refs%2Fpr%2F1/large")
    assert large.generation.eos_token_ids == {1, 2}
    assert set(hub.downloads) == {f"large/{file}" for file in [*SMALL_FILES, "model.safetensors"]}
    assert load(f"{PAGE}/blob/refs/pr/1/small/config.json").fingerprint != large.fingerprint


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        (f"{PAGE}/tree/main", "v2", "names the revision 'main' of owner/tiny, not 'v2'"),
        (f"{PAGE}/tree/v9", None, "has no revision 'v9'"),
        (f"{PAGE}/tree/main/Q8_0", None, 'has no folder "Q8_0"'),
        (f"{PAGE}/blob/main/other.json", None, 'has no file "other.json"'),
        (f"{PAGE}/blob/main/consolidated.safetensors", None, "neither a GGUF nor"),
        (f"{PAGE}/blob/main/._config.json", None, "macOS"),
    ],
)
def test_wrong_links(hub, name, revision, message):
    with pytest.raises(CorewiseError, match=message):
        load(name, revision)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen3.5:4b", "Ollama's library.*look for qwen3.5 on the hub"),
        ("ollama.example/library/qwen3.5:4b", "ollama.example is neither a folder here nor the hub"),
    ],
)
def test_names_from_elsewhere_cost_no_request(hub, name, message):
    with pytest.raises(CorewiseError, match=message):
        load(name)
    assert hub.requests == []


def test_a_multimodal_model_is_fetched_without_its_towers(hub, sharded):
    text_config = {"eos_token_id": 5, "quantization_config": {"quant_method": "mxfp4"}}
    (sharded / "config.json").write_text(json.dumps({"model_type": "llama", "text_config": text_config}))
    shards = {"matrix": "one", "gain": "two", "model.visual.a": "three", "audio_tower.b": "three"}
    index = {"weight_map": {name: f"{shard}.safetensors" for name, shard in shards.items()}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    (sharded / "three.safetensors").touch()
    hub.publish(sharded)
    checkpoint = load()
    checkpoint.download()
    assert (checkpoint.generation.eos_token_ids, checkpoint.keeps_formats) == ({5, 9}, True)
    assert [file for file in hub.downloads if "json" not in file][1:] == [
        "one.safetensors",
        "two.safetensors",
    ]


def test_a_processors_template_and_tekken_come_only_if_needed(hub, model):
    spare = {"chat_template.json", "processor_config.json", "tekken.json"}
    for name in spare:
        (model / name).write_text("{}")
    load(revision=hub.publish(model))
    (model / "chat_template.jinja").unlink()
    (model / "tokenizer_config.json").write_text('{"chat_template": "own"}')
    load(revision=hub.publish(model))
    assert not spare & set(hub.downloads)
    (model / "tokenizer_config.json").unlink()
    (model / "tokenizer.json").unlink()
    assert spare <= {path.name for path in load(revision=hub.publish(model)).folder.iterdir()}


def test_a_choice_in_a_repository_without_ggufs(hub):
    with pytest.raises(CorewiseError, match="has no GGUF files"):
        load(f"{NAME}:Q4_0")


def test_a_damaged_gguf_says_how_to_discard_it(hub, ggufs):
    os.truncate(load(f"{NAME}:Q4_0").location, 20_000)
    with pytest.raises(CorewiseError, match=r"truncated.*`hf cache rm model/owner/tiny`"):
        load(f"{NAME}:Q4_0")


def test_a_saved_file_is_fetched_alone_and_only_once(hub, ggufs):
    (ggufs / "tiny.cw").write_bytes(FIXTURE.read_bytes())
    hub.publish(ggufs)
    first = load(f"{NAME}:tiny.cw")
    assert "model.norm.weight" in first.tensor_names()
    assert (first.recipe, hub.downloads) == ("mixed", [])
    assert first.fingerprint == first.container.identity
    assert hub.downloads == ["tiny.cw"]
    assert load(f"{NAME}:tiny.cw").text == first.text
    hub.requests.clear()
    assert load(f"{NAME}:tiny.cw").origin["source"] == NAME
    assert hub.requests == []


def _misnamed(folder):
    return write_model(
        folder, edit=lambda tensors: tensors.update(norm=tensors.pop("model.norm.weight")), shards=2
    )


def _as_pytorch(folder, *, legacy=False):
    save_state_dict(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", legacy=legacy)
    (folder / "model.safetensors").unlink()


def _misshapen_pytorch(folder, *, legacy):
    _as_pytorch(
        write_model(folder, edit=lambda t: t.update({"model.norm.weight": np.ones(3, "f4")})), legacy=legacy
    )


def _saved(folder, change):
    header, data = split(FIXTURE.read_bytes())
    change(header["__metadata__"])
    (folder / "tiny.cw").write_bytes(join(header, data))


def _truncated(folder):
    os.truncate(write_model(folder) / "model.safetensors", 20_000)


_Q8_K = {"token_embd.weight": (np.zeros((2, 292), np.uint8), "Q8_K")}
_TOO_MUCH = {"kv_memory": 2**50}
REFUSED = {
    "architecture": (
        lambda to: write_file(to / "a.gguf", "novel", {}, {}),
        ":a.gguf",
        {},
        '"novel" is not supported',
    ),
    "tensor type": (lambda to: write_file(to / "a.gguf", "llama", {}, _Q8_K), ":a.gguf", {}, "as Q8_K"),
    "gguf's memory": (lambda to: write_gguf(to / "a.gguf", "Q4_0"), ":a.gguf", _TOO_MUCH, "of memory"),
    "gguf's format": (
        lambda to: write_gguf(to / "a.gguf", "Q4_0"),
        ":a.gguf",
        {"weights": "int8"},
        "already quantized",
    ),
    "awq's memory": (lambda to: write_quantized(to, "awq")[0], "", _TOO_MUCH, "of memory"),
    "gptq's memory": (lambda to: write_quantized(to, act_order=True)[0], "", _TOO_MUCH, "of memory"),
    "fp8's memory": (lambda to: write_fp8(to)[0], "", _TOO_MUCH, "of memory"),
    "saved file's memory": (lambda to: shutil.copy(FIXTURE, to / "a.cw"), ":a.cw", _TOO_MUCH, "of memory"),
    "names": (_misnamed, "", {}, "lacks the tensor"),
    "truncated": (_truncated, "", {}, "truncated"),
    "zip's shapes": (lambda to: _misshapen_pytorch(to, legacy=False), "", {}, r"has the shape \[3\]"),
    "pickle's shapes": (lambda to: _misshapen_pytorch(to, legacy=True), "", {}, r"has the shape \[3\]"),
    "other file": (write_model, ":model.safetensors", {}, "neither a GGUF nor"),
    "saved version": (
        lambda to: _saved(to, lambda m: m.update(version="9")),
        ":tiny.cw",
        {},
        "Upgrade corewise",
    ),
    "saved family": (
        lambda to: _saved(to, lambda m: m["config"].update(model_type="novel")),
        ":tiny.cw",
        {},
        "novel",
    ),
}


def publish(hub, write, folder):
    folder.mkdir()
    written = write(folder)
    hub.publish(written if isinstance(written, Path) and written.is_dir() else folder)


@pytest.mark.parametrize("case", REFUSED)
def test_weights_are_refused_before_they_are_downloaded(hub, tmp_path, case):
    write, choice, settings, message = REFUSED[case]
    publish(hub, write, tmp_path / "refused")
    with pytest.raises(CorewiseError, match=message):
        LLM(NAME + choice, **settings)
    assert all(name.endswith((".json", ".jinja")) for name in hub.downloads)


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize(
    ("write", "choice"),
    [
        (lambda to: write_model(to, shards=2), ""),
        (lambda to: _as_pytorch(write_model(to)), ""),
        (lambda to: write_quantized(to, act_order=True)[0], ""),
        (lambda to: write_gguf(to / "a.gguf", "Q4_0", tensors_per_part=12), ":a"),
        (lambda to: shutil.copy(FIXTURE, to / "tiny.cw"), ":tiny.cw"),
    ],
)
def test_a_first_load_gives_the_logits_of_the_same_files_in_a_folder(
    hub, tmp_path, write, choice, serves_ranges
):
    publish(hub, write, tmp_path / "published")
    hub.serves_ranges = serves_ranges
    first = logits(NAME + choice)
    hub.stop()
    folder = Path(constants.HF_HUB_CACHE, "models--owner--tiny", "snapshots", hub.refs["main"])
    np.testing.assert_array_equal(first, logits(f"{folder}{choice}"))
