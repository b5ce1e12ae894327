"""The names under which checkpoints may keep their tensors."""

import numpy as np
import pytest

from corewise import CorewiseError
from support.families import reference_logits, write_variant


def renaming(old, new):
    def edit(tensors):
        for name in [name for name in tensors if name.startswith(old)]:
            tensors[new + name.removeprefix(old)] = tensors.pop(name)

    return edit


def adding(name, like, factor=1):
    return lambda tensors: tensors.update({name: tensors[like] * factor})


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt2", renaming("", "transformer.")),
        ("bloom", renaming("", "transformer.")),
        ("llama", renaming("model.", "")),
        ("opt-350m", renaming("decoder.", "model.decoder.")),
        ("gpt_neox", renaming("embed_out.", "lm_head.")),
        ("gemma3", renaming("language_model.model.", "model.language_model.")),
        ("gemma3", renaming("vision_tower.", "model.vision_tower.")),
        ("gemma3", adding("language_model.lm_head.weight", "language_model.model.embed_tokens.weight")),
        ("gemma", renaming("model.embed_tokens.", "lm_head.")),
    ],
)
def test_other_names_give_the_same_model(variant, tmp_path, name, edit):
    renamed = write_variant(tmp_path, name, edit=edit)
    assert np.array_equal(reference_logits(renamed), reference_logits(variant(name)))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("gpt2", lambda tensors: tensors.pop("h.1.attn.c_attn.bias"), r"lacks .*h\.1\.attn\.c_attn\.bias"),
        ("gpt2", adding("transformer.ln_f.bias", "ln_f.bias"), r"no place for .*ln_f\.bias"),
        ("gpt2", adding("h.2.attn.c_attn.bias", "h.1.attn.c_attn.bias"), "no place for"),
        ("gpt2", adding("lm_head.weight", "wte.weight", 2), "ties lm_head.weight to wte.weight"),
        ("gpt2", adding("lm_head.weight", "wpe.weight"), "ties lm_head.weight to wte.weight"),
        ("llama", adding("model.layers.0.self_attn.o_proj.bias", "model.norm.weight"), "no place for"),
        ("llama", adding("vision_tower.norm.weight", "model.norm.weight"), "no place for"),
        ("mixtral", renaming("model.layers.1.block_sparse_moe.experts.5", "spare"), "lacks .* and 2 more"),
    ],
)
def test_missing_and_unexplained_tensors(tmp_path, name, edit, message):
    with pytest.raises(CorewiseError, match=message):
        reference_logits(write_variant(tmp_path, name, edit=edit))
