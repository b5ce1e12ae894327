import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise import CorewiseError
from corewise._text import IncrementalDetokenizer


def byte_tokens(data):
    return [3 + byte for byte in data]


def run(stream, tokens):
    return [*map(stream.push, tokens), stream.flush()]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("a€".encode(), ["a", "", "", "€", ""]),
        (b"a\xffb", ["a", "\ufffd", "b", ""]),
        (b"\xe2\x82a", ["", "", "\ufffda", ""]),
        (b"a\xf0\x9f", ["a", "", "", "\ufffd"]),
    ],
)
def test_split_and_invalid_characters(byte_level, sentencepiece, data, expected):
    for tokenizer in (byte_level, sentencepiece):
        assert run(IncrementalDetokenizer(tokenizer), byte_tokens(data)) == expected


def test_a_token_that_ends_one_character_and_starts_the_next(byte_level):
    tokens = byte_level.encode("日本", add_special_tokens=False)
    assert run(IncrementalDetokenizer(byte_level), tokens) == ["", "日", "", "本", ""]


@pytest.mark.parametrize(
    ("stop", "expected", "stopped"),
    [
        (["lo wo"], ["Hel", "", "", ""], True),
        (["or"], ["Hell", "o w", "", ""], True),
        (["ld", "wor"], ["Hello", " ", "", ""], True),
        (["Hello"], ["", "", "", ""], True),
        (["lo there"], ["Hel", "lo world", "!", ""], False),
        (["world!?"], ["Hello", " ", "", "world!"], False),
        ("wo", ["Hello", " ", "", ""], True),
    ],
)
def test_stop_strings(byte_level, stop, expected, stopped):
    stream = IncrementalDetokenizer(byte_level, stop)
    assert run(stream, byte_level.encode("Hello world!", add_special_tokens=False)) == expected
    assert stream.stopped == stopped


@pytest.mark.parametrize("name", ["<|im_start|>", "<|im_end|>"])
def test_a_stop_may_name_a_special_token(byte_level, name):
    stream = IncrementalDetokenizer(byte_level, [name, "lo there"])
    tokens = byte_level.encode(f"Hello{name} world", add_special_tokens=False)
    assert (run(stream, tokens), stream.stopped) == (["Hel", "lo", "", ""], True)


@pytest.mark.parametrize("stop", [[""], [7], ["a", None]])
def test_bad_stops(byte_level, stop):
    with pytest.raises(CorewiseError, match="at least one character"):
        IncrementalDetokenizer(byte_level, stop)


def test_only_end_and_padding_tokens_give_no_text(byte_level):
    assert run(IncrementalDetokenizer(byte_level), [1, 3 + 0xC3, 2, 400, 3 + 0xBC]) == [
        "<|im_start|>",
        "",
        "",
        "",
        "ü",
        "",
    ]


@pytest.mark.parametrize(
    ("prompt", "expected"), [("", "world Hello"), ("Hello</s>", "world Hello"), ("Hello", " world Hello")]
)
def test_the_leading_space_depends_on_the_prompt(sentencepiece, prompt, expected):
    stream = IncrementalDetokenizer(sentencepiece, [], sentencepiece.encode(prompt, add_special_tokens=True))
    assert "".join(run(stream, sentencepiece.encode("world Hello", add_special_tokens=False))) == expected


@settings(derandomize=True, max_examples=150, deadline=None)
@given(tokens=st.lists(st.integers(2, 330)))
def test_pieces_join_into_the_whole_text(byte_level, sentencepiece, tokens):
    for tokenizer in (byte_level, sentencepiece):
        assert "".join(run(IncrementalDetokenizer(tokenizer, ["never"]), tokens)) == tokenizer.decode(tokens)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(text=st.text("abé", max_size=20), stop=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_stops_match_a_search_of_each_prefix(byte_level, text, stop):
    prefixes = (text[:end] for end in range(len(text) + 1))
    seen = next((prefix for prefix in prefixes if any(string in prefix for string in stop)), text)
    expected = seen[: min((seen.index(string) for string in stop if string in seen), default=None)]
    assert "".join(run(IncrementalDetokenizer(byte_level, stop), byte_tokens(text.encode()))) == expected


def test_no_more_is_held_than_a_stop_string_needs(byte_level):
    pieces = run(IncrementalDetokenizer(byte_level, ["aaab"]), byte_tokens(b"a" * 5000))
    assert pieces == [""] * 3 + ["a"] * 4997 + ["aaa"]
