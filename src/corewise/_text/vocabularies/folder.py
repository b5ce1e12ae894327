"""The tokenizer in a model's folder, in whichever format it has."""

import base64
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._files import open_regular, read_json, read_text
from corewise._text.backend import bytes_to_unicode, named_tokens, read_config, read_optional
from corewise._text.vocabularies import baichuan, byte_level, chatglm, pieces, tekken, wordpiece
from corewise._text.vocabularies.sentencepiece import SentencePiece
from corewise._text.vocabularies.vocabulary import (
    Json,
    TokenizerSpec,
    TokenType,
    Vocabulary,
    merges_by_score,
    reporting_errors,
)

MAX_TOKENIZER_BYTES = 128_000_000  # a tokenizer.json of 262,000 tokens takes 33 MB
MAX_VOCABULARY_BYTES = 16_000_000  # and in the other formats, 5 MB

_FLAGS = ("single_word", "lstrip", "rstrip")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_PRE_TOKENIZER_BY_CLASS = {
    "GPT2Tokenizer": "gpt-2",
    "GPTNeoXTokenizer": "gpt-2",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
}


def read_spec(folder: Path) -> TokenizerSpec:
    config = read_config(folder)
    is_tiktoken = _class(config) == chatglm.TIKTOKEN_CLASS
    readers = {
        "tokenizer.json": _from_json,
        "tokenizer.model": _from_tiktoken if is_tiktoken else _from_sentencepiece,
        "vocab.json": _from_merges,
        "tekken.json": _from_tekken,
        "vocab.txt": _from_wordpieces,
    }
    for name, read in readers.items():
        if os.path.lexists(path := folder / name):
            with reporting_errors(str(path)):
                return read(path, config)
    raise CorewiseError(
        f"{folder} has no tokenizer.json, tokenizer.model, vocab.json or tekken.json. "
        "Copy one from the original model."
    )


def implied_template(folder: Path, config: Mapping[str, Any]) -> tuple[str | None, dict[str, str]]:
    """The Jinja that a model keeps with its processor or in its code, and the tokens that it names."""
    for path in (folder / "chat_template.json", folder / "processor_config.json"):
        if jinja := ConfigReader(read_optional(path), str(path)).text("chat_template", ""):
            return jinja, named_tokens(config)
    if os.path.lexists(folder / "tokenizer.json"):  # which would not know the tokens that these rely on
        return None, {}
    if not (ids := baichuan.role_ids(folder, config)):
        return chatglm.chat_template(folder, config), {}
    path = folder / "tokenizer.model"
    with reporting_errors(str(path)):
        return baichuan.TEMPLATE, baichuan.mark_roles(SentencePiece(_read_bytes(path)).vocabulary, ids)


def _from_json(path: Path, config: Json) -> TokenizerSpec:
    return TokenizerSpec(str(path), read_text(path, MAX_TOKENIZER_BYTES), config)


def _from_sentencepiece(path: Path, config: Json) -> TokenizerSpec:
    model = SentencePiece(_read_bytes(path))
    vocabulary, config = model.vocabulary, config | model.named_tokens() | named_tokens(config)
    is_chatglm = _class(config) == chatglm.SENTENCEPIECE_CLASS
    if is_chatglm:
        chatglm.append_specials(vocabulary)
    _add_tokens(vocabulary, path.parent, config)
    _add_bos_and_eos(vocabulary, config, bos_by_default=True)
    baichuan.mark_roles(vocabulary, baichuan.role_ids(path.parent, config))
    if is_chatglm:
        chatglm.mark_specials(vocabulary)
    spec = _spec(path, vocabulary, model.pipeline(_space_prefix(model, config)), config)
    spec = replace(spec, markers=model.markers())
    return chatglm.with_chat_settings(spec) if is_chatglm else spec


def _space_prefix(model: SentencePiece, config: Json) -> pieces.PrependScheme:
    """Llama's settings mean what they do beside a tokenizer.json."""
    if not model.adds_space or config.get("add_prefix_space") is False:
        return "never"
    return "first" if _class(config) == "LlamaTokenizer" and not config.get("legacy") else "always"


def _from_tiktoken(path: Path, config: Json) -> TokenizerSpec:
    """Each line has a token's bytes in Base64, and its id, which is also its rank among the merges."""
    vocabulary = Vocabulary([], [], prefix=chatglm.PREFIX)
    for number, line in enumerate(read_text(path, MAX_VOCABULARY_BYTES).split("\n"), start=1):
        if line.strip():
            try:
                data, rank = line.split()
                token, token_id = bytes_to_unicode(base64.b64decode(data, validate=True)), int(rank)
            except ValueError:
                raise ValueError(f"line {number:,} is not a token in Base64 and its id") from None
            vocabulary.add(token_id, token)
    merges = merges_by_score({token: -rank for token, rank in vocabulary.ids().items()})
    _add_tokens(vocabulary, path.parent, config)
    pipeline = byte_level.pipeline(vocabulary.ids(), merges, byte_level.PRE_TOKENIZERS["glm4"])
    return chatglm.with_chat_settings(_spec(path, vocabulary, pipeline, config))


def _from_tekken(path: Path, config: Json) -> TokenizerSpec:
    vocabulary, pipeline = tekken.parse(ConfigReader(read_json(path, MAX_TOKENIZER_BYTES), str(path)))
    return _spec(path, vocabulary, pipeline, tekken.NAMED_TOKENS | config)


def _from_wordpieces(path: Path, config: Json) -> TokenizerSpec:
    """BERT's vocab.txt has a token on each line."""
    tokens, config = read_text(path, MAX_VOCABULARY_BYTES).rstrip("\n").split("\n"), _BERT_TOKENS | config
    named, settings = _BERT_TOKENS | named_tokens(config), ConfigReader(config, str(path.parent))
    vocabulary = Vocabulary(
        tokens, [TokenType.NORMAL] * len(tokens), [named["cls_token"]], [named["sep_token"]]
    )
    vocabulary.pairs = "typed"
    _add_tokens(vocabulary, path.parent, config)
    pipeline = wordpiece.pipeline(
        vocabulary,
        named["unk_token"],
        lowercase=settings.flag("do_lower_case", True),
        strip_accents=settings.flag("strip_accents", False) if "strip_accents" in settings else None,
        splits_chinese=settings.flag("tokenize_chinese_chars", True),
    )
    return TokenizerSpec(str(path), vocabulary.definition(pipeline), config)


def _from_merges(path: Path, config: Json) -> TokenizerSpec:
    """A vocab.json and the merges.txt beside it. Only the config's class says how words are cut."""
    name = _class(config) or "GPT2Tokenizer"
    if name not in _PRE_TOKENIZER_BY_CLASS:
        raise ValueError(
            f"its class is {name!r:.80}, and only {', '.join(_PRE_TOKENIZER_BY_CLASS)} are supported"
        )
    vocabulary, config = Vocabulary([], []), _GPT2_TOKENS | config
    for token, token_id in read_json(path, MAX_VOCABULARY_BYTES).items():
        if type(token_id) is not int:
            raise ValueError(f"it has no id for {token!r:.80}")
        vocabulary.add(token_id, token)
    _add_tokens(vocabulary, path.parent, config)
    _add_bos_and_eos(vocabulary, config, bos_by_default=False)

    lines = read_text(path.with_name("merges.txt"), MAX_VOCABULARY_BYTES).split("\n")
    merges = [merge for line in lines if (merge := line.strip()) and not line.startswith("#version")]
    if not merges:
        raise ValueError("the merges.txt beside it has no merges")
    ids = vocabulary.ids()
    byte_level.check_merges(merges, ids)
    pre_tokenizer = byte_level.PRE_TOKENIZERS[_PRE_TOKENIZER_BY_CLASS[name]]
    if config.get("add_prefix_space"):
        pre_tokenizer = byte_level.SPACED_GPT2
    normalizer = None if name == "GPT2Tokenizer" else {"type": "NFC"}
    pipeline = byte_level.pipeline(ids, merges, pre_tokenizer) | {"normalizer": normalizer}
    return _spec(path, vocabulary, pipeline, config)


def _add_tokens(vocabulary: Vocabulary, folder: Path, config: Mapping[str, Any]) -> None:
    """An added token may also rename one that the vocabulary holds in reserve."""
    unknown = [index for index, token_type in enumerate(vocabulary.types) if token_type == TokenType.UNKNOWN]
    for token_id, entry in _listed(folder, config):
        token = entry["content"]
        vocabulary.put(token_id, token, TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED)
        vocabulary.flags[token] = {flag: bool(entry.get(flag)) for flag in _FLAGS}
    special = {*named_tokens(config).values(), *_additional(config)}
    for index, token in enumerate(vocabulary.tokens):
        if token in special:
            vocabulary.types[index] = TokenType.CONTROL
    for index in unknown:
        vocabulary.types[index] = TokenType.UNKNOWN


def _add_bos_and_eos(vocabulary: Vocabulary, config: Mapping[str, Any], *, bos_by_default: bool) -> None:
    named = named_tokens(config)
    if config.get("add_bos_token", bos_by_default) and "bos_token" in named:
        vocabulary.prefix = [named["bos_token"]]
    if config.get("add_eos_token") and "eos_token" in named:
        vocabulary.suffix = [named["eos_token"]]


def _listed(folder: Path, config: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """As in transformers, added_tokens.json counts only where the config has no list of its own."""
    listed = config.get("added_tokens_decoder")
    if listed is None:
        for token, token_id in read_optional(folder / "added_tokens.json").items():
            if type(token_id) is not int:
                raise ValueError(f"added_tokens.json has no id for {token!r:.80}")
            yield token_id, {"content": token}
        return
    if not isinstance(listed, dict):
        raise ValueError("added_tokens_decoder in tokenizer_config.json is not an object")
    for key, entry in listed.items():
        if not (key.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)):
            raise ValueError(f"added_tokens_decoder in tokenizer_config.json has a bad entry, {key!r:.80}")
        yield int(key), entry


def _additional(config: Mapping[str, Any]) -> list[str]:
    extra = config.get("extra_special_tokens")  # transformers 5's name. An object there holds named tokens.
    listed = (extra if isinstance(extra, list) else None) or config.get("additional_special_tokens") or []
    if not isinstance(listed, list):
        raise ValueError("additional_special_tokens in its config is not a list")
    texts = (token.get("content") if isinstance(token, dict) else token for token in listed)
    return [text for text in texts if isinstance(text, str)]


def _spec(path: Path, vocabulary: Vocabulary, pipeline: Json, config: Json) -> TokenizerSpec:
    """The rest of the config has been applied, and must not be applied again."""
    return TokenizerSpec(str(path), vocabulary.definition(pipeline), named_tokens(config))


def _class(config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class") or "").removesuffix("Fast")


def _read_bytes(path: Path) -> bytes:
    try:
        with open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_VOCABULARY_BYTES:
                raise ValueError(f"it is over the limit of {MAX_VOCABULARY_BYTES:,} bytes")
            return file.readall()
    except OSError as error:
        raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None
