"""A LoRA adapter as PEFT saves it: adapter_config.json, and tensors that are named after their modules."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

from corewise import _checks as check
from corewise._checkpoints.adapter import Adapter, LazyTensor, low_rank_product
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.source import Download, Source
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError
from corewise._files import read_json

CONFIG = "adapter_config.json"

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_PART = re.compile(r"(.+)\.(lora_[AB](?=\.weight$)|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
_MAX_ALPHA = 1e9

_UNSUPPORTED = (
    *("alora_invocation_tokens", "invocation_string", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices"),
)
_VARIANT = re.compile(r"use_\w+|\w+_config")
"""How PEFT names the switch of each variant of LoRA. Those that are not known here are refused."""
_KNOWN_VARIANTS = (
    *("use_rslora", "use_dora"),
    # These only shape the training, or are judged by `init_lora_weights`.
    *("runtime_config", "megatron_config", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, subtract the adapter's first value from the base model."""


def read_peft(name: str, source: Source) -> Adapter:
    source.fetch([CONFIG])
    config = ConfigReader(read_json(source.folder / CONFIG), f"{name.rstrip('/')}/{CONFIG}")
    _refuse_variants(config)
    scale_of = _scales(config)
    if (file := next(filter(source.has, _WEIGHTS), None)) is None:
        raise CorewiseError(f"{name} has neither {' nor '.join(_WEIGHTS)}. Fetch its weights.")
    tensors = Download(source, [file], lambda paths: Shards(name, paths))()
    adapter = Adapter(name, [source.folder / file], fingerprint=f"{source.identify([file])} {config.members}")
    modules: defaultdict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for stored in tensors:
        own = stored.removeprefix(_PREFIX)
        if part := _PART.fullmatch(own):
            modules[part[1]][part[2]] = LazyTensor.of(tensors, stored)
        else:
            target = own.replace(".base_layer.", ".")
            adapter.replacements[target] = LazyTensor.of(tensors, stored)
            adapter.shared |= {target} - {own}  # `modules_to_save` makes a copy, and LoRA only wraps
    for module, parts in modules.items():
        kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
        expected = {f"{kind}_A", f"{kind}_B", *["lora_magnitude_vector"] * config.flag("use_dora", False)}
        if parts.keys() != expected:
            raise tensors.inconsistent(f"{quote(module)} has {sorted(parts)}, and needs {sorted(expected)}")
        a, b = parts[f"{kind}_A"], parts[f"{kind}_B"]
        if len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
            raise tensors.inconsistent(
                f"the factors of {quote(module)}, {list(b.shape)} and {list(a.shape)}, have no common rank"
            )
        factors = (b, a) if kind == "lora" else (a.transposed(), b.transposed())
        adapter.deltas[f"{module}.weight"] = low_rank_product(*factors, scale_of(module, a.shape[0]))
        if magnitude := parts.get("lora_magnitude_vector"):
            adapter.magnitudes[f"{module}.weight"] = magnitude
    return adapter


def _refuse_variants(config: ConfigReader) -> None:
    refused = [
        key
        for key, value in config.members.items()
        if value and (key in _UNSUPPORTED or (_VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS))
    ]
    refused += ["peft_type"] * (config.text("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITS)
    if refused:
        raise CorewiseError(
            f"{config.source} sets {quote(refused[-1])} to {quote(config.get(refused[-1]))}, and corewise "
            "applies only LoRA, rsLoRA and DoRA. Merge it with PEFT's merge_and_unload, and run the result."
        )


def _scales(config: ConfigReader) -> Callable[[str, int], float]:
    """A function of a module's name and rank. The factors' shapes give that, whatever `rank_pattern` says."""
    default = config.number("lora_alpha", 8, low=-_MAX_ALPHA, high=_MAX_ALPHA)
    is_stabilized = config.flag("use_rslora", False)
    try:
        patterns = {
            re.compile(rf"(.*\.)?({key})"): check.number(
                f"{config.source}: each of alpha_pattern", alpha, -_MAX_ALPHA, _MAX_ALPHA
            )
            for key, alpha in config.table("alpha_pattern").items()
        }
    except (re.error, OverflowError, RecursionError):
        raise config.invalid("alpha_pattern", "a table whose keys are regular expressions") from None

    def scale(module: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in patterns.items() if pattern.fullmatch(module)), default)
        return alpha / (math.sqrt(rank) if is_stabilized else rank)

    return scale
