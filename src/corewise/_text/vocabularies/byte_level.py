"""Byte-level BPE, as in GPT-2: patterns cut the text into words, and merges join each word's bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from corewise._text.vocabularies.vocabulary import Json, split


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    add_prefix_space: bool = (
        False  # a text that starts with no space gets one, and GPT-2's pattern comes after that
    )


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&[^\s]]+"
_THREE_DIGITS = "[0-9][0-9][0-9]"
# Groups of three, counted from the right. Only a number's start looks ahead, which keeps the match linear.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,3}"

_CASED_LETTER = (  # in the alphabets that DeepSeek V2 lists
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?{_CASED_LETTER}+",
    r"\s?[!-/:-~！-／：-～‘-‟、。]+",
    r"(?<!\s)\s+$",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, number: str) -> str:
    """Cuts camelCase. llama.cpp knows the case of ASCII letters only, and takes the others for either."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo granite-docling modern-bert roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((r"\p{N}", _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    "bloom": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_gpt4(r"\p{N}{1,3}"),), ignore_merges=True),
    "glm4 glm5": PreTokenizer((_gpt4(r"\p{N}{1,3}"),), ignore_merges=True),
    "chatglm-bpe smaug-bpe dbrx": PreTokenizer((_gpt4(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_gpt4(r"\p{N}"),)),
    "qwen35": PreTokenizer((_gpt4(r"\p{N}", letter=r"\p{L}\p{M}"),)),
    "gpt-4o llama4": PreTokenizer((_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "tekken pixtral": PreTokenizer((_by_case("", r"\p{N}"),), ignore_merges=True),
    "tekken-num3": PreTokenizer((_by_case("", _THOUSANDS),), ignore_merges=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names.split()}
"""By the name that GGUF files give in `tokenizer.ggml.pre`."""

SPACED_GPT2 = PreTokenizer((), add_prefix_space=True)


def pipeline(ids: Mapping[str, int], merges: Sequence[str], pre_tokenizer: PreTokenizer) -> Json:
    """Each merge is two tokens with a space between them."""
    add_prefix_space = pre_tokenizer.add_prefix_space
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": add_prefix_space,
    }
    return {
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*map(split, pre_tokenizer.patterns), to_bytes],
        },
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "ignore_merges": pre_tokenizer.ignore_merges,
        },
        "decoder": to_bytes,
    }


def check_merges(merges: Sequence[str], ids: Mapping[str, int]) -> None:
    """The library reports a part that is no token, but panics at some results that are none."""
    for merge in merges:
        if merge.replace(" ", "", 1) not in ids:
            raise ValueError(f"the merge {merge!r:.80} does not make a token")
