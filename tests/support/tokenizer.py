"""Tiny tokenizers, written as a model's folder holds them."""

import json
from pathlib import Path
from typing import Any

import numpy as np

VOCAB_SIZE = 320
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# Each merge is `left+right`, with `_` for a space.
_ENGLISH = """
    _+t h+e _+a i+n _t+he e+r o+n r+e _+s _+w a+t e+n _+o _+c i+s o+r e+s i+t _+b a+n _+f _+p in+g e+d
    o+u a+l a+r _+m _o+f _+in _t+o n+d _a+nd _+d i+c l+e i+on _+h l+l _+is s+t _+l _+y _y+ou _t+h _th+at
    e+ll H+ell Hell+o l+d _w+or _wor+ld _+_
"""
_MULTIBYTE = [
    (b"\xc3", b"\xa9"),  # é, whole
    (b" ", b"\xc3"),  # a space and half of ü
    (b"\xe2", b"\x82"),  # two thirds of €
    (b"\xe6", b"\x97"),  # two thirds of 日
    (b"\xa5", b"\xe6"),  # the end of 日 and the start of 本
    (b"\xf0", b"\x9f"),  # the first half of an emoji
    (b"\x98", b"\x80"),  # the second half of 😀
    (b"\n", b"\n"),
]


def write_tokenizer(folder: Path, *, chat_template: str | None = CHATML) -> None:
    """A byte-level BPE like SmolLM2's: three special tokens, byte `b` at id `3 + b`, then 61 merges."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pairs = [merge.encode().replace(b"_", b" ").split(b"+") for merge in _ENGLISH.split()]
    merges = [[_spell(left), _spell(right)] for left, right in [*pairs, *_MULTIBYTE]]
    tokens = [*specials, *(_spell(bytes([byte])) for byte in range(256)), *map("".join, merges)]
    assert len(set(tokens)) == VOCAB_SIZE
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    pipeline = {"pre_tokenizer": byte_level, "decoder": byte_level}
    config = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": chat_template}
    _write(folder, _bpe(tokens, merges, specials) | pipeline, config)


def write_sentencepiece_tokenizer(folder: Path, *, legacy_layout: bool = True, **config: Any) -> None:
    """A BPE like Llama 2's: `<unk>`, `<s>`, `</s>`, fallback byte `b` at id `3 + b`, and `▁` for a space.

    Older files mark spaces with a normalizer, newer ones with the Metaspace pre-tokenizer.
    """
    specials = ["<unk>", "<s>", "</s>"]
    pairs = "▁+H l+l e+ll ▁H+ell ▁Hell+o ▁+w o+r l+d ▁w+or ▁wor+ld"
    merges = [pair.split("+") for pair in pairs.split()]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hdelorwé", *map("".join, merges)]
    spec = _bpe(tokens, merges, specials)
    spec["model"] |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    if legacy_layout:
        mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark]}
    else:
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        spec["pre_tokenizer"] = metaspace
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec["decoder"] = {"type": "Sequence", "decoders": decoders}
    _write(folder, spec, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | config)


def add_tokens(folder: Path, names: list[str], **flags: bool) -> None:
    """Appends those that the tokenizer in `folder` lacks. They are special unless `flags` say otherwise."""
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    added = spec["added_tokens"]
    known = {*spec["model"]["vocab"], *(token["content"] for token in added)}
    new = (name for name in names if name not in known)
    added += [added[0] | flags | {"id": id, "content": name} for id, name in enumerate(new, len(known))]
    (folder / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")


def as_gguf_metadata(folder: Path, *, padding: int = 0) -> dict[str, Any]:
    """Either of the above as llama.cpp's converter stores it, with `padding` unused tokens at the end."""
    spec, config = (
        json.loads((folder / f"{name}.json").read_text("utf-8")) for name in ("tokenizer", "tokenizer_config")
    )
    model, count = spec["model"], len(spec["model"]["vocab"])
    added = [token["content"] for token in spec["added_tokens"] if token["id"] >= count]
    tokens = [*model["vocab"], *added, *(f"[PAD{count + index}]" for index in range(padding))]
    kinds = np.array([3] * 3 + [1] * (count - 3) + [3] * len(added) + [5] * padding, np.int32)
    fields = {"tokens": tokens, "token_type": kinds}
    fields |= {f"{role}_token_id": tokens.index(config[f"{role}_token"]) for role in ("bos", "eos")}
    if model.get("byte_fallback"):
        kinds[0], kinds[3:259] = 2, 6
        fields |= {"model": "llama", "scores": -np.arange(len(tokens), dtype=np.float32)}
    else:
        fields |= {"model": "gpt2", "pre": "gpt-2", "merges": list(map(" ".join, model["merges"]))}
    template = {"tokenizer.chat_template": config["chat_template"]} if config.get("chat_template") else {}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | template


def _spell(data: bytes) -> str:
    """Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def _bpe(tokens: list[str], merges: list[list[str]], specials: list[str]) -> dict[str, Any]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": tokens.index(token), "content": token, **flags} for token in specials],
        **dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"]),
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }


def _write(folder: Path, spec: dict[str, Any], config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    (folder / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
