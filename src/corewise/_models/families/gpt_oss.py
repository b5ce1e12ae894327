"""gpt-oss: attention sinks, a window in every other layer, and mixtures of clamped experts in one tensor."""

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import LinearWeights, MLPWeights, MoE, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", True)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    sinks = Weight(f"{path}.sinks", (model.num_heads,))
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model), sinks=sinks)


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    hidden, inner = layer.model.hidden_size, layer.model.intermediate_size
    count, top_k = blocks.expert_counts(layer.model)

    def stacks(name: str, inputs: int, outputs: int) -> tuple[Weight, Weight]:
        path = f"{layer}.mlp.experts.{name}"
        return Weight(path, (count, inputs, outputs)).transposed(), Weight(f"{path}_bias", (count, outputs))

    gate_up = stacks("gate_up_proj", hidden, 2 * inner)  # gates and values alternate
    gate, up = ([stack.rows(range(first, 2 * inner, 2)) for stack in gate_up] for first in (0, 1))
    parts = (gate, up, stacks("down_proj", inner, hidden))
    experts = (
        MLPWeights._make(LinearWeights(weight.at(i), bias.at(i)) for weight, bias in parts)
        for i in range(count)
    )
    scores = blocks.linear(x, blocks.linear_weights(f"{layer}.mlp.router", hidden, count, bias=True))
    limit = layer.model.config.number("swiglu_limit", 7.0, low=1e-3, high=1e9)
    return MoE(x, scores, tuple(experts), top_k, layer.model.activation, limit=limit, up_addend=1.0)


def forward(config: PretrainedConfig) -> Tensor:
    config.require("swiglu_alpha", 1.702, "another slope in the experts' activation")
    model = DecoderConfig.read(config, slides=lambda index: index % 2 == 0, activation="quick_gelu")
    return llama.stack(model, attention, moe)


def _with_default_yarn(config: ConfigReader) -> ConfigReader:
    if config.get("rope_parameters") or config.get("rope_scaling"):
        return config
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    return ConfigReader({**config.members, "rope_scaling": yarn}, config.source)


GPT_OSS = Family(
    forward,
    sizes(vocab=201_088, context=131_072, hidden=2880, layers=36, heads=64)
    | {"intermediate_size": 2880, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    | {"rope_theta": 150_000.0, "num_local_experts": 128, "num_experts_per_tok": 4},
    {"num_local_experts": "num_experts"},
    _with_default_yarn,
)
