"""Random LoRA adapters for the tiny models. Run this module, with peft, to store its logits again."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from support.families import VARIANTS, random_tensors, sample, write_variant
from support.gguf_files import in_pairs, write_file
from support.stored_logits import TOKENS

STORED = Path(__file__).with_name("lora_logits.npz")
PREFIX = "base_model.model."
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
TIED = {"tie_word_embeddings": True}


class Case(NamedTuple):
    variant: str
    config: dict
    """The members of adapter_config.json."""
    base: dict = {}  # noqa: RUF012
    """Changes to the variant's config."""


def _lora(*targets, **more):
    return {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": list(targets), **more}


CASES = {
    "plain": Case("llama", _lora(*PROJECTIONS)),
    "patterns": Case(
        "llama",
        _lora(
            *PROJECTIONS,
            use_rslora=True,
            rank_pattern={"v_proj": 7, "layers.1.mlp.up_proj": 1},
            alpha_pattern={r"layers\.0\..*_proj": 2, "q_proj": 9, "proj": 100},
        ),
    ),
    "dora": Case("llama", _lora(*PROJECTIONS, "embed_tokens", use_dora=True)),
    "tied embedding": Case("llama", _lora("embed_tokens", "q_proj"), TIED),
    "tied head": Case("llama", _lora("lm_head"), TIED),
    "saved modules": Case(
        "llama", _lora("v_proj", modules_to_save=["embed_tokens", "input_layernorm"]), TIED
    ),
    "biases": Case("qwen2", _lora("q_proj", "k_proj", bias="lora_only")),
    "fused": Case("phi3", _lora("qkv_proj", "gate_up_proj")),
    "conv1d": Case("gpt2", _lora("c_attn", "c_proj", "c_fc", "wpe", fan_in_fan_out=True)),
    "conv1d dora": Case("gpt2", _lora("c_attn", "c_proj", fan_in_fan_out=True, use_dora=True)),
    "scaled embedding": Case("gemma3_text", _lora("embed_tokens", "o_proj", modules_to_save=["q_norm"])),
}
_TABLES = ("embed_tokens", "wpe")


def write_base(folder, name):
    case = CASES[name]
    drop_head = (lambda tensors: tensors.pop("lm_head.weight", None)) if case.base == TIED else None
    return write_variant(folder, case.variant, edit=drop_head, **case.base)


def random_adapter(base, config, seed=0):
    """The tensors that peft would save for a model with the tensors `base`."""
    random, tensors = np.random.RandomState(seed), {}

    def matching(module, patterns):
        return [each for each in patterns if re.fullmatch(rf"(.*\.)?{each}", module)]

    for name, weight in base.items():
        module = name.removesuffix(".weight")
        if matching(module, config.get("modules_to_save", ())):
            tensors[name] = weight * random.uniform(0.5, 1.5, weight.shape)
        if not matching(module, config["target_modules"]):
            continue
        ranks = config.get("rank_pattern", {})
        rank = next((ranks[key] for key in matching(module, ranks)), config["r"])
        is_table = module.endswith(_TABLES)
        matrix = weight.T if is_table or config.get("fan_in_fan_out") else weight
        a, b = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        tensors[f"{module}.{a}"] = random.standard_normal((rank, matrix.shape[1])) * matrix.std()
        tensors[f"{module}.{b}"] = random.standard_normal((matrix.shape[0], rank)) * 0.1
        if config.get("use_dora"):
            norms = np.linalg.norm(matrix, axis=1)
            tensors[f"{module}.lora_magnitude_vector"] = norms * random.uniform(0.7, 1.3, len(norms))
        if config.get("bias") == "lora_only":
            tensors[f"{module}.base_layer.bias"] = random.standard_normal(len(matrix)) * 0.5
    return {PREFIX + name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_adapter(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


def write_case(folder, name):
    """Returns the folders of the base and of the adapter."""
    case = CASES[name]
    base = random_tensors(VARIANTS[case.variant])
    base.setdefault("lm_head.weight", base.get("model.embed_tokens.weight"))
    if case.variant == "gpt2":  # which is published without the prefix of its modules
        base = {f"transformer.{key.removeprefix('transformer.')}": value for key, value in base.items()}
    tensors = random_adapter(base, case.config)
    return write_base(folder / "base", name), write_adapter(folder / "adapter", case.config, tensors)


def write_gguf_adapter(
    path, tensors, alpha, heads, kv_heads, store=lambda values: values, architecture="llama"
):
    """A Llama's, as llama.cpp's converter writes it."""
    stems = {"embed_tokens": "token_embd", "lm_head": "output", "o_proj": "attn_output"}
    stems |= {f"{name}_proj": f"attn_{name}" for name in "qkv"}
    stems |= {f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
    converted = {}
    for name, values in tensors.items():
        module, letter = re.search(r"(\w+)\.lora_(?:embedding_)?([AB])", name).groups()
        if letter == "B" and module in ("q_proj", "k_proj"):
            values = in_pairs(values, heads if module == "q_proj" else kv_heads)
        if (module, letter) == ("embed_tokens", "A"):
            values = values.T
        block = "".join(f"blk.{layer}." for layer in re.findall(r"layers\.(\d+)", name))
        converted[f"{block}{stems[module]}.weight.lora_{letter.lower()}"] = store(
            np.ascontiguousarray(values)
        )
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    write_file(path, architecture, metadata, converted)
    return path


def load_with_peft(base, adapter=None):
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_multimodal = "text_config" in (base / "config.json").read_text()
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = auto.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def torch_logits(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0].numpy()


def stored_part(logits):
    return sample(logits)[-4:]


@cache
def stored(name):
    with np.load(STORED) as arrays:
        return arrays[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        models = {name: load_with_peft(*write_case(Path(root, name), name)) for name in CASES}
    np.savez(STORED, **{name: stored_part(torch_logits(model)) for name, model in models.items()})
