"""Tiny random models that take images, with their tensors named as they are published.

`python -m support.vision_oracle` stores transformers' token ids and logits for `CHAT`.
"""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from corewise._engine.api.llm import model_of
from corewise._engine.api.streams import Stream
from support.families import VARIANTS, random_tensors, write_checkpoint
from support.layouts import HIDDEN, RandomTensors
from support.tokenizer import VOCAB_SIZE, add_tokens

STORED = Path(__file__).with_name("vision_logits.npz")
WIDTH, INNER, HEADS, DEPTH, PATCH = 48, 80, 2, 2, 4
EXACT = {"weights": "fp32", "kv": "fp32", "max_context": 320}

TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    "<end_of_utterance>",
]
"""Tiles in a second row have no tokens of their own, as in the first SmolVLM."""
IDS = {token: id for id, token in enumerate(TOKENS, VOCAB_SIZE)}


def template(image):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
        "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'image' %}"
        + image
        + "{% else %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def picture(seed, size=(53, 37), format="PNG"):
    colours = np.random.RandomState(seed).randint(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR).save(file := io.BytesIO(), format)
    return file.getvalue()


def user(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


CHAT = [
    user(picture(0), "What is this?"),
    {"role": "assistant", "content": "The world."},
    user("And ", picture(1, (30, 101)), " is it the same?"),
]

_SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "patch_size": PATCH}
_LAYERS = _SIZES | {"num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
_QWEN = _SIZES | {
    "depth": DEPTH,
    "num_heads": HEADS,
    "out_hidden_size": HIDDEN,
    "num_position_embeddings": 49,
}
_GEMMA4 = _LAYERS | {"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS, "position_embedding_size": 256}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_QWEN_PIXELS = _COLOURS | {"size": {"shortest_edge": 1024, "longest_edge": 2600}, "patch_size": PATCH}
_GEMMA4_PIXELS = {"patch_size": PATCH, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3}
_QWEN_IDS = {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]}
_GEMMA4_IDS = {"image_token_id": IDS["<|image|>"]}


def _siglip(t, prefix):
    patches = (t.config["vision_config"]["image_size"] // PATCH) ** 2
    t.normal(f"{prefix}.embeddings.patch_embedding.weight", WIDTH, 3, PATCH, PATCH, deviation=0.2)
    t.normal(f"{prefix}.embeddings.patch_embedding.bias", WIDTH)
    t.normal(f"{prefix}.embeddings.position_embedding.weight", patches, WIDTH)
    t.norms(f"{prefix}.post_layernorm", width=WIDTH, bias=True)
    for layer in (f"{prefix}.encoder.layers.{index}" for index in range(DEPTH)):
        t.norms(f"{layer}.layer_norm1", f"{layer}.layer_norm2", width=WIDTH, bias=True)
        for name in ("q", "k", "v", "out"):
            t.linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH, bias=True)
        t.linear(f"{layer}.mlp.fc1", WIDTH, INNER, bias=True)
        t.linear(f"{layer}.mlp.fc2", INNER, WIDTH, bias=True)


def _smolvlm(t):
    _siglip(t, "model.vision_model")
    t.linear("model.connector.modality_projection.proj", 4 * WIDTH, HIDDEN, gain=0.5)


def _gemma3(t):
    _siglip(t, "vision_tower.vision_model")
    t.norms("multi_modal_projector.mm_soft_emb_norm", width=WIDTH, around=0.0)
    t.normal("multi_modal_projector.mm_input_projection_weight", WIDTH, HIDDEN, deviation=0.2)


def _qwen(t):
    t.normal("model.visual.patch_embed.proj.weight", WIDTH, 3, 2, PATCH, PATCH, deviation=0.15)
    t.normal("model.visual.patch_embed.proj.bias", WIDTH)
    t.normal("model.visual.pos_embed.weight", 49, WIDTH)
    for layer in (f"model.visual.blocks.{index}" for index in range(DEPTH)):
        t.norms(f"{layer}.norm1", f"{layer}.norm2", width=WIDTH, bias=True)
        t.linear(f"{layer}.attn.qkv", WIDTH, 3 * WIDTH, bias=True)
        t.linear(f"{layer}.attn.proj", WIDTH, WIDTH, bias=True)
        t.linear(f"{layer}.mlp.linear_fc1", WIDTH, INNER, bias=True)
        t.linear(f"{layer}.mlp.linear_fc2", INNER, WIDTH, bias=True)
    taps = len(t.config["vision_config"].get("deepstack_visual_indexes", ()))
    for name in ("merger", *(f"deepstack_merger_list.{index}" for index in range(taps))):
        t.norms(f"model.visual.{name}.norm", width=WIDTH * (1 if name == "merger" else 4), bias=True)
        t.linear(f"model.visual.{name}.linear_fc1", 4 * WIDTH, 4 * WIDTH, bias=True)
        t.linear(f"model.visual.{name}.linear_fc2", 4 * WIDTH, HIDDEN, bias=True, gain=0.7)


def _gemma4(t):
    tower, config = "model.vision_tower", t.config["vision_config"]
    t.linear(f"{tower}.patch_embedder.input_proj", 3 * PATCH**2, WIDTH)
    t.normal(f"{tower}.patch_embedder.position_embedding_table", 2, 256, WIDTH)
    shapes = {f"self_attn.{of}": (WIDTH, WIDTH) for of in "qkvo"}
    shapes |= {"mlp.gate": (WIDTH, INNER), "mlp.up": (WIDTH, INNER), "mlp.down": (INNER, WIDTH)}
    for layer in (f"{tower}.encoder.layers.{index}" for index in range(DEPTH)):
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        t.norms(*(f"{layer}.{name}_layernorm" for name in norms), width=WIDTH)
        t.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=WIDTH // HEADS, around=0.6)
        for index, (name, shape) in enumerate(shapes.items()):
            t.linear(f"{layer}.{name}_proj.linear", *shape)
            bounds = {"input_min": -1.5, "input_max": 1 + index / 5, "output_min": -2, "output_max": 1.8}
            for end, bound in bounds.items() if config.get("use_clipped_linears") else ():
                t[f"{layer}.{name}_proj.{end}"] = np.array(bound, np.float32)
    if config.get("standardize"):
        t.normal(f"{tower}.std_bias", WIDTH, deviation=5)
        t.normal(f"{tower}.std_scale", WIDTH)
    t.linear("model.embed_vision.embedding_projection", WIDTH, HIDDEN)


def _unified(t):
    pixels = 3 * (3 * PATCH) ** 2
    t.norms("model.vision_embedder.patch_ln1", width=pixels, bias=True)
    t.linear("model.vision_embedder.patch_dense", pixels, WIDTH, bias=True)
    t.norms("model.vision_embedder.patch_ln2", "model.vision_embedder.pos_norm", width=WIDTH, bias=True)
    t.normal("model.vision_embedder.pos_embedding", 70, 2, WIDTH)
    t.linear("model.embed_vision.embedding_projection", WIDTH, HIDDEN)


def _model(variant, tower, image, preprocessor, vision, text=None, **config):
    """`variant` is the text model's name in `VARIANTS`."""
    base, vocabulary = VARIANTS[variant], {"vocab_size": VOCAB_SIZE + len(TOKENS)}
    if "vocab_size_per_layer_input" in base["text_config"]:
        vocabulary["vocab_size_per_layer_input"] = vocabulary["vocab_size"]
    text = base["text_config"] | vocabulary | (text or {})
    return (
        base | config | {"text_config": text, "vision_config": vision},
        tower,
        template(image),
        preprocessor,
    )


_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
MODELS = {
    "smolvlm": _model(
        *("idefics3", _smolvlm, "<image>"),
        _COLOURS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        _LAYERS | {"image_size": 32},
        scale_factor=2,
        image_token_id=IDS["<image>"],
    ),
    "qwen3_vl": _model(
        *("qwen3_vl", _qwen, _QWEN_IMAGE, _QWEN_PIXELS),
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        {"num_hidden_layers": 3},
        **_QWEN_IDS,
    ),
    "qwen3_5": _model("qwen3_5", _qwen, _QWEN_IMAGE, _QWEN_PIXELS, _QWEN, **_QWEN_IDS),
    "gemma3": _model(
        *("gemma3", _gemma3, "<start_of_image>"),
        _COLOURS | {"size": {"height": 64, "width": 64}, "image_seq_length": 64},
        _LAYERS | {"image_size": 64, "vision_use_head": False},
        {"query_pre_attn_scalar": 16},
        mm_tokens_per_image=64,
        image_token_index=IDS["<image_soft_token>"],
    ),
    "gemma4-e2b": _model(
        "gemma4", _gemma4, "<|image|>", _GEMMA4_PIXELS, _GEMMA4 | {"use_clipped_linears": True}, **_GEMMA4_IDS
    ),
    "gemma4-31b": _model(
        *("gemma4", _gemma4, "<|image|>", _GEMMA4_PIXELS, _GEMMA4 | {"standardize": True}),
        _BOTH_WAYS | {"hidden_size_per_layer_input": 0},
        **_GEMMA4_IDS,
    ),
    "gemma4_unified": _model(
        *("gemma4_unified", _unified, "<|image|>", _GEMMA4_PIXELS),
        {"patch_size": PATCH, "mm_embed_dim": WIDTH, "output_proj_dims": WIDTH, "mm_posemb_size": 70},
        **_GEMMA4_IDS,
    ),
}
"""Each one's config, its tower's layout, its chat template and its preprocessor_config.json."""


def write_vision_model(folder, name, *, edit=None, chat_template=None, **changes):
    config, layout, own_template, preprocessor = MODELS[name]
    layout(tower := RandomTensors(config, seed=1))
    tensors = random_tensors(config) | tower
    if edit:
        edit(tensors)
    folder = write_checkpoint(folder, config | changes, tensors)
    add_tokens(folder, TOKENS)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = chat_template or own_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def start_chat(llm, messages, *, tenant=None, **keywords):
    """Returns a function that waits for the output, and for the logits that were computed for it."""
    model, rows = model_of(llm), {}
    prompt = model.prompts.chat(messages, None, model.max_context)

    def keep(position, logits):
        rows[position] = logits.copy()

    stream = Stream(model.prepare([prompt], keywords, started=0, tenant=tenant, on_logits=keep))
    return lambda: (stream._outputs()[0], np.array([rows[position] for position in sorted(rows)]))


def chat_logits(llm, messages=CHAT):
    """A row for each token of the prompt."""
    return start_chat(llm, messages, max_tokens=1, prompt_logprobs=0)()[1]


def sample(logits):
    """The part that is stored."""
    return logits[::-4, :48]


@cache
def stored(name):
    pytest.importorskip("PIL", "13", "the stored logits are of pictures as Pillow 13 scales them")
    with np.load(STORED) as arrays:
        return arrays[f"{name} ids"].tolist(), arrays[f"{name} logits"]


def encoded_spans(llm):
    """How many images, or tiles of them, its tower has encoded."""
    return model_of(llm).engine.core.images.encoded
