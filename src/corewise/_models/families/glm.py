"""GLM-4 as transformers keeps it: interleaved RoPE on half a head. `glm4` also norms blocks' outputs."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama, phi3
from corewise._models.families.blocks import rms_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model = layer.model
    qkv = blocks.separate_qkv(f"{layer}.self_attn", model, bias=model.config.flag("attention_bias", True))
    out = blocks.o_proj(f"{layer}.self_attn.o_proj", model)
    return blocks.attention(x, qkv, out, layer, blocks.partly_rotary(model, interleaved=True))


def glm(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config), attention, phi3.mlp)


def glm4(config: PretrainedConfig) -> Tensor:
    model = DecoderConfig.read(config)
    return llama.stack(
        model,
        lambda x, layer: rms_norm(attention(x, layer), f"{layer}.post_self_attn_layernorm", model),
        lambda x, layer: rms_norm(phi3.mlp(x, layer), f"{layer}.post_mlp_layernorm", model),
    )


_DEFAULTS = sizes(vocab=151_552, context=131_072, hidden=4096, layers=40, heads=32)
_DEFAULTS |= {"intermediate_size": 13_696, "num_key_value_heads": 2, "head_dim": 128}
_DEFAULTS |= {"rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5}

GLM = Family(glm, _DEFAULTS)
GLM4 = Family(glm4, _DEFAULTS)
