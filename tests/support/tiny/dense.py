"""SmolLM3, Mistral 3, Olmo and Muse Glimmer. Their odd sizes are the same, so that they share kernels."""

from support.layouts import LLAMA, WINDOW

_TRAINED = "original_max_position_embeddings"
_PLAIN = {key: value for key, value in LLAMA.items() if key != "rope_theta"}
_ODD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 20}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}

_SMOLLM3 = LLAMA | {"model_type": "smollm3", "tie_word_embeddings": True}

_YARN = {"rope_type": "yarn", "factor": 16.0, _TRAINED: 32}
_TEMPERED = _YARN | {"rope_theta": 1000.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_WITH_GAIN = _TEMPERED | {"mscale_all_dim": 0.0, "max_position_embeddings": 512}
_MINISTRAL3 = _PLAIN | {"model_type": "ministral3", "rope_parameters": _TEMPERED}
_MISTRAL3 = {"model_type": "mistral3", "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16}}

_OLMO3 = _PLAIN | {"model_type": "olmo3", "sliding_window": WINDOW}
_OLMO3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": _YARN | {"rope_theta": 1000.0},
}

_PROJECTOR = {"out_hidden_size": 16, "projector_hidden_size": 16}
_GLIMMER = _PLAIN | {"model_type": "muse_glimmer_text", "sliding_window": WINDOW, "qk_scale_factor": 1.7}
_GLIMMER |= {"output_multiplier": 0.8, "final_logit_softcapping": 5.0}
_GLIMMER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}


def _glimmer(text):
    return {"model_type": "muse_glimmer", "text_config": text, "vision_config": _VISION} | _PROJECTOR


VARIANTS = {
    "smollm3": _SMOLLM3 | {"no_rope_layers": [0, 1]},
    "smollm3-sliding": _SMOLLM3
    | _ODD
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "ministral3": _MINISTRAL3 | _ODD | {"rope_parameters": _WITH_GAIN},
    "mistral3": _MISTRAL3 | {"text_config": _MINISTRAL3 | {"tie_word_embeddings": True}},
    "mistral3-small": _MISTRAL3 | {"text_config": LLAMA | {"model_type": "mistral", "sliding_window": None}},
    "olmo2": LLAMA | _ODD | {"model_type": "olmo2", "attention_bias": True},
    "olmo3": _OLMO3
    | {"num_hidden_layers": 4, "rope_theta": 500_000.0}
    | {"rope_scaling": _YARN | {"attention_factor": 1.2772588722239782}},
    "olmo3-tables": _OLMO3 | {"layer_types": list(_OLMO3_ROPES), "rope_parameters": _OLMO3_ROPES},
    "muse_glimmer": _glimmer(_GLIMMER),
    "muse_glimmer_text": _GLIMMER | _ODD | {"post_norm_eps": 0.1, "layer_rope_theta": [0, 1000.0]},
}


def _decoder(t, norms, *, prefix="model", head="lm_head", around=1.0):
    """What all of these have. Yields each attention module, its Q and K widths, and the hidden size."""
    config = t.config.get("text_config", t.config)
    hidden, inner, bias = config["hidden_size"], config["intermediate_size"], "attention_bias" in config
    q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    t.linear(f"{prefix}.embed_tokens", hidden, config["vocab_size"], gain=2.0)
    if not config.get("tie_word_embeddings"):
        t.linear(head, hidden, config["vocab_size"], gain=2.0)
    t.norms(f"{prefix}.norm", width=hidden)
    for layer in (f"{prefix}.layers.{index}" for index in range(config["num_hidden_layers"])):
        t.norms(*(f"{layer}.{name}_layernorm" for name in norms), width=hidden, around=around)
        for name, shape in {"q": (hidden, q), "k": (hidden, kv), "v": (hidden, kv), "o": (q, hidden)}.items():
            t.linear(f"{layer}.self_attn.{name}_proj", *shape, bias=bias)
        for name, shape in {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}.items():
            t.linear(f"{layer}.mlp.{name}_proj", *shape)
        yield f"{layer}.self_attn", q, kv, hidden


def llama(t, **names):
    list(_decoder(t, ("input", "post_attention"), **names))


def mistral3(t):
    llama(t, prefix="language_model.model", head="language_model.lm_head")
    t.norms("vision_tower.ln_pre", width=16)
    t.norms("multi_modal_projector.norm", width=16)


def olmo(t):
    for attention, q, kv, _ in _decoder(t, ("post_attention", "post_feedforward")):
        t.norms(f"{attention}.q_norm", width=q)
        t.norms(f"{attention}.k_norm", width=kv)


def muse_glimmer(t):
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    prefix = "model.language_model" if "text_config" in t.config else "model"
    for attention, q, _, hidden in _decoder(t, norms, prefix=prefix, around=0.0):
        t.linear(f"{attention}.gate_proj", hidden, q)
    if "vision_config" in t.config:
        t.linear("model.vision_projection", 16, hidden)


def as_multimodal(config, tensors):
    """Muse Glimmer's text model in the class that has a head in transformers."""
    return _glimmer(config), {
        name.replace("model.", "model.language_model."): t for name, t in tensors.items()
    }


LAYOUTS = {"smollm3": llama, "ministral3": llama, "mistral3": mistral3, "olmo2": olmo, "olmo3": olmo}
LAYOUTS |= {"muse_glimmer": muse_glimmer, "muse_glimmer_text": muse_glimmer}
MISTAKES = [
    *((name, {"sliding_window": WINDOW + 1}) for name in ("smollm3-sliding", "olmo3", "muse_glimmer_text")),
    ("smollm3", {"no_rope_layers": [1, 1]}),
    ("ministral3", {"rope_parameters": _WITH_GAIN | {"llama_4_scaling_beta": 0.11}}),
    ("olmo3", {"rope_scaling": None}),
    ("olmo3-tables", {"rope_parameters": _OLMO3_ROPES["full_attention"]}),
    ("muse_glimmer_text", {"layer_rope_theta": None}),
    ("muse_glimmer_text", {"post_norm_eps": 1e-5}),
]
CONVERTED = [
    ("smollm3", "smollm3"),
    ("smollm3", "smollm3", "--fuse-qkv"),
    ("ministral3", "mistral3", "--fuse-qkv"),
    ("mistral3", "mistral3"),
    ("mistral3-small", "mistral3"),
    ("olmo2", "olmo2", "--fuse-qkv"),
    ("olmo3", "olmo2"),
    ("olmo3-tables", "olmo2"),
    ("muse_glimmer", "muse-glimmer"),
    ("muse_glimmer", "muse-glimmer", "--fuse-qkv"),
]
ONE_RANK = []
