"""A GGUF with its projector. We write one ourselves, and the reference tests run llama.cpp's converter."""

import json
import re
import shutil

import gguf
import pytest
from safetensors.numpy import load_file

from corewise import LLM, CorewiseError
from corewise._checkpoints.companions import projector_for
from corewise._engine.api.loading import ModelSource
from support.converter import convert
from support.gguf_files import write_gguf
from support.vision import (
    DEPTH,
    EXACT,
    HEADS,
    INNER,
    MODELS,
    PATCH,
    WIDTH,
    chat_logits,
    sample,
    stored,
    write_vision_model,
)


@pytest.mark.parametrize(
    ("model", "others", "wanted"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL", "Qwen3.5-4B-Q8_0 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-3-4b-it-q4_0", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("A-2B-Q8_0", "mmproj-A-2B-Q8_0 mmproj-A-2B-f16 B-2B-Q8_0 mmproj-B-2B-f16", "mmproj-A-2B-f16"),
        ("A-2B-tuned-Q8_0", "A-2B.mmproj-f16 A-2B-tuned.mmproj-f16 B-Q8_0", "A-2B-tuned.mmproj-f16"),
        ("A-2B-Q8_0", "B-2B-Q8_0 mmproj-B-2B-f16", None),
        ("A-2B-Q8_0", "B-2B-Q8_0 mmproj-F16", None),
        ("A-2B-Q8_0", "", None),
    ],
)
def test_which_projector_is_a_models_own(model, others, wanted):
    files = [f"{name}.gguf" for name in (model, *others.split())]
    models = [file for file in files if "mmproj" not in file]
    assert projector_for(files[0], files, models) == (wanted and f"{wanted}.gguf")


def write_projector(path, folder, *, swapped=False, kind="idefics3"):
    """SmolVLM's, under the names that the `gguf` package gives its tensors."""
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, DEPTH)
    writer.add_clip_projector_type(kind)
    sizes = {"image_size": 32, "preproc_image_size": 64, "patch_size": PATCH, "projector_scale_factor": 2}
    sizes |= {
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "block_count": DEPTH,
        "head_count": HEADS,
    }
    for key, value in (
        sizes | {key: MODELS["smolvlm"][3][key] for key in ("image_mean", "image_std")}
    ).items():
        getattr(writer, f"add_vision_{key}")(value)
    for name, values in load_file(folder / "model.safetensors").items():
        if name.startswith(("model.vision_model.", "model.connector.")):
            name = names.get_name(name, (".weight", ".bias"))
            if swapped:
                name = re.sub(
                    "ffn_(up|down)", lambda match: "ffn_up" if match[1] == "down" else "ffn_down", name
                )
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("swapped", [False, True])
def test_a_named_projector_replaces_the_tower(vision_model, tmp_path, swapped):
    projector = write_projector(tmp_path / "p.gguf", vision_model("smolvlm"), swapped=swapped)
    (write_vision_model(tmp_path / "model", "smolvlm") / "preprocessor_config.json").unlink()
    with LLM(tmp_path / "model", **EXACT, mmproj=projector) as llm:
        assert abs(sample(chat_logits(llm)) - stored("smolvlm")[1]).max() < 3e-4


def test_a_projector_that_does_not_fit_is_refused_at_once(vision_model, tmp_path):
    folder = vision_model("smolvlm")
    for model, projector, message in [
        (vision_model("gemma3"), write_projector(tmp_path / "a.gguf", folder), "does not fit"),
        (folder, write_projector(tmp_path / "b.gguf", folder, kind="pixtral"), 'type "pixtral"'),
        (folder, write_gguf(tmp_path / "c.gguf"), "no projector for images"),
        (folder, folder / "config.json", "not a valid GGUF"),
        (folder, tmp_path / "d.gguf", "There is no file"),
    ]:
        with pytest.raises(CorewiseError, match=message):
            LLM(model, mmproj=projector)


def test_one_is_found_beside_a_gguf_or_by_ollamas_manifest(vision_model, tmp_path, monkeypatch):
    model = write_gguf(tmp_path / "tiny-F32.gguf")
    assert not ModelSource.open(model).checkpoint.has_tower
    projector = write_projector(tmp_path / "mmproj-F16.gguf", vision_model("smolvlm"))
    assert ModelSource.open(model).checkpoint.tower().config.text("model_type") == "idefics3"

    store, layers = tmp_path / "ollama", {"model": ("a1", model), "projector": ("b2", projector)}
    (manifests := store / "manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    (store / "blobs").mkdir()
    for digest, file in layers.values():
        shutil.copy(file, store / "blobs" / f"sha256-{digest}")
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, (digest, _) in layers.items()
    ]
    (manifests / "1b").write_text(json.dumps({"layers": listed}))
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert ModelSource.open("tiny:1b").checkpoint.tower().config.text("model_type") == "idefics3"


def write_convertible(folder, name):
    """With only such settings as a GGUF can hold."""
    changes = {"audio_config": {"audio_embed_dim": 16}} if name == "gemma4_unified" else {}
    if name == "gemma3":
        changes["text_config"] = MODELS[name][0]["text_config"] | {"sliding_window_pattern": 6}
    folder = write_vision_model(folder, name, **changes)
    if name.startswith("qwen"):
        preprocessor = {key: value for key, value in MODELS[name][3].items() if key != "size"}
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each model's folder, with `original`, `model.gguf` and its projector."""
    folders = {name: tmp_path_factory.mktemp("gguf") for name in MODELS}
    jobs = []
    for name, folder in folders.items():
        original = write_convertible(folder / "original", name)
        jobs += [original, folder / "model.gguf"], [original, folder / "mmproj.gguf", "--mmproj"]
    convert(jobs)
    return folders


@pytest.mark.reference
@pytest.mark.parametrize("name", MODELS)
def test_the_converters_files_give_their_originals_logits(converted, name):
    assert not [log.read_text() for log in converted[name].glob("*.log")]
    options = EXACT | {"max_image_tokens": 70 if name.startswith(("gemma4", "qwen")) else None}
    with (
        LLM(converted[name] / "model.gguf", **options) as llm,
        LLM(converted[name] / "original", **options) as own,
    ):
        tolerance = 1e-2 if name == "gemma3" else 3e-4  # the converter writes that projection in F16
        assert abs(chat_logits(llm) - chat_logits(own)).max() < tolerance
