"""The tokenizer and the chat templates in a GGUF's metadata, read to give the ids that llama.cpp gives."""

import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.vocabularies import byte_level, chatglm, pieces, unigram, wordpiece
from corewise._text.vocabularies.vocabulary import (
    MAX_TOKENS,
    Json,
    TokenizerSpec,
    TokenType,
    Vocabulary,
    reporting_errors,
)

Metadata = Mapping[str, Any]

_NAME = "the GGUF's tokenizer"
_PREFIX = "tokenizer.ggml."
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_NO_ID = (-1, 2**32 - 1)
_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "tekken-num3", "pixtral")
_GLM = ("chatglm-bpe", "glm4", "glm5")

# A GGUF has one `eos_token_id` where a generation_config.json has a list, so the others go by name.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"),
    *("<turn|>", "<|tool_response>"),
}


@reporting_errors(_NAME)
def read_spec(metadata: Metadata) -> TokenizerSpec:
    model, pre = _text(metadata, "model"), _text(metadata, "pre")
    if model in ("bert", "t5"):
        return _wordpiece(metadata) if model == "bert" else _unigram(metadata)
    pipelines = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if model not in pipelines:
        names = ", ".join([*pipelines, "bert", "t5"])
        raise ValueError(f"{_PREFIX}model is {model!r:.80}, and only {names} are supported")
    named, vocabulary = named_tokens(metadata), _vocabulary(metadata)
    ends = _mark_end_tokens(vocabulary, named) | set(chatglm.ENDS if pre in _GLM else ())
    if model == "gemma4":  # its first GGUFs wrongly say that it takes no BOS
        metadata = {**metadata, f"{_PREFIX}add_bos_token": True}
    adds_bos = model == "llama" or pre in _BOS_BY_DEFAULT
    vocabulary.prefix = _automatic_token(metadata, named, "bos", default=adds_bos)
    vocabulary.suffix = _automatic_token(metadata, named, "eos", default=False)
    vocabulary.pairs = "doubled" if pre == "roberta-bpe" else "plain"
    if is_chatglm3 := pre == "chatglm-spm":
        chatglm.mark_specials(vocabulary)
    pipeline = pipelines[model](metadata, vocabulary)
    config = {role: token for role, token in named.items() if role in ("bos_token", "eos_token")}
    rewrite, infill = _phi3_rewrite(metadata, vocabulary), _infill_tokens(metadata, vocabulary.tokens)
    spec = TokenizerSpec(_NAME, vocabulary.definition(pipeline), config, ends, rewrite, infill_tokens=infill)
    return chatglm.with_chat_settings(spec) if is_chatglm3 else spec


@reporting_errors(_NAME)
def named_tokens(metadata: Metadata) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like."""
    tokens = _list(metadata, "tokens", MAX_TOKENS)
    defaults = _SENTENCEPIECE_IDS if _text(metadata, "model") == "llama" else {}
    named = {}
    for role, word in _ROLES.items():
        key = f"{_PREFIX}{word}_token_id"
        token_id = metadata.get(key, defaults.get(role, -1))
        if not isinstance(token_id, numbers.Integral) or isinstance(token_id, bool):
            raise ValueError(f"{key} is not a whole number")
        if (index := int(token_id)) not in _NO_ID:
            if not (0 <= index < len(tokens) and isinstance(tokens[index], str)):
                raise ValueError(f"{key} names none of its {len(tokens):,} tokens")
            named[f"{role}_token"] = tokens[index]
    return named


@reporting_errors(_NAME)
def chat_templates(metadata: Metadata) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    sources = {variant: metadata[key] for variant, key in keys.items() if key in metadata}
    if not all(isinstance(source, str) for source in sources.values()):
        raise ValueError("tokenizer.chat_template is not a string")
    return {variant: source for variant, source in sources.items() if source}


def _vocabulary(metadata: Metadata) -> Vocabulary:
    tokens = _strings(metadata, "tokens", MAX_TOKENS)
    types = _numbers(metadata, "token_type", len(tokens), default=TokenType.NORMAL)
    if types.dtype.kind == "f" or not np.isin(types, [0, *TokenType]).all():
        raise ValueError(f"{_PREFIX}token_type holds a number that is no type of token")
    vocabulary = Vocabulary(list(tokens), np.where(types == 0, TokenType.UNUSED, types).tolist())
    for index in np.flatnonzero(types != TokenType.NORMAL).tolist():
        if tokens[index] == f"[PAD{index}]":  # older converters gave their padding other types
            vocabulary.types[index] = TokenType.UNUSED
    return vocabulary


def _mark_end_tokens(vocabulary: Vocabulary, named: Mapping[str, str]) -> set[str]:
    """The tokens that end an answer. Many files give them the wrong type, which is put right here."""
    found = {token: index for index, token in enumerate(vocabulary.tokens) if token in _END_TOKENS}
    for index in found.values():
        vocabulary.types[index] = TokenType.CONTROL
    ends = {*found, *(named[role] for role in ("eot_token", "eom_token") if role in named)}
    if {"<|return|>", "<|call|>"} <= ends:  # gpt-oss answers in several messages, and this closes each
        ends.discard("<|end|>")
    ends.discard("<|eom|>")  # the same, in Muse Glimmer
    if "</s>" in vocabulary.tokens:  # in Qwen and Gemma it is an HTML tag, which is matched whole and is text
        index = vocabulary.tokens.index("</s>")
        if vocabulary.types[index] == TokenType.CONTROL:
            ends.add("</s>")
        elif "<|tool_response>" not in ends:  # Gemma 4 leaves its HTML tags to the merges
            vocabulary.types[index] = TokenType.USER_DEFINED
    return ends


def _automatic_token(metadata: Metadata, named: Mapping[str, str], role: str, *, default: bool) -> list[str]:
    if not _flag(metadata, f"add_{role}_token", default=default):
        return []
    if not named.get(f"{role}_token"):
        raise ValueError(f"it adds a token to every text, and has no {_PREFIX}{role}_token_id to say which")
    return [named[f"{role}_token"]]


def _infill_tokens(metadata: Metadata, tokens: list[str]) -> tuple[str, ...]:
    """All three or none. The converter gives CodeGemma's ids to every Gemma, where they are unused tokens."""
    found = []
    for key, old_key in (("fim_pre", "prefix"), ("fim_suf", "suffix"), ("fim_mid", "middle")):
        token_id = metadata.get(f"{_PREFIX}{key}_token_id", metadata.get(f"{_PREFIX}{old_key}_token_id"))
        if isinstance(token_id, numbers.Integral) and 0 <= int(token_id) < len(tokens):
            found.append(tokens[int(token_id)])
    return tuple(found) if len(found) == 3 and not found[0].startswith("<unused") else ()


def _phi3_rewrite(metadata: Metadata, vocabulary: Vocabulary) -> Callable[[str], str] | None:
    """Phi-3's added tokens swallow the whitespace after them, which a GGUF shows only by the model's name.

    The library's `rstrip` would do, but llama.cpp swallows only ASCII.
    """
    name = metadata.get("general.name")
    if not (isinstance(name, str) and re.search("phi-?3", name.lower())):
        return None
    tags = {vocabulary.tokens[index] for index in vocabulary.added_ids()} - {"<unk>", "<s>", "<|endoftext|>"}
    spaced_tag = re.compile(r"(<[^<>]*>)\s+", re.ASCII)
    return lambda text: spaced_tag.sub(lambda match: match[1] if match[1] in tags else match[0], text)


def _byte_level(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    name = _text(metadata, "pre") or "default"
    if name not in byte_level.PRE_TOKENIZERS:
        raise CorewiseError(
            f"The GGUF's pre-tokenizer, {name!r:.80}, is not supported. Use the model in safetensors, "
            "whose tokenizer.json says how to cut words."
        )
    ids, pre_tokenizer = vocabulary.ids(), byte_level.PRE_TOKENIZERS[name]
    if str(metadata.get("general.architecture")) == "smollm3":  # the converter loses this setting of its own
        pre_tokenizer = pre_tokenizer._replace(ignore_merges=True)
    return byte_level.pipeline(ids, _merges(metadata, ids), pre_tokenizer)


def _gemma4(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    """SentencePiece's spaces and fallback bytes, with a list of merges in place of scores."""
    ids = vocabulary.ids()
    model = pieces.bpe_with_merges(vocabulary, ids, _merges(metadata, ids))
    return pieces.spacing("never") | {"model": model}


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    scores = _numbers(metadata, "scores", len(vocabulary.tokens), default=0)
    if np.isnan(scores).any():
        raise ValueError(f"{_PREFIX}scores holds NaN")
    model = pieces.bpe(vocabulary, dict(zip(vocabulary.tokens, scores.tolist(), strict=True)))
    adds_space = _flag(metadata, "add_space_prefix", default=True)
    return pieces.spacing("always" if adds_space else "never") | {"model": model}


def _wordpiece(metadata: Metadata) -> TokenizerSpec:
    """The converter marks the pieces that start a word, where BERT marks the others."""
    vocabulary = _vocabulary(metadata)
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if token.startswith(pieces.SPACE):
            vocabulary.tokens[index] = token[1:]
        elif kind == TokenType.NORMAL and not re.fullmatch(r"\[\w+\]", token):  # which older ones left alone
            vocabulary.tokens[index] = wordpiece.CONTINUATION + token
    vocabulary.prefix = [_token(metadata, vocabulary, ("cls", "bos"), 101)]
    vocabulary.suffix, vocabulary.pairs = [_token(metadata, vocabulary, ("seperator", "eos"), 102)], "typed"
    lowercase = _flag(metadata, "normalizer.lowercase", default=True)
    pipeline = wordpiece.pipeline(
        vocabulary,
        _token(metadata, vocabulary, ("unknown",), 100),
        lowercase=lowercase,
        strip_accents=_flag(metadata, "normalizer.strip_accents", default=lowercase),
        splits_chinese=True,
    )
    return TokenizerSpec(_NAME, vocabulary.definition(pipeline), {})


def _unigram(metadata: Metadata) -> TokenizerSpec:
    """XLM-R's, which frames every text."""
    vocabulary = _vocabulary(metadata)
    vocabulary.prefix = [_token(metadata, vocabulary, ("bos",), 0)]
    vocabulary.suffix, vocabulary.pairs = [_token(metadata, vocabulary, ("eos",), 2)], "doubled"
    scores = _numbers(metadata, "scores", len(vocabulary.tokens), default=0)
    compiled = metadata.get(f"{_PREFIX}precompiled_charsmap", np.empty(0, np.uint8))
    if not (np.isfinite(scores).all() and isinstance(compiled, np.ndarray) and compiled.itemsize == 1):
        raise ValueError("its scores are not finite, or its map of characters is not a list of bytes")
    adds_space = _flag(metadata, "add_space_prefix", default=True)
    pipeline = unigram.pipeline(vocabulary, scores.tolist(), compiled.tobytes(), adds_space=adds_space)
    return TokenizerSpec(_NAME, vocabulary.definition(pipeline), {})


def _token(metadata: Metadata, vocabulary: Vocabulary, roles: tuple[str, ...], default: int) -> str:
    """The token for the first of the roles that has one."""
    stated = (metadata.get(f"{_PREFIX}{role}_token_id", -1) for role in roles)
    index = next((each for each in stated if not isinstance(each, int) or each not in _NO_ID), default)
    if type(index) is not int or not 0 <= index < len(vocabulary.tokens):
        raise ValueError(f"{_PREFIX}{roles[0]}_token_id names none of its {len(vocabulary.tokens):,} tokens")
    return vocabulary.tokens[index]


def _merges(metadata: Metadata, ids: Mapping[str, int]) -> list[str]:
    merges = _strings(metadata, "merges", 4 * MAX_TOKENS)
    byte_level.check_merges(merges, ids)
    return merges


def _text(metadata: Metadata, key: str) -> str:
    return check.text(f"The GGUF's {_PREFIX}{key}", metadata.get(_PREFIX + key, ""))


def _flag(metadata: Metadata, key: str, *, default: bool) -> bool:
    return check.flag(f"The GGUF's {_PREFIX}{key}", metadata.get(_PREFIX + key, default))


def _list(metadata: Metadata, key: str, limit: int) -> list[Any]:
    value = metadata.get(_PREFIX + key)
    if not isinstance(value, list):
        raise ValueError(f"{_PREFIX}{key} is {'missing' if value is None else 'not a list of strings'}")
    if len(value) > limit:
        raise ValueError(f"{_PREFIX}{key} has {len(value):,} entries, over the limit of {limit:,}")
    return value


def _strings(metadata: Metadata, key: str, limit: int) -> list[str]:
    strings = _list(metadata, key, limit)
    try:
        "".join(strings).encode()
    except (TypeError, UnicodeEncodeError):
        raise ValueError(f"{_PREFIX}{key} holds something other than UTF-8 text") from None
    return strings


def _numbers(metadata: Metadata, key: str, count: int, *, default: int) -> NDArray[Any]:
    """One for each token."""
    value = metadata.get(_PREFIX + key, np.full(count, int(default)))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or value.shape != (count,):
        raise ValueError(f"{_PREFIX}{key} is not a list of {count:,} numbers, one for each token")
    return value
