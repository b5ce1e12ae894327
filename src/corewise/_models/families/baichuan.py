"""Baichuan 1 and 2: Llama with stacked QKV. The 13B models use ALiBi, and Baichuan 2 normalises its head.

Only their remote code says so, and the config does not, so the variants are told apart by their sizes.
"""

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import Tensor

_SECOND_VOCABULARY = 125_696
_USES_ALIBI = {4096: False, 5120: True}
"""By the hidden size of the 7B and of the 13B."""


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model = layer.model
    qkv = blocks.stacked_qkv(f"{layer}.self_attn.W_pack", model)
    positions = blocks.alibi(model) if model.config.flag("alibi", False) else blocks.rotary(model)
    return blocks.attention(x, qkv, blocks.o_proj(f"{layer}.self_attn.o_proj", model), layer, positions)


def forward(config: PretrainedConfig) -> Tensor:
    return llama.stack(
        DecoderConfig.read(config), attention, normalize_head=config.vocab_size == _SECOND_VOCABULARY
    )


def _prepare(config: ConfigReader) -> ConfigReader:
    """Sets `alibi`. At an unknown size, a config without `max_position_embeddings` is of the 13B's kind."""
    hidden_size = config.integer("hidden_size", 4096, high=2**31)
    alibi = _USES_ALIBI.get(hidden_size, "max_position_embeddings" not in config)
    return ConfigReader({"alibi": alibi, **config.members}, config.source)


BAICHUAN = Family(
    forward,
    {**llama.LLAMA.defaults, "vocab_size": 64_000, "max_position_embeddings": 4096},
    {"max_position_embeddings": "model_max_length"},
    _prepare,
)
