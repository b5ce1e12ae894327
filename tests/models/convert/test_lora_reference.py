"""Adapters that peft itself makes and saves, and that llama.cpp's own script converts."""

import subprocess
import sys

import pytest

from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from support import adapters
from support.adapters import CASES, PROJECTIONS, TIED, Case, load_with_peft, torch_logits
from support.converter import convert
from support.families import write_variant
from support.stored_logits import TOKENS

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]

_SAVED = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
LIVE = CASES | {
    "tying kept": Case("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "tying kept in a saved module": Case("llama", _SAVED | {"ensure_weight_tying": True}, TIED),
    "both saved": Case("llama", _SAVED | {"modules_to_save": ["embed_tokens", "lm_head"]}, TIED),
    "all biases": Case("gpt2", {"target_modules": ["c_attn", "lm_head"], "bias": "all"}),
    **{
        variant: Case(variant, {"target_modules": "all-linear"})
        for variant in ("qwen3_5", "gemma3", "gemma4", "gpt_neox", "falcon-40b", "opt", "lfm2", "granite")
    },
}


def trained(folder, case):
    """Saves a base and an adapter whose trainable tensors are random. Returns peft's logits."""
    import peft
    import torch

    drop_head = (lambda tensors: tensors.pop("lm_head.weight", None)) if case.base == TIED else None
    model = load_with_peft(write_variant(folder / "base", case.variant, edit=drop_head, **case.base))
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**case.config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not any(tower in name for tower in ("vis", "audio", "projector")):
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return torch_logits(model)


def ours(model, lora):
    source = ModelSource.open(model, lora=lora)
    return NumpyReference(checked_tensors(source.checkpoint, source.graph).read, [TOKENS]).run(
        source.graph.logits
    )


@pytest.mark.parametrize("name", CASES)
def test_the_stored_logits_are_pefts(tmp_path, name):
    found = torch_logits(load_with_peft(*adapters.write_case(tmp_path, name)))
    assert abs(adapters.stored_part(found) - adapters.stored(name)).max() < 1e-4


@pytest.mark.parametrize("name", LIVE)
def test_what_peft_saves_gives_its_logits(tmp_path, name):
    wanted = trained(tmp_path, LIVE[name])
    assert abs(ours(tmp_path / "base", tmp_path / "adapter") - wanted).max() < 3e-4
    assert abs(ours(tmp_path / "base", None) - wanted).max() > 0.02


def test_what_llama_cpp_converts_gives_pefts_logits(tmp_path):
    from benchmarks.baseline import SOURCE

    wanted = trained(tmp_path, Case("llama", {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]}))
    base, lora = tmp_path / "base.gguf", tmp_path / "lora.gguf"
    convert([[tmp_path / "base", base]])
    script = SOURCE / "convert_lora_to_gguf.py"
    subprocess.run(
        [sys.executable, script, tmp_path / "adapter", "--base", tmp_path / "base", "--outfile", lora],
        check=True,
    )
    for model, adapter in ((base, lora), (tmp_path / "base", lora), (base, tmp_path / "adapter")):
        assert abs(ours(model, adapter) - wanted).max() < 3e-4
