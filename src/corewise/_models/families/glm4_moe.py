"""GLM-4.5, 4.5-Air, 4.6 and 4.7: RoPE over half of each head, and DeepSeek V3's mixture of experts."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, experts, llama, mtp
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import NormWeights, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path = layer.model, f"{layer}.self_attn"
    qkv = blocks.separate_qkv(path, model, bias=model.config.flag("attention_bias", False))
    out, positions = blocks.o_proj(f"{path}.o_proj", model), blocks.partly_rotary(model)
    if not model.config.flag("use_qk_norm", False):
        return blocks.attention(x, qkv, out, layer, positions)
    q, k = (NormWeights(Weight(f"{path}.{of}_norm.weight", (model.head_dim,)), model.norm_eps) for of in "qk")
    return blocks.attention(x, qkv, out, layer, positions, query_norm=q, key_norm=k)


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    return llama.mlp(x, layer) if experts.is_leading_dense(layer) else experts.deepseek(x, layer)


def forward(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config), attention, mlp)


def mtp_head(config: PretrainedConfig, logits: Tensor, attention: llama.Block = attention) -> mtp.MtpHead:
    """It is stored as one more layer after the last."""
    model = DecoderConfig.read(config)
    layer = replace(model.layers("")[-1], path=f"model.layers.{len(model.windows)}")

    def decoder_layer(x: Tensor) -> Tensor:
        x = x + attention(blocks.rms_norm(x, f"{layer}.input_layernorm", model), layer)
        return x + experts.deepseek(blocks.rms_norm(x, f"{layer}.post_attention_layernorm", model), layer)

    def norm_weights(path: str) -> NormWeights:
        return NormWeights(Weight(f"{path}.weight", (model.hidden_size,)), model.norm_eps)

    return mtp.head(logits, mtp.DEEPSEEK_NAMES.under(layer.path), norm_weights, decoder_layer)


GLM4_MOE = Family(
    forward,
    sizes(vocab=151_552, context=131_072, hidden=4096, layers=46, heads=96)
    | {"intermediate_size": 10_944, "num_key_value_heads": 8, "partial_rotary_factor": 0.5}
    | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "topk_group": 1}
    | {
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
    {"num_local_experts": "n_routed_experts", "num_nextn_predict_layers": "num_mtp_layers"},
    mtp=mtp_head,
)
