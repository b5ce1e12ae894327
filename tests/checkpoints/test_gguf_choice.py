import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints import open_checkpoint
from corewise._checkpoints.gguf import choose, choose_default, models_among
from support.gguf_files import write_file, write_gguf

FILES = [
    *("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.q4_k_m.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf"),
    *("m-F16.gguf", "mmproj-F16.gguf", "m-IQ4_XS.gguf", "m-UD-IQ4_XS.gguf", "imatrix.gguf", "README.md"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("m-UD-Q4_K_XL.gguf", "m-Q5_0.gguf", "big-Q5_0.gguf", "m-Q4_0-MTP.gguf", "._m-Q6_K.gguf"),
]


def load(model, revision=None):
    return open_checkpoint(model, revision, families=["llama"])


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        ("Q4_0", "m-Q4_0.gguf"),
        ("Q4_K_M", "m.q4_k_m.gguf"),
        ("q6_k", "m-Q6_K.gguf"),
        ("F16", "m-F16.gguf"),
        ("IQ4_XS", "m-IQ4_XS.gguf"),
        ("UD-IQ4_XS", "m-UD-IQ4_XS.gguf"),
        ("q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_choice_of_one_file(choice, file):
    assert choose("a/b", FILES, choice) == file


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("Q5_0", r'several .* as a/b:FILE: "big-Q5_0.gguf", "m-Q5_0.gguf"\.$'),
        *((choice, "no GGUF file that matches.*m-BF16") for choice in ("Q4_K", "", ".*", "../m-F16.gguf")),
    ],
)
def test_a_choice_of_several_or_none(choice, message):
    with pytest.raises(CorewiseError, match=message):
        choose("a/b", FILES, choice)


def test_a_folder_of_ggufs_lists_them_and_takes_a_choice(tmp_path):
    path = write_gguf(tmp_path / "m-Q4_0.gguf", "Q4_0")
    (tmp_path / "m-Q6_K.gguf").touch()
    for config in ("", '{"model_type": "llama"}'):
        if config:
            (tmp_path / "config.json").write_text(config)
        with pytest.raises(CorewiseError, match=r'several GGUF models.*"m-Q4_0.gguf", "m-Q6_K.gguf"'):
            load(tmp_path)
    assert load(f"{tmp_path}:Q4_0").location == path


@pytest.mark.parametrize(
    "models",
    [
        ["m.q4_k_m.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "m-BF16.gguf"],
        ["m-Q8_0.gguf", "m-BF16.gguf", "m-Q2_K.gguf"],
        ["m-mxfp4.gguf"],
    ],
)
def test_the_default(models):
    assert choose_default("a/b", sorted(models)) == models[0]


def test_a_tag_looks_in_subfolders_only_if_the_folder_has_no_match(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    inner = write_gguf(tmp_path / "Q8_0/m-Q8_0.gguf", "Q8_0")
    assert load(f"{tmp_path}:Q8_0").location == inner
    (outer := tmp_path / inner.name).symlink_to(inner)
    assert load(f"{tmp_path}:Q8_0").location == outer


def test_companions_are_told_from_models_by_name():
    others = [
        *("mmproj-F16.gguf", "M-MMPROJ-Q8_0.GGUF", "mmproj/m-f16.gguf", "vision_projector.gguf"),
        *("imatrix_x.gguf", "M-Imatrix.gguf", "m-Q8_0.imatrix.gguf", "imatrix-m-Q8_0.gguf", "imatrix/m.gguf"),
        *("mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "m-DFlash-Q8_0.gguf", "eagle3-m.gguf", "m-mtp-only.gguf"),
        *("._m-Q8_0.gguf", "__MACOSX/Q8_0/._M.GGUF"),
    ]
    models = ["M-NEO-Imatrix-IQ4_XS.gguf", "imatrix/m-Q4_0.gguf", "m-MTP-Q4_K_M.gguf", "smtp-m.GGUF"]
    assert models_among(others + models) == models


@pytest.mark.parametrize(
    ("architecture", "metadata", "tensor", "kind"),
    [
        ("llama", {"general.type": "imatrix"}, "blk.0.attn_q.weight.in_sum2", "an importance matrix"),
        ("llama", {"general.type": "adapter"}, "blk.0.attn_q.weight.lora_a", "an adapter"),
        ("clip", {}, "mm.0.weight", "a projector"),
        ("gemma4-assistant", {}, "blk.0.attn_q.weight", "an MTP or draft head"),
        ("qwen35", {}, "blk.24.nextn.eh_proj.weight", "an MTP or draft head"),
    ],
)
def test_a_companion_of_any_name_is_known_by_its_header(tmp_path, architecture, metadata, tensor, kind):
    path = write_file(tmp_path / "a.gguf", architecture, metadata, {tensor: np.ones(8, np.float32)})
    with pytest.raises(CorewiseError, match=f"a.gguf is {kind}.*, not a model"):
        load(path)


def test_a_model_with_the_name_of_a_companion_opens_when_named(tmp_path):
    path = write_gguf(tmp_path / "mtp-tuned.gguf", "Q4_0")
    assert load(path).location == load(f"{tmp_path}:{path.name}").location == path
    with pytest.raises(CorewiseError, match=r'has no model: "mtp-tuned.gguf" is an MTP'):
        load(tmp_path)


def test_macos_twins_and_old_importance_matrices(tmp_path):
    path = write_gguf(tmp_path / "m-Q4_0.gguf", "Q4_0")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    files = dict.fromkeys(["._m-Q4_0.gguf", "._M.GGUF", "._model.safetensors", "._config.json"], "macOS")
    files["imatrix.dat"] = "importance matrix"
    for file in files:
        (tmp_path / file).write_bytes(b"\0\5\x16\7" + bytes(100))
    assert load(tmp_path).location == load(f"{tmp_path}:Q4_0").location == path
    for file, kind in files.items():
        for name in (tmp_path / file, f"{tmp_path}:{file}"):
            with pytest.raises(CorewiseError, match=f"{kind}.*, not a model"):
                load(name)


def test_a_gguf_beside_safetensors_hides_no_error(model):
    (model / "m.gguf").touch()
    (model / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(CorewiseError, match='"novel" is not supported'):
        load(model)


def test_a_gguf_with_no_suffix_and_a_relative_path(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "sha256-1f", "Q4_0")
    monkeypatch.chdir(tmp_path)
    assert load("sha256-1f").location == path
    with pytest.raises(CorewiseError, match="only hub models have revisions"):
        load(path, "main")
