"""A tokenizer's config, the `tokenizers` library behind it, and the bytes that its tokens stand for.

The library decodes only to text, where half a character is lost. Streams and grammars need the bytes.
"""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tokenizers

from corewise._files import read_json

_CREDENTIAL = re.compile(r"(^|_)(auth|hf|hub|access|api)_token$")
"""Names such as `use_auth_token` are for the hub, and must reach no template or saved file."""

SETTINGS = ("tokenizer_class", "added_tokens_decoder", "add_prefix_space", "legacy")
"""All that `open_backend` reads of a config."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, or nothing where a model has none."""
    config = read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # older models name their special tokens in a file of their own
        config |= read_optional(folder / "special_tokens_map.json")
    return config


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like, each stored as a string or as an object."""
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(more := config.get(key), dict):  # a list there has tokens with no names
            config = {**config, **more}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and not _CREDENTIAL.search(name)
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() or path.is_symlink() else {}


@dataclass(frozen=True)
class Backend:
    encoder: Any  # has encode, encode_batch, id_to_token, token_to_id and get_vocab in every version
    added_tokens: dict[int, Any]  # of tokenizers.AddedToken
    decoder: dict[str, Any]  # as JSON


def open_backend(definition: str | Mapping[str, Any], config: Mapping[str, Any]) -> Backend:
    """Applies the config as transformers does, less any truncation and padding left over from training.

    Like transformers, this ignores `add_bos_token`: the post-processor in tokenizer.json decides.
    """
    if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        definition = _with_llama_spaces(definition, config)
    tokenizer = _build(definition)
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}

    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens([_added_token(entry) for _, entry in listed])

    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        compiled = tokenizer.compile()
        return Backend(compiled, compiled.added_tokens, decoder)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return Backend(tokenizer, tokenizer.get_added_tokens_decoder(), decoder)


def _build(definition: str | Mapping[str, Any]) -> Any:
    """Before 1.0, the library takes a large BPE in half the time from objects as from JSON."""
    library: Any = tokenizers
    if isinstance(definition, str):
        return library.Tokenizer.from_str(definition)
    model = {name: value for name, value in definition["model"].items() if value is not None}
    if hasattr(library.Tokenizer, "compile") or model.pop("type", None) != "BPE":
        return library.Tokenizer.from_str(json.dumps(definition))
    hollow = {**definition, "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = library.Tokenizer.from_str(json.dumps(hollow))
    model["merges"] = [tuple(merge.split(" ")) for merge in model["merges"]]
    tokenizer.model = library.models.BPE(**model)
    tokenizer.add_tokens(list(map(_added_token, definition["added_tokens"])))
    return tokenizer


def _added_token(entry: Mapping[str, Any]) -> Any:
    return tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def _with_llama_spaces(
    definition: str | Mapping[str, Any], config: Mapping[str, Any]
) -> str | Mapping[str, Any]:
    """Older Llama files put a space after every special token. Only `legacy` models were trained so."""
    spec = json.loads(definition) if isinstance(definition, str) else dict(definition)
    if not spec["model"].get("byte_fallback"):  # byte-level tokenizers also ship under Llama's class name
        return definition
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if config.get("add_prefix_space") is not False:
        scheme = "always" if config.get("legacy") else "first"
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoder = {"type": "Sequence", "decoders": steps}
    return json.dumps(spec | {"normalizer": None, "pre_tokenizer": metaspace, "decoder": decoder})


# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
BYTE_LEVEL_ALPHABET = [chr(code) for code in (*range(256), *_TO_LATIN_1) if code not in _UNPRINTABLE]
_FROM_LATIN_1 = {byte: code for code, byte in _TO_LATIN_1.items()}
_TO_BYTES = {byte: byte for byte in range(256)} | _TO_LATIN_1
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


def bytes_to_unicode(data: bytes) -> str:
    """GPT-2's mapping of bytes to printable characters."""
    return data.decode("latin-1").translate(_FROM_LATIN_1)


@dataclass
class ByteDecoder:
    """How a vocabulary's token strings map to bytes."""

    byte_level: bool = False  # one character per byte, as in GPT-2
    byte_fallback: bool = False  # `<0xE6>` is one byte, as in SentencePiece
    space: str = " "  # the mark that stands for a space
    drops_leading_space: bool = False  # encoding puts a space before the text, and decoding removes it

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Self:
        """Reads the `decoder` of a tokenizer.json."""
        decoder = cls()
        for step in spec.get("decoders", [spec]):
            match step:
                case {"type": "ByteLevel"}:
                    decoder.byte_level = True
                case {"type": "ByteFallback"}:
                    decoder.byte_fallback = True
                case {"type": "Replace", "pattern": {"String": mark}, "content": " "}:
                    decoder.space = mark
                case {"type": "Metaspace", "replacement": mark}:
                    decoder.space = mark
                    decoder.drops_leading_space = step.get("prepend_scheme") != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                    decoder.drops_leading_space = count == 1
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise ValueError(
                        f"its decoder is {step.get('type', 'missing')}, "
                        "and only byte-level BPE and SentencePiece decoders are supported"
                    )
        return decoder

    def to_bytes(self, token: str, *, added: bool) -> bytes:
        """Added tokens are matched in the raw text, so they are not written byte by byte."""
        if self.byte_level and not added:
            try:
                return codecs.charmap_encode(token, "strict", _TO_BYTES)[0]
            except UnicodeEncodeError:
                pass
        if self.byte_fallback and token[:3] == "<0x" and (fallback := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(fallback[1])
        return token.replace(self.space, " ").encode()
