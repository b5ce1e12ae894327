"""Each family's tiny model, converted as llama.cpp would, against its safetensors original."""

import gguf
import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints.gguf.architectures import ARCHITECTURES
from corewise._checkpoints.gguf.header import read_header
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from support.families import VARIANTS, WINDOW, random_tensors, write_checkpoint
from support.gguf_cases import CASES, converted, quantize, write_case
from support.gguf_files import write_file
from support.layouts import (
    EXPERTS,
    HEADS,
    HIDDEN,
)
from support.models import random_tokens
from support.tiny import CONVERTED


def logits(name):
    model = ModelSource.open(name)
    tensors = checked_tensors(model.checkpoint, model.graph)
    return NumpyReference(tensors.read, [random_tokens(2 * WINDOW)]).run(model.graph.logits)


def test_every_architecture_has_a_case():
    laid_out_here = {architecture for architecture, *_ in CASES.values()}
    assert laid_out_here | {architecture for _, architecture, *_ in CONVERTED} == set(ARCHITECTURES)


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_the_originals(tmp_path, case):
    *_, variant, changes = CASES[case]
    config = VARIANTS[variant] | changes
    original = write_checkpoint(tmp_path / "original", config, random_tensors(config))
    np.testing.assert_allclose(logits(write_case(tmp_path / "a.gguf", case)), logits(original), atol=1e-4)


@pytest.mark.parametrize("case", ["mixtral", "gpt-oss", "baichuan", "gpt2", "falcon-40b"])
def test_blocks_are_rearranged_as_floats_are(tmp_path, case):
    def round_trip(tensors):
        quantize(tensors)
        for name, stored in tensors.items():
            if isinstance(stored, tuple):
                tensors[name] = gguf.dequantize(stored[0], gguf.GGMLQuantizationType.Q8_0)

    blocks, floats = (
        ModelSource.open(write_case(tmp_path / f"{edit.__name__}.gguf", case, edit=edit)).checkpoint.tensors()
        for edit in (quantize, round_trip)
    )
    for name, view in floats.items():
        rows = slice(1, 3) if len(view.shape) == 3 else slice(None)
        np.testing.assert_array_equal(blocks.read(name, rows).astype(np.float32), floats.read(name)[rows])
        assert blocks[name].shape == floats.read(name).shape


@pytest.mark.parametrize(
    ("case", "name", "rows", "share"),
    [
        ("qwen3moe", "model.layers.1.mlp.experts.4.up_proj.weight", slice(None), 1),
        ("gpt-oss", "model.layers.1.mlp.experts.gate_up_proj", slice(4, 5), 2),
    ],
)
def test_one_expert_costs_only_its_own_bytes(tmp_path, monkeypatch, case, name, rows, share):
    path = write_case(tmp_path / "a.gguf", case)
    tensors, stack = (
        ModelSource.open(path).checkpoint.tensors(),
        read_header([path]).tensors["blk.1.ffn_up_exps.weight"],
    )
    read, arrays = type(stack.file).read, []
    monkeypatch.setattr(type(stack.file), "read", lambda *args: arrays.append(read(*args)) or arrays[-1])
    tensors.read(name, rows)
    assert sum(array.nbytes for array in arrays) == share * stack.nbytes // EXPERTS


@pytest.mark.parametrize(("layers", "scalar"), [(26, 32), (46, HIDDEN // HEADS)])
def test_gemma_27b_scales_its_scores_by_the_hidden_size(tmp_path, layers, scalar):
    metadata = {".block_count": layers, ".attention.key_length": 32}
    config = ModelSource.open(write_case(tmp_path / "a.gguf", "gemma2", **metadata)).checkpoint.config
    assert config.get("query_pre_attn_scalar") == scalar


@pytest.mark.parametrize(("layers", "alibi"), [(32, False), (40, True)])
def test_baichuan_13b_has_alibi(tmp_path, layers, alibi):
    model = ModelSource.open(write_case(tmp_path / "a.gguf", "baichuan", **{".block_count": layers}))
    assert model.checkpoint.config.get("alibi") is alibi


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("gpt-oss", lambda t: quantize(t, pattern="gate_exps"), "in different types or shapes"),
        ("gpt-oss", lambda t: t.pop("blk.0.ffn_up_exps.weight"), "implies 64 rows"),
        ("mixtral", lambda t: t.update({"blk.0.ffn_up_exps.weight": np.ones(6, "f4")}), "no stack of its 6"),
        ("qwen2", lambda t: t.update({"cls.output.weight": np.ones(6, "f4")}), 'tensor "cls.output.weight"'),
        ("qwen2", lambda t: t.update({"output_norm.weight": (np.ones(68, "u1"), "Q8_0")}), "only matrices"),
        ("qwen2", lambda t: t.pop("token_embd.weight"), "not a whole model"),
        ("qwen2", lambda t: t.pop("blk.1.attn_q.bias"), "lacks the tensor"),
        ("factors", lambda t: t["rope_freqs.weight"].fill(0), r"factors\[0\] must be"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, case, edit, message):
    with pytest.raises(CorewiseError, match=message):
        logits(write_case(tmp_path / "a.gguf", case, edit=edit))


@pytest.mark.parametrize("case", CASES)
def test_odd_metadata_and_shapes_load_or_are_refused(tmp_path, case):
    architecture, metadata, variant, changes = CASES[case]
    config, rng = VARIANTS[variant] | changes, np.random.default_rng(0)
    tensors = converted(architecture, metadata, config, random_tensors(config))
    odd = [None, 0, 1, 3, -1, 2**31 - 1, 0.5, float("nan"), True, "text", [1, 2], ["a"]]

    def loads(odd_metadata, odd_tensors):
        path = write_file(tmp_path / "a.gguf", architecture, metadata | odd_metadata, tensors | odd_tensors)
        try:
            model = ModelSource.open(path)
            checked_tensors(model.checkpoint, model.graph)
        except CorewiseError:
            return False
        return True

    assert loads({}, {})
    loaded = [key for key in metadata if loads({key: odd[rng.integers(len(odd))]}, {})]
    assert len(loaded) < len(metadata)
    for shape in [(1,), (EXPERTS, 1), (EXPERTS, 2, 1, 3)]:
        assert not loads({}, {str(rng.choice(list(tensors))): np.ones(shape, "f4")})
