"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow past the trained context.

`mistral3` puts a vision tower beside such a text model or, in Mistral Small 3.1 and 3.2, a plain Mistral.
"""

from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.rope import MAX_POSITIONS
from corewise._checks import ConfigReader
from corewise._models.families import blocks, llama, mistral
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import Tensor
from corewise._models.graph.ops.tempered_attention import QueryScale

_BETA, _TRAINED = "llama_4_scaling_beta", "original_max_position_embeddings"
_DEFAULT_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _TRAINED: 16_384}
_DEFAULT_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}


def ministral3(config: PretrainedConfig) -> Tensor:
    model, scale = DecoderConfig.read(config, slides=lambda index: True), _query_scale(config)
    rope = blocks.rotary(model)

    def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
        qkv = blocks.separate_qkv(f"{layer}.self_attn", model)
        out = blocks.o_proj(f"{layer}.self_attn.o_proj", model)
        return blocks.attention(x, qkv, out, layer, rope, query_scale=scale)

    return llama.stack(model, attention)


def _query_scale(config: PretrainedConfig) -> QueryScale | None:
    if not (beta := config.number(_BETA, 0.0, low=0, high=1e3)):
        return None
    return QueryScale(beta, config.integer(_TRAINED, low=2, high=MAX_POSITIONS))


def _with_plain_rope(config: ConfigReader) -> ConfigReader:
    """Moves the query scale's settings out of RoPE's table."""
    key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    rope = dict(config.table(key) if key in config or "rope_theta" in config else _DEFAULT_ROPE)
    rope.pop("max_position_embeddings", None)
    query_scale = {_BETA: rope.pop(_BETA, None), _TRAINED: config.get(_TRAINED, rope.get(_TRAINED))}
    return ConfigReader({**config.members, **query_scale, key: rope}, config.source)


MINISTRAL3 = Family(
    ministral3,
    {**mistral.MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "head_dim": 128}
    | {"vocab_size": 131_072, "max_position_embeddings": 262_144, "num_hidden_layers": 34},
    prepare=_with_plain_rope,
)
_TEXT_MODELS = {"mistral": mistral.MISTRAL, "ministral3": MINISTRAL3}


def _text_model(config: ConfigReader) -> Family:
    return _TEXT_MODELS[config.choice("model_type", _TEXT_MODELS, "mistral")]


def _text_part(config: ConfigReader) -> ConfigReader:
    """transformers saves `tie_word_embeddings: true` even round an untied text model, which then decides."""
    text, key = config.section("text_config"), "tie_word_embeddings"
    tied = config.flag(key, True) and text.flag(key, key in config)
    return _text_model(text).standardize(ConfigReader({**text.members, key: tied}, text.source))


MISTRAL3 = Family(
    lambda config: _text_model(config).forward(config),
    {},
    prepare=_text_part,
    prefixes=(("", "language_model."), ("model.", "model.language_model."), ("model.", "language_model.")),
    unused=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
)
