"""A tiny random model of each family that takes images, against what is stored from transformers."""

import json

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.llm import model_of
from corewise._engine.api.loading import ModelSource
from corewise._engine.config import EngineConfig
from corewise._models.graph.batch import TokenGrid
from support.models import kl_divergence
from support.tiny.vision import MROPE
from support.vision import CHAT, EXACT, MODELS, chat_logits, sample, stored, write_vision_model


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_logits_are_those_of_transformers(vision_model, name):
    ids, logits = stored(name)
    with LLM(vision_model(name), **EXACT) as llm:
        prompt = model_of(llm).prompts.chat(CHAT, None, llm.max_context)
        assert abs(sample(chat_logits(llm)) - logits).max() < 3e-4
    for image in prompt.images:  # Gemma's have another id, which nothing reads
        ids[image.start : image.stop] = prompt.tokens[image.start : image.stop]
    assert prompt.tokens == ids


def _with_text(name, **changes):
    return {"text_config": MODELS[name][0]["text_config"] | changes}


def _without_deepstack(tensors):
    for part in ("weight", "bias"):
        tensors[f"model.visual.deepstack_merger_list.1.linear_fc2.{part}"] *= 0


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("qwen3_vl", _with_text("qwen3_vl", rope_scaling=MROPE | {"mrope_section": [4, 3, 1]})),
        ("qwen3_vl", {"edit": _without_deepstack}),
        ("gemma4-31b", _with_text("gemma4-31b", use_bidirectional_attention=None)),
    ],
)
def test_the_stored_logits_would_expose_a_mistake(tmp_path, name, mistake):
    with LLM(write_vision_model(tmp_path, name, **mistake), **EXACT) as llm:
        assert abs(sample(chat_logits(llm)) - stored(name)[1]).max() > 1e-2


def test_the_default_formats_stay_close(vision_model):
    with LLM(vision_model("smolvlm"), weights="int8", max_context=320) as llm:
        assert 0 < kl_divergence(stored("smolvlm")[1], sample(chat_logits(llm))) < 0.02


def tower_of(folder, **options):
    return ModelSource.open(folder).with_vision(EngineConfig(folder, **options)).vision.source.tower


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4-e2b"])
@pytest.mark.parametrize("limit", [None, 17, 40])
def test_no_shape_passes_the_limit_on_tokens(vision_model, name, limit):
    tower = tower_of(vision_model(name), max_image_tokens=limit)
    sides = (1, 2, 7, 31, 33, 100, 641, 4000, 65_535)
    for size in ((width, height) for width in sides for height in sides):
        grids = [piece for piece in tower.layout(*size) if isinstance(piece, TokenGrid)]
        assert all(min(grid) > 0 and grid.tokens <= tower.most_tokens for grid in grids), size
        assert sum(grid.tokens for grid in grids) <= (limit or 80), size


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "pan and scan"),
        ("smolvlm", {"max_image_size": {"longest_edge": 48}}, "tiles of another size"),
        ("qwen3_vl", {"image_std": [0, 1, 1]}, "image_std"),
    ],
)
def test_a_preprocessing_that_would_not_be_followed_is_refused(tmp_path, name, changes, message):
    write_vision_model(tmp_path, name)
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": MODELS[name][3] | changes})
    )
    with pytest.raises(CorewiseError, match=message):
        tower_of(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda tensors: tensors.pop("model.vision_model.post_layernorm.bias"),
            "lacks .*post_layernorm.bias",
        ),
        (lambda tensors: tensors.update({"model.connector.gate": np.ones(3, "f4")}), "no place for .*gate"),
        (lambda tensors: tensors["model.vision_model.post_layernorm.bias"].fill(np.nan), "NaN"),
    ],
)
def test_a_damaged_tower_spoils_only_images(tmp_path, edit, message):
    with LLM(write_vision_model(tmp_path, "smolvlm", edit=edit), **EXACT) as llm:
        with pytest.raises(CorewiseError, match=message):
            llm.chat(CHAT)
        assert llm.chat([{"role": "user", "content": "Hi"}], max_tokens=2).token_ids
