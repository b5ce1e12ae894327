"""Nemotron-H, Nano 2 and 3: each layer is one of Mamba-2, attention with no RoPE, an MLP, or experts."""

from dataclasses import replace
from functools import partial

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, experts, mamba2, mtp
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.families.decoder import MAX_HIDDEN_SIZE, MAX_LAYERS, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.families.llama import Block
from corewise._models.graph.ops import NormWeights, Tensor
from corewise._models.graph.views import Weight


def mamba(x: Tensor, layer: DecoderLayer) -> Tensor:
    layer.model.config.require("mamba_hidden_act", "silu", "another activation in Mamba-2 layers")
    return mamba2.mixer(x, f"{layer}.mixer", layer.model, "silu")


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.mixer", layer.model.config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    return blocks.attention(x, qkv, out, layer, blocks.NO_POSITIONS)


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    return _mlp(x, f"{layer}.mixer", layer.model)


def _mlp(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    bias = model.config.flag("mlp_bias", False)
    return blocks.mlp(x, f"{path}.up_proj", f"{path}.down_proj", model, bias=bias)


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    """Ungated experts and a shared one. In the larger models, the routed ones work in a narrower space."""
    model, config, path = layer.model, layer.model.config, f"{layer}.mixer"
    config.require("n_shared_experts", 1, "another number of shared experts in this family")
    config.require("mlp_bias", False, "biases in layers of experts in this family")
    wider = experts.with_inner(model, "moe_shared_expert_intermediate_size")
    shared = _mlp(x, f"{path}.shared_experts", wider)
    routed = partial(
        experts.routed,
        path=path,
        model=experts.with_inner(model),
        router=experts.grouped_router(model),
        names=experts.UNGATED,
        scores=experts.router_logits(x, f"{path}.gate", model),
        choice_bias=f"{path}.gate.e_score_correction_bias",
    )
    if "moe_latent_size" not in config:
        return routed(x, shared=shared)
    width = config.integer("moe_latent_size", high=MAX_HIDDEN_SIZE)
    latent = routed(linear(x, linear_weights(f"{path}.fc1_latent_proj", x.width, width)))
    return shared + linear(latent, linear_weights(f"{path}.fc2_latent_proj", width, x.width))


_LETTERS = {"M": mamba, "*": attention, "-": mlp, "E": moe}
_BLOCK_TYPES = {"linear_attention": mamba, "full_attention": attention, "mlp": mlp, "moe": moe}
_BLOCK_TYPES |= {"mamba": mamba, "attention": attention}


def _mixers(config: ConfigReader) -> list[Block]:
    """From a list of names or, in older configs, from a string with a letter for each layer."""
    is_listed = "layers_block_type" in config
    key, known = ("layers_block_type", _BLOCK_TYPES) if is_listed else ("hybrid_override_pattern", _LETTERS)
    kinds = config.get(key)
    if not isinstance(kinds, list if is_listed else str) or not 0 < len(kinds) <= MAX_LAYERS:
        raise config.invalid(key, f"a {'list' if is_listed else 'string'} of 1 to {MAX_LAYERS} layers")
    if not all(isinstance(kind, str) and kind in known for kind in kinds):
        raise config.unsupported(key, f"layers other than {', '.join(known)}")
    if not {mamba, attention} & {known[kind] for kind in kinds}:
        raise config.invalid(key, "a model with Mamba-2 or attention in some layer")
    return [known[kind] for kind in kinds]


def _read(config: PretrainedConfig, layers: int) -> DecoderConfig:
    config.require("block_configs", None, "layers that differ from each other")
    activation = config.choice("mlp_hidden_act", ("relu2", "relu", "silu", "gelu"))
    counted = {**config.members, "num_hidden_layers": layers, "layer_types": None}
    return DecoderConfig.read(replace(config, members=counted), activation=activation)


def forward(config: PretrainedConfig) -> Tensor:
    mixers = _mixers(config)
    return mamba2.stack(_read(config, len(mixers)), lambda x, layer: mixers[layer.index](x, layer))


def mtp_head(config: PretrainedConfig, logits: Tensor) -> mtp.MtpHead:
    """A layer of attention and one of experts. The last norm is RMSNorm, though llama.cpp has LayerNorm."""
    model, feed_forward = _read(config, layers=2), moe if moe in _mixers(config) else mlp
    first, second = model.layers("mtp.layers")
    return mtp.head(
        logits,
        mtp.MtpNames("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm").under("mtp.layers"),
        lambda path: NormWeights(Weight(f"{path}.weight", (model.hidden_size,)), model.norm_eps),
        lambda x: mamba2.decoder_layer(mamba2.decoder_layer(x, first, attention), second, feed_forward),
    )


NEMOTRON_H = Family(
    forward,
    sizes(vocab=131_072, context=4096, hidden=4096, layers=4, heads=32)
    | {"hybrid_override_pattern": "ME*-", "num_key_value_heads": 8, "head_dim": 128}
    | {"intermediate_size": 21_504, "mlp_hidden_act": "relu2"}
    | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_conv": 4}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
    {
        "rms_norm_eps": "layer_norm_epsilon",
        "head_dim": "attention_head_dim",
        "layers_block_type": "layer_types",
        "num_local_experts": "n_routed_experts",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
        "time_step_limit": "mamba_dt_limit",
    },
    prefixes=mamba2.PREFIXES,
    unused=r"^mtp\.",
    mtp=mtp_head,
)
