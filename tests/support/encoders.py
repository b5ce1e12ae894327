"""Tiny embedding models and rerankers with random weights, and what sentence-transformers makes of them.

`PYTHONPATH=tests python -m support.encoders` stores its results anew.
"""

import json
import string
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import models, normalizers, pre_tokenizers, processors

from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.inputs import step_arrays
from corewise._engine.embedding.model import sigmoid
from corewise._engine.embedding.source import EncoderSource
from corewise._models.graph import NumpyReference
from support.tokenizer import VOCAB_SIZE, write_tokenizer

STORED = Path(__file__).with_name("encoder_outputs.npz")

QUERY = "Which word?"
TEXTS = [
    "Hello world",
    "",
    " The Café's menu, 日本 <pad> and all.",
    "it is the word that you want in the end, and that is all there is to it " * 9,
]
"""The last is past the context, and past MPNet's farthest bucket."""
CONTEXT = 160

_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 200}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
_ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
_MODERN = {"local_attention": 16, "global_attn_every_n_layers": 2, "pad_token_id": 0}
_NOMIC = {
    "n_embd": 64,
    "n_inner": 128,
    "n_head": 2,
    "n_layer": 2,
    "rotary_emb_base": 1000,
    "n_positions": 8192,
}
_NOMIC |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
_NOMIC |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
_NOMIC |= {"rotary_emb_scale_base": None, "layer_norm_epsilon": 1e-12}
_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 16, "query_pre_attn_scalar": 32}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_PROMPTS = {"prompts": {"query": "ask: ", "document": "tell: "}, "default_prompt_name": "document"}
_IDENTITY = "torch.nn.modules.linear.Identity"
_RERANK_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}So:"
)


def _pooling(**config):
    return "Pooling", {"word_embedding_dimension": 64} | config


def _dense(inputs, outputs, **config):
    return "Dense", {"in_features": inputs, "out_features": outputs} | config


_MEAN, _NORMALIZE = _pooling(pooling_mode_mean_tokens=True), ("Normalize", None)
_LINEAR = {"bias": False, "activation_function": _IDENTITY}


class Case(NamedTuple):
    family: str
    architecture: str
    tokenizer: str
    config: Mapping = MappingProxyType({})
    modules: tuple = ()
    settings: Mapping = MappingProxyType({})
    prefix: str = ""
    """Of the transformer's tensors, in a checkpoint that also has a head."""


EMBEDDERS = {
    "bert": Case(
        "bert",
        "BertModel",
        "wordpiece",
        modules=(_MEAN, _NORMALIZE),
        settings={"prompts": {"query": "ask: "}},
    ),
    "bert-plain": Case("bert", "BertForMaskedLM", "vocab.txt", prefix="bert."),
    "bert-pooled": Case(
        *("bert", "BertModel", "wordpiece"),
        modules=(
            _pooling(pooling_mode=["max", "weightedmean", "mean_sqrt_len_tokens"], include_prompt=False),
            _dense(192, 48),
        ),
        settings=_PROMPTS,
    ),
    "distilbert": Case(
        *("distilbert", "DistilBertModel", "wordpiece"),
        {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2},
        (_MEAN,),
    ),
    "roberta": Case("roberta", "RobertaModel", "bpe", _ROBERTA, (_MEAN,)),
    "xlm-roberta": Case(
        "xlm-roberta",
        "XLMRobertaModel",
        "unigram",
        _ROBERTA,
        (_pooling(pooling_mode_cls_token=True), _NORMALIZE),
    ),
    "mpnet": Case("mpnet", "MPNetModel", "unigram", modules=(_MEAN, _NORMALIZE)),
    "modernbert": Case("modernbert", "ModernBertModel", "bpe", _MODERN, (_MEAN,)),
    "nomic": Case("nomic_bert", "NomicBertModel", "wordpiece", _NOMIC, (_MEAN,)),
    "qwen3": Case(
        "qwen3", "Qwen3ForCausalLM", "bpe", _DECODER, (_pooling(pooling_mode_lasttoken=True), _NORMALIZE)
    ),
    "mistral": Case(
        "mistral",
        "MistralModel",
        "bpe",
        _DECODER | {"sliding_window": 16},
        (_pooling(pooling_mode="lasttoken"),),
    ),
    "gemma": Case(
        *("gemma3_text", "Gemma3TextModel", "bpe", _DECODER | _GEMMA),
        (_MEAN, _dense(64, 128, **_LINEAR), _dense(128, 64, **_LINEAR), _NORMALIZE),
        _PROMPTS,
    ),
}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
RERANKERS = {
    "bert-ranker": Case(
        *("bert", "BertForSequenceClassification", "wordpiece"),
        _ONE_LABEL | {"sbert_ce_default_activation_function": _IDENTITY},
        prefix="bert.",
    ),
    "xlm-roberta-ranker": Case(
        "xlm-roberta",
        "XLMRobertaForSequenceClassification",
        "unigram",
        _ROBERTA | _ONE_LABEL,
        prefix="roberta.",
    ),
    "modernbert-ranker": Case(
        *("modernbert", "ModernBertForSequenceClassification", "bpe"),
        _MODERN | _ONE_LABEL | {"classifier_pooling": "mean"},
        prefix="model.",
    ),
    "qwen3-ranker": Case(
        *("qwen3", "Qwen3ForCausalLM", "chat", _DECODER),
        (("LogitScore", {"true_token_id": 124, "false_token_id": 113}),),
        {"model_type": "CrossEncoder", "activation_fn": _IDENTITY, "prompts": {"query": "Be fair"}}
        | {"default_prompt_name": "query"},
        prefix="model.",
    ),
}
CASES = EMBEDDERS | RERANKERS

_HEADS = ("classifier.", "head.", "score.")
_PACKAGES = {"LogitScore": "cross_encoder.modules.logit_score"}


def write_encoder(folder, name, **changes):
    """`changes` replace fields of the case."""
    case = CASES[name]._replace(**changes)
    folder.mkdir(parents=True, exist_ok=True)
    _write_tokenizer(folder, case.tokenizer)
    config = {"model_type": case.family, "architectures": [case.architecture]} | _SIZES | case.config
    _write_json(folder / "config.json", config)
    if case.modules:
        _write_modules(folder, case)
    save_file({}, folder / "model.safetensors")
    files = {}
    for weight in EncoderSource.open(folder).graph.weights:
        module, _, own = weight.name.rpartition("/")
        own = own if module or own.startswith(_HEADS) else case.prefix + own.removeprefix("model.")
        files.setdefault(module, {})[own] = _random(weight.name, weight.stored_shape)
    for module, tensors in files.items():
        save_file(tensors, folder / module / "model.safetensors", {"format": "pt"})
    return folder


def _random(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) == 1:
        return values / 5 + name.endswith("weight")
    return values if "relative" in name else values * np.float32(shape[1] ** -0.5)


def _write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def _write_modules(folder, case):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(case.modules, 1):
        path, package = f"{index}_{kind}", _PACKAGES.get(kind, "models")
        listed += [
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.{package}.{kind}",
            }
        ]
        if config:
            _write_json(folder / path / "config.json", config)
        if kind == "Dense":
            save_file({}, folder / path / "model.safetensors")
    transformer = {"max_seq_length": CONTEXT, "do_lower_case": case.family == "roberta"}
    if case.tokenizer == "chat":
        call = {"method": "forward", "method_output_name": "logits"}
        transformer |= {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
        transformer["modality_config"] = {"text": call, "message": call | {"format": "flat"}}
    _write_json(folder / "modules.json", listed)
    _write_json(folder / "sentence_bert_config.json", transformer)
    _write_json(folder / "config_sentence_transformers.json", {"__version__": {}} | case.settings)


_LETTERS = [*string.ascii_lowercase, *string.punctuation, "日"]
_WORDS = "hello world the word which it is in and that you all".split()  # noqa: SIM905
WORDPIECES = ["[PAD]", *(f"[unused{index}]" for index in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDPIECES += [*_LETTERS, *(f"##{letter}" for letter in string.ascii_lowercase), *_WORDS]
UNIGRAMS = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
UNIGRAMS += [
    (token, -5 - index / 50) for index, token in enumerate(["▁", *_LETTERS, *(f"▁{w}" for w in _WORDS)])
]


def _write_tokenizer(folder, kind):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": CONTEXT}
    if kind == "vocab.txt":
        (folder / kind).write_text("\n".join(WORDPIECES) + "\n", encoding="utf-8")
        return _write_json(folder / "tokenizer_config.json", config | {"tokenizer_class": "BertTokenizer"})
    if kind == "wordpiece":
        ids = {token: index for index, token in enumerate(WORDPIECES)}
        tokenizer = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)  # which the config overrides
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 102), ("[CLS]", 101))
        config |= {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
    elif kind == "unigram":
        tokenizer = tokenizers.Tokenizer(models.Unigram(UNIGRAMS, 3))
        tokenizer.add_special_tokens([token for token, _ in UNIGRAMS[:4]])
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        config["pad_token"] = "<pad>"
    else:
        write_tokenizer(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        config |= {"pad_token": "<|im_start|>", "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
        if kind == "chat":
            config |= {"chat_template": _RERANK_TEMPLATE, "padding_side": "left"}
        else:
            tokenizer.post_processor = processors.RobertaProcessing(("<|im_end|>", 2), ("<|endoftext|>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    return _write_json(folder / "tokenizer_config.json", config)


def texts_of(name):
    """A prompted reranker cuts its document, where sentence-transformers cuts the prompt."""
    return TEXTS[:-1] if CASES[name].tokenizer == "chat" else TEXTS


def encode(source, texts):
    inputs = source.plan(EncoderConfig("")).inputs
    given = [texts] if source.kind == "embedding" else [QUERY, texts]
    return inputs.encode(*given, str, truncate=True, prompt=inputs.choose_prompt())


def in_numpy(source, encoded):
    """The graph's output, with no kernel compiled."""
    read, rows = source.plan(EncoderConfig("")).loader.tensors().read, step_arrays(source.graph, encoded)[2]
    return NumpyReference(read, [text.ids for text in encoded], rows).run(source.graph.logits)


def numpy_results(folder, texts):
    source = EncoderSource.open(folder)
    results = in_numpy(source, encode(source, texts))
    if source.kind == "embedding":
        return results
    logits = results[:, 0] - results[:, 1:].sum(axis=1)
    return sigmoid(logits) if source.pipeline.applies_sigmoid else logits


def stored(name):
    with np.load(STORED) as outputs:
        return outputs[name]


def sentence_transformers_results(folder, name):
    """A tensor of ours that transformers did not load would leave one of its own random, and so show."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if name in EMBEDDERS:
        return SentenceTransformer(str(folder), device="cpu").encode(texts_of(name))
    return CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in texts_of(name)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        folders = {name: write_encoder(Path(root, name), name) for name in CASES}
        np.savez(STORED, **{name: sentence_transformers_results(folders[name], name) for name in CASES})
