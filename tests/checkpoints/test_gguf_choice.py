import pytest

from corewise import CorewiseError
from corewise._checkpoints import open_checkpoint
from corewise._checkpoints.gguf import choose
from support.gguf_files import write_gguf

FILES = [
    *("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.q4_k_m.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf"),
    *("m-F16.gguf", "mmproj-F16.gguf", "m-IQ4_XS.gguf", "m-UD-IQ4_XS.gguf", "imatrix.gguf", "README.md"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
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
        ("UD-IQ4_XS", "m-UD-IQ4_XS.gguf"),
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
        ("IQ4_XS", r'several .* as a/b:FILE: "m-IQ4_XS.gguf", "m-UD-IQ4_XS.gguf"\.$'),
        *((choice, "no GGUF file that matches.*m-BF16") for choice in ("Q4_K", "", ".*", "../m-F16.gguf")),
    ],
)
def test_a_choice_of_several_or_none(choice, message):
    with pytest.raises(CorewiseError, match=message):
        choose("a/b", FILES, choice)


def test_a_folder_of_ggufs_lists_them_and_takes_a_choice(tmp_path):
    path = write_gguf(tmp_path / "m-Q4_0.gguf", "Q4_0")
    (tmp_path / "m-Q8_0.gguf").touch()
    for config in ("", '{"model_type": "llama"}'):
        if config:
            (tmp_path / "config.json").write_text(config)
        with pytest.raises(CorewiseError, match=r'only as GGUF files.*"m-Q4_0.gguf", "m-Q8_0.gguf"'):
            load(tmp_path)
    assert load(f"{tmp_path}:Q4_0").location == path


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
