import json
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise import CorewiseError
from corewise._text import Tokenizer
from support.tokenizer import as_gguf_metadata, write_sentencepiece_tokenizer, write_tokenizer


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pieces(tokenizer, text, *, add_special_tokens=False):
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return [tokenizer.token_bytes(token) for token in ids]


def test_byte_level_tokens(byte_level):
    assert (byte_level.size, byte_level.eos_token_ids, byte_level.bos_token_id) == (320, {2}, None)
    assert [byte_level.token_bytes(3 + byte) for byte in range(256)] == [bytes([b]) for b in range(256)]
    assert pieces(byte_level, "Hello world€<|im_end|>") == [
        b"Hello",
        b" world",
        b"\xe2\x82",
        b"\xac",
        b"<|im_end|>",
    ]


def test_sentencepiece_tokens(sentencepiece):
    assert (sentencepiece.eos_token_ids, sentencepiece.bos_token_id) == ({2}, 1)
    assert pieces(sentencepiece, "Hello éü") == [b" Hello", b" ", "é".encode(), b"\xc3", b"\xbc"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_decoding_undoes_encoding(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=True)) == text


@pytest.mark.parametrize("token", [320, 50_000, 2**40, -1])
def test_ids_outside_the_vocabulary_have_no_bytes(byte_level, token):
    assert byte_level.token_bytes(token) == b""
    assert byte_level.decode([3 + ord("a"), token, 2]) == "a"


@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_there_is_one_bos(sentencepiece, text):
    assert pieces(sentencepiece, text, add_special_tokens=True) == [b"<s>", b" Hello"]


@pytest.mark.parametrize("legacy_layout", [True, False])
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, b" Hello</s>world"),
        ({"legacy": True}, b" Hello</s> world"),
        ({"add_prefix_space": False}, b"Hello</s>world"),
    ],
)
def test_llama_spaces_follow_the_config(tmp_path, legacy_layout, config, expected):
    write_sentencepiece_tokenizer(
        tmp_path, legacy_layout=legacy_layout, tokenizer_class="LlamaTokenizer", **config
    )
    tokenizer = Tokenizer.load(tmp_path)
    assert b"".join(pieces(tokenizer, "Hello</s>world")) == expected
    assert tokenizer.drops_leading_space == expected.startswith(b" ")


def test_stored_truncation_and_padding_are_off(tmp_path):
    write_tokenizer(tmp_path)
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "x",
    }
    edit(tmp_path / "tokenizer.json", truncation=truncation, padding=padding)
    assert pieces(Tokenizer.load(tmp_path), "1234") == [b"1", b"2", b"3", b"4"]


def test_tokens_added_only_in_the_config(tmp_path, byte_level):
    write_tokenizer(tmp_path)
    added = {"321": {"content": "<é>", "special": False}, "320": {"content": "<|end|>", "special": True}}
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, eos_token={"content": "<|end|>"})
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("<é><|end|>", add_special_tokens=False) == [321, 320]
    assert (tokenizer.size, tokenizer.eos_token_ids, tokenizer.decode([321, 320])) == (322, {320}, "<é>")
    assert tokenizer.fingerprint != byte_level.fingerprint


def test_control_tokens_need_not_be_flagged_special(tmp_path):
    write_tokenizer(tmp_path)
    names = ["<tool_call>", "</think>", "<｜User｜>", "[INST]", "    ", "<table>", "</h1>", "/nothink"]
    added = {str(320 + index): {"content": name, "special": False} for index, name in enumerate(names)}
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    assert Tokenizer.load(tmp_path).control_ids == {0, 1, 2, 320, 321, 322, 323}


def test_missing_ids_are_padding_and_holes(tmp_path, byte_level):
    assert (byte_level.missing_ids(320), byte_level.missing_ids(323)) == ([], [320, 321, 322])
    write_tokenizer(tmp_path)
    metadata = as_gguf_metadata(tmp_path, padding=2)
    metadata["tokenizer.ggml.token_type"][3] = 5  # unused
    assert Tokenizer.load(metadata).missing_ids(323) == [3, 320, 321, 322]


def test_older_models_name_their_tokens_in_another_file(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert Tokenizer.load(tmp_path).eos_token_ids == set()
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    assert Tokenizer.load(tmp_path).eos_token_ids == {0}


def test_fingerprint_depends_on_the_meaning_of_ids_alone(tmp_path, byte_level):
    write_tokenizer(tmp_path, chat_template=None)
    edit(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert Tokenizer.load(tmp_path).fingerprint == byte_level.fingerprint
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"1": model["vocab"]["2"], "2": model["vocab"]["1"]}
    edit(tmp_path / "tokenizer.json", model=model)
    assert Tokenizer.load(tmp_path).fingerprint != byte_level.fingerprint


def test_a_hopeless_text_is_refused_untokenized(byte_level):
    assert len(byte_level.encode("<|endoftext|>" * 50, add_special_tokens=False, limit=50)) == 50
    with pytest.raises(CorewiseError, match=r"at least 1,000,000 tokens .* holds 2,048"):
        byte_level.encode("x" * 13_000_000, add_special_tokens=False, limit=2048)


def test_other_threads_run_while_a_long_text_is_encoded(byte_level):
    """With no switch forced on it, the encoding thread lets this one run only if it frees the GIL itself."""
    text = "Hello world\n" * 30_000

    def is_overtaken():
        ids = []
        worker = threading.Thread(
            target=lambda: ids.extend(byte_level.encode(text, add_special_tokens=False))
        )
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1000)
        try:
            worker.start()
            unfinished = not ids
        finally:
            sys.setswitchinterval(interval)
        worker.join()
        assert ids == byte_level.encode("Hello world\n", add_special_tokens=False) * 30_000
        return unfinished

    assert any(is_overtaken() for _ in range(20))  # on a busy machine, this thread may wake too late


def test_lone_surrogates_are_an_error(byte_level):
    with pytest.raises(CorewiseError, match=r"character 2 is the lone surrogate U\+DCFF"):
        byte_level.encode("ab\udcff", add_special_tokens=False)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no tokenizer.json"),
        (lambda path: path.write_text(""), "Cannot load"),
        (lambda path: path.write_text(path.read_text()[:900]), "Cannot load"),
        (lambda path: edit(path, model={"type": "BPE", "vocab": {}, "merges": [["a", "b"]]}), "Cannot load"),
        (
            lambda path: edit(path, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True}),
            "WordPiece",
        ),
        (lambda path: path.with_name("tokenizer_config.json").write_text("{"), "not valid JSON"),
        (lambda path: edit(path.with_name("tokenizer_config.json"), added_tokens_decoder=[1]), "Cannot load"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    write_tokenizer(tmp_path)
    damage(tmp_path / "tokenizer.json")
    with pytest.raises(CorewiseError, match=message):
        Tokenizer.load(tmp_path)


def test_loading_imports_neither_jinja_nor_llguidance(tmp_path):
    write_tokenizer(tmp_path)
    script = """
import pathlib, sys
from corewise._text import ChatTemplate, Tokenizer
folder = pathlib.Path(sys.argv[1])
Tokenizer.load(folder), ChatTemplate.load(folder)
assert not {"jinja2", "llguidance"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
