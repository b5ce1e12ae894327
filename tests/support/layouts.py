"""The tensors of each family's published checkpoints, listed here independently of corewise's own idea."""

import numpy as np

from support.tokenizer import VOCAB_SIZE

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, LAYERS = 64, 4, 2, 16, 2
GATED_INNER, PLAIN_INNER, EXPERTS, EXPERT_INNER = 96, 4 * HIDDEN, 6, 32
CONTEXT = 512
KV = KV_HEADS * HEAD_DIM
WINDOW = 40

TOKEN_IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = TOKEN_IDS | {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
STANDARD = SIZES | {"max_position_embeddings": CONTEXT}
LLAMA = STANDARD | {"intermediate_size": GATED_INNER, "num_key_value_heads": KV_HEADS}
LLAMA |= {"head_dim": HEAD_DIM, "rms_norm_eps": 1e-5, "rope_theta": 1000.0}


class RandomTensors(dict):
    """Sharp enough that a wrong position, mask, norm or bias moves the logits."""

    def __init__(self, config, seed):
        self.config = config
        self._random = np.random.RandomState(seed)  # unlike a Generator's, its stream never changes

    def normal(self, name, *shape, deviation=0.5):
        self[name] = (self._random.standard_normal(shape) * deviation).astype(np.float32)

    def linear(self, path, inputs, outputs, *, bias=False, gain=1.3, transposed=False):
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        self.normal(f"{path}.weight", *shape, deviation=gain / inputs**0.5)
        if bias:
            self.normal(f"{path}.bias", outputs)

    def norms(self, *paths, width=HIDDEN, bias=False, around=1.0):
        for path in paths:
            self[f"{path}.weight"] = (self._random.uniform(-0.5, 0.5, width) + around).astype(np.float32)
            if bias:
                self.normal(f"{path}.bias", width, deviation=0.2)

    def vocabulary(self, embedding, head, *, tied, width=HIDDEN, gain=2.0):
        self.linear(embedding, width, self.config["vocab_size"], gain=gain)
        if not self.config.get("tie_word_embeddings", tied):
            self.linear(head, width, self.config["vocab_size"], gain=2.0)

    def separate_attention(self, path, *, bias=False, out_bias=False, kv=KV, out="o_proj"):
        for name, outputs in (("q_proj", HIDDEN), ("k_proj", kv), ("v_proj", kv)):
            self.linear(f"{path}.{name}", HIDDEN, outputs, bias=bias)
        self.linear(f"{path}.{out}", HIDDEN, HIDDEN, bias=out_bias)

    def gated_mlp(self, path, names=("gate_proj", "up_proj", "down_proj"), inner=GATED_INNER):
        for name, shape in zip(names, [(HIDDEN, inner), (HIDDEN, inner), (inner, HIDDEN)], strict=True):
            self.linear(f"{path}.{name}", *shape)

    def mlp(self, up, down, *, gated=False, **options):
        self.linear(up, HIDDEN, 2 * GATED_INNER if gated else PLAIN_INNER, **options)
        self.linear(down, GATED_INNER if gated else PLAIN_INNER, HIDDEN, **options)

    def causal_masks(self, path):
        self[f"{path}.bias"] = np.tri(8, dtype=bool)[None, None]
        self[f"{path}.masked_bias"] = np.array(-1e4, np.float32)

    def llama_layers(self, *more_norms, tied=False, around=1.0, gain=2.0):
        self.vocabulary("model.embed_tokens", "lm_head", tied=tied, gain=gain)
        self.norms("model.norm", around=around)
        for layer in _layers("model.layers"):
            names = ("input_layernorm", "post_attention_layernorm", *more_norms)
            self.norms(*(f"{layer}.{name}" for name in names), around=around)
            yield layer


def _layers(path):
    return [f"{path}.{index}" for index in range(LAYERS)]


def llama(t):
    for layer in t.llama_layers():
        t.separate_attention(f"{layer}.self_attn", bias=t.config["model_type"] == "qwen2")
        t.gated_mlp(f"{layer}.mlp")


def mixtral(t):
    for layer in t.llama_layers():
        t.separate_attention(f"{layer}.self_attn")
        t.linear(f"{layer}.block_sparse_moe.gate", HIDDEN, EXPERTS)
        for expert in range(EXPERTS):
            t.gated_mlp(f"{layer}.block_sparse_moe.experts.{expert}", ("w1", "w3", "w2"), EXPERT_INNER)


def qwen3(t):
    for index, layer in enumerate(t.llama_layers()):
        t.separate_attention(f"{layer}.self_attn")
        t.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=HEAD_DIM)
        if t.config["model_type"] == "qwen3" or index in t.config.get("mlp_only_layers", []):
            t.gated_mlp(f"{layer}.mlp")
            continue
        t.linear(f"{layer}.mlp.gate", HIDDEN, EXPERTS)
        for expert in range(EXPERTS):
            t.gated_mlp(f"{layer}.mlp.experts.{expert}", inner=EXPERT_INNER)


def gemma(t):
    is_first = t.config["model_type"] == "gemma"
    more = () if is_first else ("pre_feedforward_layernorm", "post_feedforward_layernorm")
    for layer in t.llama_layers(*more, tied=True, around=0.0, gain=1.2):
        t.separate_attention(f"{layer}.self_attn")
        t.gated_mlp(f"{layer}.mlp")
        if t.config["model_type"] == "gemma3_text":
            t.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=HEAD_DIM, around=0.0)


def gemma3(t):
    text = RandomTensors(t.config["text_config"], seed=0)
    gemma(text)
    t.update({f"language_model.{name}": tensor for name, tensor in text.items()})
    t.norms("vision_tower.vision_model.post_layernorm", "multi_modal_projector.mm_soft_emb_norm", width=16)


def phi3(t):
    for layer in t.llama_layers():
        t.linear(f"{layer}.self_attn.qkv_proj", HIDDEN, HIDDEN + 2 * KV)
        t.linear(f"{layer}.self_attn.o_proj", HIDDEN, HIDDEN)
        t.mlp(f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj", gated=True)


def glm(t):
    more = ("post_self_attn_layernorm", "post_mlp_layernorm") if t.config["model_type"] == "glm4" else ()
    for layer in t.llama_layers(*more):
        t.separate_attention(f"{layer}.self_attn", bias=True)
        t.mlp(f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj", gated=True)


def chatglm(t):
    t.vocabulary("transformer.embedding.word_embeddings", "transformer.output_layer", tied=False)
    t.norms("transformer.encoder.final_layernorm")
    t.normal("transformer.rotary_pos_emb.inv_freq", HEAD_DIM // 4)
    kv = KV if t.config["multi_query_attention"] else HIDDEN
    for layer in _layers("transformer.encoder.layers"):
        t.norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        t.linear(f"{layer}.self_attention.query_key_value", HIDDEN, HIDDEN + 2 * kv, bias=True)
        t.linear(f"{layer}.self_attention.dense", HIDDEN, HIDDEN)
        t.mlp(f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", gated=True)


def baichuan(t):
    for layer in t.llama_layers():
        t.linear(f"{layer}.self_attn.W_pack", HIDDEN, 3 * HIDDEN)
        t.linear(f"{layer}.self_attn.o_proj", HIDDEN, HIDDEN)
        t.gated_mlp(f"{layer}.mlp")


def gpt_oss(t):
    for layer in t.llama_layers():
        t.separate_attention(f"{layer}.self_attn", bias=True, out_bias=True)
        t.normal(f"{layer}.self_attn.sinks", HEADS, deviation=3.0)
        t.linear(f"{layer}.mlp.router", HIDDEN, EXPERTS, bias=True)
        for name, shape in (
            ("gate_up_proj", (HIDDEN, 2 * EXPERT_INNER)),
            ("down_proj", (EXPERT_INNER, HIDDEN)),
        ):
            t.normal(f"{layer}.mlp.experts.{name}", EXPERTS, *shape, deviation=1.3 / shape[0] ** 0.5)
            t.normal(f"{layer}.mlp.experts.{name}_bias", EXPERTS, shape[1])


def gpt2(t):
    """With no `transformer.`, as the original has."""
    t.vocabulary("wte", "lm_head", tied=True)
    t.linear("wpe", HIDDEN, CONTEXT)
    t.norms("ln_f", bias=True)
    for layer in _layers("h"):
        t.norms(f"{layer}.ln_1", f"{layer}.ln_2", bias=True)
        t.linear(f"{layer}.attn.c_attn", HIDDEN, 3 * HIDDEN, bias=True, transposed=True)
        t.linear(f"{layer}.attn.c_proj", HIDDEN, HIDDEN, bias=True, transposed=True)
        t.causal_masks(f"{layer}.attn")
        t.mlp(f"{layer}.mlp.c_fc", f"{layer}.mlp.c_proj", bias=True, transposed=True)


def gptj(t):
    t.vocabulary("transformer.wte", "lm_head", tied=False)
    t.normal("lm_head.bias", t.config["vocab_size"])
    t.norms("transformer.ln_f", bias=True)
    for layer in _layers("transformer.h"):
        t.norms(f"{layer}.ln_1", bias=True)
        t.separate_attention(f"{layer}.attn", kv=HIDDEN, out="out_proj")
        t.causal_masks(f"{layer}.attn")
        t.mlp(f"{layer}.mlp.fc_in", f"{layer}.mlp.fc_out", bias=True)


def gpt_neox(t):
    t.vocabulary("gpt_neox.embed_in", "embed_out", tied=False)
    t.norms("gpt_neox.final_layer_norm", bias=True)
    for layer in _layers("gpt_neox.layers"):
        t.norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", bias=True)
        t.linear(f"{layer}.attention.query_key_value", HIDDEN, 3 * HIDDEN, bias=True)
        t.linear(f"{layer}.attention.dense", HIDDEN, HIDDEN, bias=True)
        t.causal_masks(f"{layer}.attention")
        t.normal(f"{layer}.attention.rotary_emb.inv_freq", 2)
        t.mlp(f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", bias=True)


def opt(t):
    """The 350M's names lack `model.`."""
    width = t.config.get("word_embed_proj_dim", HIDDEN)
    decoder = "model.decoder" if width == HIDDEN else "decoder"
    t.vocabulary(f"{decoder}.embed_tokens", "lm_head", tied=True, width=width)
    t.linear(f"{decoder}.embed_positions", HIDDEN, CONTEXT + 2)
    if width == HIDDEN:
        t.norms(f"{decoder}.final_layer_norm", bias=True)
        t["lm_head.weight"] = t[f"{decoder}.embed_tokens.weight"].copy()
    else:
        t.linear(f"{decoder}.project_in", width, HIDDEN)
        t.linear(f"{decoder}.project_out", HIDDEN, width)
    for layer in _layers(f"{decoder}.layers"):
        t.norms(f"{layer}.self_attn_layer_norm", f"{layer}.final_layer_norm", bias=True)
        t.separate_attention(f"{layer}.self_attn", bias=True, out_bias=True, kv=HIDDEN, out="out_proj")
        t.mlp(f"{layer}.fc1", f"{layer}.fc2", bias=True)


def _megatron(t, base, norms, kv, bias):
    t.vocabulary(f"{base}word_embeddings", "lm_head", tied=True)
    t.norms(f"{base}ln_f", bias=True)
    for layer in _layers(f"{base}h"):
        t.norms(*(f"{layer}.{name}" for name in norms), bias=True)
        t.linear(f"{layer}.self_attention.query_key_value", HIDDEN, HIDDEN + 2 * kv, bias=bias)
        t.linear(f"{layer}.self_attention.dense", HIDDEN, HIDDEN, bias=bias)
        t.mlp(f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", bias=bias)


def falcon(t):
    if t.config.get("new_decoder_architecture"):
        norms = ["input_layernorm"] if t.config.get("num_ln_in_parallel_attn") == 1 else ["ln_attn", "ln_mlp"]
        _megatron(t, "transformer.", norms, KV, bias=False)
    elif t.config.get("parallel_attn", True):
        _megatron(t, "transformer.", ["input_layernorm"], HEAD_DIM, bias=False)
    else:
        _megatron(t, "transformer.", ["input_layernorm", "post_attention_layernorm"], HIDDEN, bias=True)


def bloom(t):
    _megatron(t, "", ["input_layernorm", "post_attention_layernorm"], HIDDEN, bias=True)
    t.norms("word_embeddings_layernorm", bias=True)


def mpt(t):
    t.vocabulary("transformer.wte", "lm_head", tied=True)
    t.norms("transformer.norm_f")
    for layer in _layers("transformer.blocks"):
        t.norms(f"{layer}.norm_1", f"{layer}.norm_2")
        t.linear(f"{layer}.attn.Wqkv", HIDDEN, 3 * HIDDEN)
        t.linear(f"{layer}.attn.out_proj", HIDDEN, HIDDEN)
        t.mlp(f"{layer}.ffn.up_proj", f"{layer}.ffn.down_proj")


_OWN = (baichuan, bloom, chatglm, falcon, gemma, gemma3, glm, gpt2, gpt_neox, gpt_oss, gptj, llama, mixtral)
LAYOUTS = {layout.__name__: layout for layout in (*_OWN, mpt, opt, phi3, qwen3)}
LAYOUTS |= {"mistral": llama, "qwen2": llama, "qwen3_moe": qwen3, "glm4": glm}
LAYOUTS |= {"gemma2": gemma, "gemma3_text": gemma}
