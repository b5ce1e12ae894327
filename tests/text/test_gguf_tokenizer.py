"""Tokenizers and templates from a GGUF's metadata. `benchmarks.tokens` compares real ones with llama.cpp."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._text import ChatTemplate, Tokenizer
from corewise._text.backend import BYTE_LEVEL_ALPHABET, bytes_to_unicode
from support.text_checks import SAMPLE, check_streams_and_grammars
from support.tokenizer import as_gguf_metadata, write_sentencepiece_tokenizer, write_tokenizer

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
HI = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def gpt2(tmp_path):
    write_tokenizer(tmp_path)
    return as_gguf_metadata(tmp_path, padding=4)


@pytest.fixture
def llama(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    return as_gguf_metadata(tmp_path, padding=4)


def changed(metadata, **fields):
    """None removes a key."""
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def extended(metadata, kinds, score=0.0):
    tokens, old = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    scores = np.append(metadata.get("tokenizer.ggml.scores", old), [score] * len(kinds))
    return changed(
        metadata, tokens=[*tokens, *kinds], token_type=np.append(old, [*kinds.values()]), scores=scores
    )


def pieces(metadata, text, *, add_special_tokens=False):
    tokenizer = Tokenizer.load(metadata)
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return "|".join(tokenizer.token_bytes(token).decode() for token in ids)


def test_gemma4_merges_pieces_by_a_list_and_always_starts_with_bos(llama):
    metadata = extended(llama, {"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED})
    metadata = changed(metadata, model="gemma4", merges=["o r", "▁ w", "▁w or"], add_bos_token=False)
    text = "Hello world\n<turn|>"
    assert pieces(metadata, text, add_special_tokens=True) == "<s>|H|e|l|l|o| wor|l|d|\n|<turn|>"
    tokenizer = Tokenizer.load(metadata)
    assert tokenizer.eos_token_ids == {2, 282, 283}
    assert tokenizer.decode(tokenizer.encode(f" {SAMPLE}", add_special_tokens=False)) == f" {SAMPLE}"


@pytest.mark.parametrize(("name", "original"), [("gpt2", "byte_level"), ("llama", "sentencepiece")])
def test_a_converted_tokenizer_equals_its_original(request, name, original):
    ours, original = Tokenizer.load(request.getfixturevalue(name)), request.getfixturevalue(original)
    for text in (SAMPLE, " Hello</s>world<|im_end|> the", ""):
        assert ours.encode(text, add_special_tokens=True) == original.encode(text, add_special_tokens=True)
    assert ours.fingerprint == original.fingerprint
    assert ours.token_bytes(original.size) == b""
    check_streams_and_grammars(ours)


def test_padding_of_an_older_type_leaves_the_fingerprint_alone(gpt2, byte_level):
    gpt2["tokenizer.ggml.token_type"][-4:] = USER_DEFINED
    assert Tokenizer.load(gpt2).fingerprint == byte_level.fingerprint
    assert Tokenizer.load(extended(gpt2, {"<new>": USER_DEFINED})).fingerprint != byte_level.fingerprint


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|S| myCar|`/|\n | 12345|.| a"),
        ("smollm", "He|'|S| myCar|`/|\n  |1|2|3|4|5|.| a"),
        ("falcon", "He|'|S| myCar|`/|\n | |123|45|.| a"),
        (None, "He|'|S| myCar|`|/|\n | |123|45|.| a"),
        ("bloom", "He'S| myCar`/|\n | 12345|.| a"),
        ("chatglm-bpe", "He|'S| myCar|`/\n| | |123|45|.| a"),
        ("qwen2", "He|'S| myCar|`/\n| | |1|2|3|4|5|.| a"),
        ("gpt-4o", "He'S| my|Car|`/\n| | |123|45|.| a"),
        ("tekken", "He|'S| my|Car|`/\n| | |1|2|3|4|5|.| a"),
        ("tekken-num3", "He|'S| my|Car|`/\n| | |12|345|.|678|901| |2|345| a"),
        ("lfm2", "He|'S| myCar|`/\n| | |123|45|.| a"),
        ("qwen2", "a|\u0301b|!\u0301"),
        ("qwen35", "a\u0301b|!\u0301|1|2"),
        ("deepseek-llm", "He|'|S| myCar|`/|\n|  |12345|.| a| |天気|\t "),
        ("deepseek-v3", "He|'S| myCar|`/\n|  |123|45|.a| |天気の|b"),
    ],
)
def test_words(pre, words):
    """Any two neighbours merge here, so the tokens are the words."""
    text = bytes_to_unicode(words.replace("|", "").encode())
    triples = itertools.combinations(range(len(text) + 1), 3)
    pairs = dict.fromkeys((text[start:cut], text[cut:end]) for start, cut, end in triples)
    tokens = list(dict.fromkeys([*BYTE_LEVEL_ALPHABET, *map("".join, pairs)]))
    metadata = changed({}, model="gpt2", pre=pre, tokens=tokens, merges=list(map(" ".join, pairs)))
    assert pieces(changed(metadata, add_bos_token=False), words.replace("|", "")) == words


@pytest.mark.parametrize(
    ("pre", "expected"), [("llama-bpe", "xyz"), ("glm4", "xyz"), ("chatglm-bpe", "x|y|z")]
)
def test_some_families_take_a_whole_word_without_merges(gpt2, pre, expected):
    assert pieces(changed(extended(gpt2, {"xyz": NORMAL}), pre=pre), "xyz") == expected


def test_smollm3_takes_whole_words_as_its_tokenizer_json_does(gpt2):
    metadata = changed(extended(gpt2, {"xyz": NORMAL}), pre="smaug-bpe")
    assert pieces(metadata, "xyz") == "x|y|z"
    assert pieces(metadata | {"general.architecture": "smollm3"}, "xyz") == "xyz"


def test_the_end_of_a_message_in_muse_glimmer_does_not_end_the_answer(gpt2):
    metadata = changed(extended(gpt2, {"<|eom|>": CONTROL, "<|eot|>": CONTROL}), eom_token_id=324)
    assert Tokenizer.load(metadata).eos_token_ids == {0, 2, 325}


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("llama", {}, "<s>| Hello|</s>| world"),
        ("llama", {"bos_token_id": None, "eos_token_id": None}, "<s>| Hello|</s>| world"),
        ("llama", {"add_bos_token": False, "add_eos_token": True}, " Hello|</s>| world|</s>"),
        ("llama", {"add_space_prefix": False}, "<s>|H|ell|o|</s>|w|or|ld"),
        ("gpt2", {"pre": "llama-bpe"}, "<|im_start|>|Hello|<|/|s|>|w|or|ld"),
        ("gpt2", {"pre": "llama-bpe", "add_bos_token": False}, "Hello|<|/|s|>|w|or|ld"),
    ],
)
def test_what_is_put_round_a_text(request, name, fields, expected):
    metadata = changed(request.getfixturevalue(name), **fields)
    assert pieces(metadata, "Hello</s>world", add_special_tokens=True) == expected


def test_equal_scores_merge_from_the_left(llama):
    metadata = extended(llama, dict.fromkeys(["▁▁", "▁▁▁▁", "▁▁▁"], NORMAL), score=-1e9)
    assert pieces(metadata, "       Hello") == "    |   | Hello"


def test_phi3_swallows_whitespace_after_its_added_tokens(llama):
    metadata = extended(llama, {"<|user|>": CONTROL})
    assert pieces(metadata, "<|user|>\nHello") == "<|user|>| |\n|H|ell|o"
    phi3, kept = metadata | {"general.name": "Phi3"}, "<|user|>\x1c<s> <b> "
    assert pieces(phi3, "<|user|>\nHello") == "<|user|>| Hello"
    assert pieces(phi3, kept) == pieces(metadata, kept)


@pytest.mark.parametrize(
    ("kinds", "ends", "shown"),
    [
        ({"<end_of_turn>": NORMAL, "<think>": USER_DEFINED, "</s>": NORMAL}, {324}, "<think></s>"),
        ({"<|end|>": USER_DEFINED, "<|user|>": CONTROL, "</s>": CONTROL}, {324, 326}, ""),
        (dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL), {325, 326}, ""),
    ],
)
def test_end_tokens_and_hidden_tokens(gpt2, kinds, ends, shown):
    tokenizer = Tokenizer.load(extended(gpt2, kinds))
    assert tokenizer.encode("".join(kinds), add_special_tokens=False) == [324, 325, 326]
    assert (tokenizer.eos_token_ids, tokenizer.decode([324, 325, 326])) == ({0, 2} | ends, shown)


@pytest.mark.parametrize(
    ("pre", "ends"), [("glm4", {324, 325}), ("chatglm-bpe", {324, 325}), ("dbrx", set())]
)
def test_only_glm_ends_where_the_next_turn_opens(gpt2, pre, ends):
    metadata = extended(gpt2, dict.fromkeys(["<|user|>", "<|observation|>"], CONTROL))
    assert Tokenizer.load(changed(metadata, pre=pre)).eos_token_ids == {0, 2} | ends


def test_a_declared_end_of_turn_ends_and_a_padding_token_is_still_text(gpt2):
    tokenizer = Tokenizer.load(changed(gpt2, eot_token_id=np.uint32(1), padding_token_id=3 + ord("!")))
    assert (tokenizer.eos_token_ids, tokenizer.decode([3 + ord("!")])) == ({0, 1, 2}, "!")


def test_chatglm3_finds_sop_only_after_gmask(llama):
    metadata = extended(llama, dict.fromkeys(["[gMASK]", "sop", "eop", "<|user|>"], CONTROL))
    metadata = changed(metadata, pre="chatglm-spm")
    expected = "[gMASK]|<sop>| |p|e|o|p|l|e"
    assert pieces(metadata, "people", add_special_tokens=True) == expected
    assert pieces(metadata, "[gMASK]soppeople", add_special_tokens=True) == expected


def test_templates(llama):
    assert ChatTemplate.load(llama) is None
    assert ChatTemplate.load(llama, "story").render(HI) == "Hello"
    llama["tokenizer.chat_template"] = "{{ bos_token + messages[0].content + eos_token }}"
    llama["tokenizer.chat_template.tool_use"] = "{{ tools[0].function.name + messages[0].content }}"
    template, tokenizer = ChatTemplate.load(llama), Tokenizer.load(llama)
    assert template.encode(tokenizer, HI) == tokenizer.encode("Hello</s>", add_special_tokens=True)
    assert template.render(HI, tools=[{"type": "function", "function": {"name": "now"}}]) == "nowHello"
    with pytest.raises(CorewiseError, match="chat_template is not a string"):
        ChatTemplate.load(llama | {"tokenizer.chat_template": ["x"]})


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gpt2", {"model": "rwkv"}, "'rwkv', and only gpt2, llama, gemma4"),
        ("gpt2", {"pre": "novel"}, "pre-tokenizer, 'novel', is not supported"),
        ("gpt2", {"tokens": None}, "tokens is missing"),
        ("gpt2", {"merges": None}, "merges is missing"),
        ("gpt2", {"merges": ["x y"]}, "'x y' does not make a token"),
        ("gpt2", {"tokens": ["a"] * 324}, "'a' has more than one id"),
        ("gpt2", {"tokens": ["\udcff"] * 324}, "other than UTF-8 text"),
        ("gpt2", {"tokens": [""] * 1_000_001}, "over the limit of 1,000,000"),
        ("gpt2", {"token_type": np.ones(5, np.int32)}, "not a list of 324 numbers"),
        ("gpt2", {"token_type": np.full(324, 7)}, "no type of token"),
        ("gpt2", {"eos_token_id": 324}, "eos_token_id names none of its 324 tokens"),
        ("gpt2", {"add_bos_token": True, "bos_token_id": None}, "no tokenizer.ggml.bos_token_id"),
        ("llama", {"add_bos_token": "no"}, "must be true or false"),
        ("llama", {"scores": np.full(282, np.nan)}, "NaN"),
    ],
)
def test_bad_metadata(request, name, fields, message):
    with pytest.raises(CorewiseError, match=message):
        Tokenizer.load(changed(request.getfixturevalue(name), **fields))


def test_tokens_whose_merges_would_take_gigabytes(llama):
    with pytest.raises(CorewiseError, match="too long for their merges"):
        Tokenizer.load(extended(llama, {"e" * length: NORMAL for length in range(2, 3000)}))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_fuzzed_metadata_works_or_is_refused(request, name):
    intact, draw = request.getfixturevalue(name), random.Random(0)
    junk = ["", " ", "a b", "a  b", "<0x41>", "\0", "日", "\ud800", "x" * 5000, -1, 5, 2**64 - 1, 1.5, True]
    junk += [[], ["a"], [["a"]], np.array([]), np.zeros((2, 2)), np.array([True])]
    keys = [*intact, "general.name", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.add_eos_token"]
    loaded = 0
    for _ in range(250):
        key = draw.choice(keys)
        value = intact.get(key)
        if isinstance(value, list | np.ndarray) and draw.random() < 0.8:
            value, choices = value.copy(), junk if isinstance(value, list) else range(-1, 8)
            value[draw.randrange(draw.choice([4, len(value)]))] = draw.choice(choices)
        else:
            value = draw.choice(junk)
        with contextlib.suppress(CorewiseError):
            ChatTemplate.load(intact | {key: value})
        with contextlib.suppress(CorewiseError):
            tokenizer = Tokenizer.load(intact | {key: value})
            ids = tokenizer.encode(SAMPLE, add_special_tokens=True)
            assert max(ids) < len(intact["tokenizer.ggml.tokens"])
            loaded += bool(tokenizer.decode(ids) and tokenizer.fingerprint)
    assert 20 < loaded < 230
