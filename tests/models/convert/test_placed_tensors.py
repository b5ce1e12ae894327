"""A layer's experts load whether they are stored one by one or fused into 3-D tensors."""

import re
from collections import defaultdict

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from support.families import VARIANTS, random_tensors, reference_logits, sample, stored, write_variant
from support.layouts import EXPERT_INNER, EXPERTS, HIDDEN

EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)\.weight")
ONE_BY_ONE = [
    name
    for name, config in VARIANTS.items()
    if "expert" in str(config) and any(map(EXPERT.match, random_tensors(config)))
]


def fuse(tensors):
    """As transformers 5 holds them, and saves them with `save_original_format=False`."""
    layers = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(EXPERT.fullmatch, list(tensors))):
        part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[2], match[2])
        layers[match[1]][part].append(tensors.pop(match[0]))
    for path, parts in layers.items():
        if "gate_proj" in parts:
            parts["gate_up_proj"] = np.concatenate([parts.pop("gate_proj"), parts.pop("up_proj")], axis=1)
        tensors |= {f"{path}.{part}": np.stack(matrices) for part, matrices in parts.items()}


def renamed(*pairs):
    def edit(tensors):
        fuse(tensors)
        for old, new in pairs:
            tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}

    return edit


def split_granite(tensors):
    for name in [name for name in tensors if name.endswith("moe.input_linear.weight")]:
        path = name.removesuffix(".input_linear.weight")
        stacks = *np.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{path}.output_linear.weight")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{path}.experts.{i}.{part}_proj.weight": each.copy() for i, each in enumerate(stack)}


GRANITE_5 = ("input_linear.weight", "experts.gate_up_proj"), ("output_linear.weight", "experts.down_proj")
LAYOUTS = {
    **{name: (name, fuse) for name in ONE_BY_ONE},
    "mixtral renamed": ("mixtral", renamed(("block_sparse_moe", "mlp"))),
    "granitemoe renamed": ("granitemoe", renamed(*GRANITE_5, ("router.layer", "router"))),
    "granitemoe split": ("granitemoe", split_granite),
}


@pytest.mark.parametrize(("name", "edit"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_other_layout_gives_the_same_logits(tmp_path, name, edit):
    assert abs(sample(reference_logits(write_variant(tmp_path, name, edit=edit))) - stored(name)).max() < 2e-4


def test_an_experts_bytes_are_read_alone_and_once(tmp_path, monkeypatch):
    model = ModelSource.open(write_variant(tmp_path, "qwen3_moe", edit=fuse))
    tensors, file, sizes = checked_tensors(model.checkpoint, model.graph), model.checkpoint.tensors(), []
    read, originals = file.read, random_tensors(VARIANTS["qwen3_moe"])
    monkeypatch.setattr(file, "read", lambda *where: sizes.append((values := read(*where)).size) or values)
    for part in ("3.gate", "3.up", "4.gate", "2.up", "2.down"):
        name = f"model.layers.1.mlp.experts.{part}_proj.weight"
        assert np.array_equal(tensors.read(name, slice(5, None)), originals[name][5:])
    assert sizes == [matrices * HIDDEN * EXPERT_INNER for matrices in (2, 2, 2, 1)]


def test_a_fused_tensor_with_more_experts_than_the_config_is_refused(tmp_path):
    def edit(tensors):
        fuse(tensors)
        name = "model.layers.0.mlp.experts.down_proj"
        tensors[name] = np.concatenate([tensors[name], tensors[name][:1]])

    with pytest.raises(
        CorewiseError, match=rf"down_proj. has the shape \[{EXPERTS + 1}, .* implies \[{EXPERTS}, "
    ):
        reference_logits(write_variant(tmp_path, "qwen3_moe", edit=edit))


def test_only_the_stated_mtp_layers_are_skipped(tmp_path):
    with pytest.raises(CorewiseError, match=r"no place for the tensor .model\.layers\.2\."):
        reference_logits(write_variant(tmp_path, "glm4_moe", num_nextn_predict_layers=0))
