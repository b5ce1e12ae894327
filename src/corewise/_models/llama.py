"""Llama 1 to 3, and the models that share its architecture, such as SmolLM and TinyLlama."""

from corewise._checkpoints import Config
from corewise._graph.ops import Embed, Linear, Tensor
from corewise._models.blocks import attention, gated_mlp, rms_norm, vocabulary


def forward(config: Config) -> Tensor:
    embedding, head = vocabulary("model.embed_tokens", "lm_head", config)
    x: Tensor = Embed(embedding)  # [tokens, hidden]
    for index in range(config.num_layers):
        layer = f"model.layers.{index}"
        x = x + attention(rms_norm(x, f"{layer}.input_layernorm", config), f"{layer}.self_attn", config)
        x = x + gated_mlp(rms_norm(x, f"{layer}.post_attention_layernorm", config), f"{layer}.mlp", config)
    return Linear(rms_norm(x, "model.norm", config), head)  # [tokens, vocabulary]
