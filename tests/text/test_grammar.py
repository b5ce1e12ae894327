import gc
import json
import random
import re
import weakref

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._text import Grammar, Tokenizer
from support.tokenizer import write_tokenizer

VOCAB_SIZE = 330  # padded beyond both tokenizers, and no multiple of 32
ENDS = {0, 2}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6, "deprecated": True},
        "not": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "not", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["Hello", "猫", None]}},
}


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def start(tokenizer, ends=ENDS, **constraint):
    return Grammar.compile(tokenizer, vocab_size=VOCAB_SIZE, eos_token_ids=ends, **constraint).matcher()


def allowed(matcher):
    mask = matcher.mask()
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def outputs(tokenizer, count, **constraint):
    """Random walks, each step of which first tries a few draft tokens and takes them back."""
    rng = random.Random(0)
    for _ in range(count):
        matcher, data = start(tokenizer, **constraint), b""
        while True:
            options, depth = allowed(matcher), rng.randrange(4)
            for _ in range(depth):
                matcher.advance(rng.choice(allowed(matcher)))
            matcher.rollback(depth)
            assert allowed(matcher) == options
            assert matcher.finished == (set(options) == ENDS)
            if (token := rng.choice(options)) in ENDS:
                break
            assert token not in tokenizer.special_token_ids
            assert token < tokenizer.size
            matcher.advance(token)
            data += tokenizer.token_bytes(token)
        yield data.decode()


@pytest.mark.parametrize("schema", [PERSON, json.dumps(PERSON)], ids=["mapping", "text"])
def test_json_fits_the_schema(tokenizer, schema):
    for text in outputs(tokenizer, 8, json_schema=schema):
        person = json.loads(text)
        assert list(person) == ["name", "not", "pets"]
        assert len(person["name"]) <= 6
        assert 18 <= person["not"] <= 99
        assert len(person["pets"]) <= 2
        assert set(person["pets"]) <= {"Hello", "猫", None}


def test_text_fits_the_regex(tokenizer):
    regex = r"Hello( world)?/[0-9]{1,3}[é日]?"
    texts = set(outputs(tokenizer, 20, regex=regex))
    assert len(texts) > 10
    assert all(re.fullmatch(regex, text) for text in texts)


def test_choices_are_taken_literally(tokenizer):
    choice = ["", "a.b|c", "\n/\\", "日本", "[<|im_end|></s>]", " Hello"]
    assert set(outputs(tokenizer, 60, choice=choice)) == set(choice)


def test_end_tokens_are_allowed_exactly_when_the_output_is_complete(byte_level):
    hello, world = byte_level.encode("Hello world", add_special_tokens=False)
    matcher = start(byte_level, regex="Hello( world)?")
    assert (allowed(matcher), matcher.finished) == ([hello], False)
    matcher.advance(hello)
    assert ENDS | {world} <= set(allowed(matcher))
    assert not matcher.finished
    for last in (world, 0, 2):
        matcher.advance(last)
        assert (allowed(matcher), matcher.finished) == ([0, 2], True)
        matcher.rollback(1)
        assert matcher.accepts(world)


def test_a_model_without_end_tokens_still_finishes(byte_level):
    matcher = start(byte_level, ends=(), choice=["Hello"])
    matcher.advance(*allowed(matcher))
    assert (allowed(matcher), matcher.finished) == ([], True)


def test_text_that_no_token_can_spell_is_an_error(byte_level):
    with pytest.raises(CorewiseError, match="no token for"):
        start(byte_level, ends={3 + ord("!")}, choice=["!"])


def test_the_longest_chain_of_references_compiles(byte_level):
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(332)}
    matcher = start(byte_level, json_schema={"$defs": links | {"332": {}}, "$ref": "#/$defs/0"})
    assert matcher.accepts(3 + ord("{"))


def test_a_refused_token_changes_nothing(byte_level):
    matcher = start(byte_level, choice=["Hello"])
    [hello] = allowed(matcher)
    assert not any(matcher.try_advance(token) for token in range(-1, 400) if token != hello)
    with pytest.raises(CorewiseError, match="does not allow token 2"):
        matcher.advance(2)
    assert matcher.try_advance(hello)


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"whitespace_pattern": r"\s+", "lenient": True}}])
def test_json_whitespace_is_bounded(byte_level, options):
    matcher = start(byte_level, json_schema={"type": "object"} | options)
    taken = [matcher.try_advance(3 + byte) for byte in b'{"a":1\n' + b" " * 21 + b"\n\t}"]
    assert taken == [True] * 27 + [False] * 3 + [True]


def test_matchers_are_independent_and_the_cache_lets_tokenizers_go(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    alive = weakref.ref(tokenizer)
    grammar = Grammar.compile(tokenizer, vocab_size=VOCAB_SIZE, eos_token_ids=ENDS, choice=["Hello"])
    first, second = grammar.matcher(), grammar.matcher()
    del tokenizer, grammar
    first.advance(*allowed(first))
    assert (first.finished, second.finished) == (True, False)
    del first, second
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": 3}, "must be a string"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "[^\\s\\S]"}, "matches no text"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "(a)\\1"}, "backreference"),
        ({"regex": "a" * 5001}, "over the limit of 5,000"),
        ({"choice": ["a" * 100_001]}, "over the limit of 100,000"),
        ({"json_schema": {"pattern": "a" * 5001}}, "over the limit of 5,000"),
        ({"json_schema": {"anyOf": [{}] * 1000}}, "1,001 objects, over the limit"),
        ({"choice": "yes"}, "list of one or more strings"),
        ({"choice": []}, "list of one or more strings"),
        ({"choice": ["\ud800"]}, "lone surrogate"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": '{"const": "\\ud800"}'}, "lone surrogate"),
        ({"json_schema": int}, "mapping or JSON text"),
        ({"json_schema": {"const": {1}}}, "only JSON values"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "levels deep"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "'uniqueItems' at #,"),
        ({"json_schema": {"properties": {"a": {"anyOf": [{"contains": {}}]}}}}, "at #/properties/a/anyOf/0"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "allows no value at #,"),
        (
            {"json_schema": {"required": ["a"], "type": "object", "properties": {"a": {"$ref": "#"}}}},
            "no value",
        ),
        ({"json_schema": {"type": "array", "minItems": 1, "items": {"enum": []}}}, "no value at #/items,"),
        ({"json_schema": {"type": "string", "pattern": "^a$", "minLength": 2}}, "no value"),
        (
            {"json_schema": {"items": {"pattern": "(?=a)"}}},
            "pattern at #/items: it uses look-around",
        ),
        (
            {"json_schema": {"patternProperties": {"(": {}}}},
            r"not a valid regular expression \(unclosed group",
        ),
        (
            {"json_schema": {"type": "object", "patternProperties": {"^[ab]$": {}}, "minProperties": 3}},
            "no value",
        ),
        ({"json_schema": {"type": "integer", "multipleOf": 1_000_003}}, "closer minimum and maximum"),
        ({"json_schema": {"allOf": [{"anyOf": [{"minimum": 1}, {"minimum": 2}]}] * 20}}, "multiplied out"),
        ({"json_schema": '{"maximum": NaN}'}, "only JSON values"),
        ({"json_schema": {"type": "text"}}, "'text' as type at #. It must be one or more of array,"),
        ({"json_schema": {"minLength": -1}}, "-1 as minLength"),
        ({"json_schema": {"multipleOf": 0}}, "a number above 0"),
        ({"json_schema": {"required": True}}, "a list of names"),
        ({"json_schema": {"properties": []}}, "an object of schemas"),
        ({"json_schema": {"properties": {"a": "string"}}}, "at #/properties/a, where a schema must be"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "does not exist"),
        ({"json_schema": {"$ref": "#"}}, "defines # as itself"),
    ],
)
def test_bad_constraints(byte_level, constraint, message):
    with pytest.raises(CorewiseError, match=message):
        start(byte_level, **constraint)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(\w{1,30} ?){1,500}",
        r"Summary: (?:\S+\s*){2001}",
        r"((a{1,20} ?){1,20},?){1,20}",
        r"(a|(\d{1,99},?){99,})",
    ],
)
def test_a_very_ambiguous_regex_is_refused_before_the_first_token(byte_level, pattern):
    for constraint in (
        {"regex": pattern},
        {"json_schema": {"pattern": pattern}},
        {"json_schema": {"patternProperties": {pattern: {}}}},
    ):
        with pytest.raises(CorewiseError, match="can divide one text in many ways"):
            start(byte_level, **constraint)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+( \w+){0,999}", r"(\w{1,30} ){1,500}", r"(.{1,99999}\n)+", r"(\w+ ?){1,500}", r"(\w+ ?)+"),
        *(r"(\w{1,900} ?)?", r"\w{1,900}(\w+ ?){1,400}", r"[(]?\w+ ?[)]{1,3000}"),
        *(r"([a-z]{1,20} ?){1,100}", r"(a|\x{1000}|b{99999}){1,3000}"),
    ],
)
def test_large_bounds_alone_are_no_reason_to_refuse(byte_level, pattern):
    assert start(byte_level, regex=pattern).accepts(3 + ord("a"))
