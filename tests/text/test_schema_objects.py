"""Which keys an object may have, and in which order."""

import itertools
import json
import random
import tracemalloc

import pytest

from support.masks import Model

ONE = {"const": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def listing(names, **rules):
    return {"type": "object", "properties": dict.fromkeys(names, ONE)} | rules


def text_of(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize(
    ("schema", "form"),
    [
        (listing("ab"), "%s"),
        ({"$ref": "#/$defs/a", "$defs": {"a": listing("ab")}}, "%s"),
        ({"items": listing("ab")}, "[%s]"),
        ({"additionalProperties": {"anyOf": [listing("ab"), {"type": "null"}]}}, '{"x": %s}'),
        ({"allOf": [listing("a"), listing("b")]}, "%s"),
        (listing("a") | {"$ref": "#/$defs/b", "$defs": {"b": listing("b")}}, "%s"),
        ({"$ref": "#/$defs/a", "$defs": {"a": listing("a")}} | listing("b"), "%s"),
        (listing("a", anyOf=[listing("b"), listing("d")]), "%s"),
        ({"allOf": [{"properties": {"x": listing(key)}} for key in "ab"]}, '{"x": %s}'),
        (listing("a", required=["b"]), "%s"),
        (listing("a", patternProperties={"^b": ONE}), "%s"),
    ],
)
def test_an_object_that_lists_properties_gets_no_others(model, schema, form):
    nested = {"properties": {"y": {key: schema[key] for key in schema if key != "$defs"}}}
    call = model.call(nested | {"$defs": schema.get("$defs", {})})
    for matcher, whole in ((model.answer(schema), form), (call, f'{{"y": {form}}}')):
        assert model.allows(matcher, whole % text_of("ab"))
        assert not model.allows(matcher, whole % text_of("abc"))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        listing(""),
        listing("a", additionalProperties=True),
        listing("a", minProperties=2),
        {"allOf": [listing("a"), {"additionalProperties": ONE}]},
    ],
)
def test_an_object_that_lists_none_or_speaks_of_others_is_open(model, schema):
    assert model.allows(model.answer(schema), text_of("abc"))


@pytest.mark.parametrize(
    "others", [{}, {"additionalProperties": ONE}, {"patternProperties": {"^[xy]$": ONE}}]
)
@pytest.mark.parametrize(("least", "most"), [(0, None), (2, None), (0, 2), (3, 3)])
@pytest.mark.parametrize("required", ["", "b"])
def test_every_sequence_of_keys(model, required, least, most, others):
    """Answers keep the schema's order, and arguments take any. Neither can get stuck on the way."""
    schema = listing("abc", required=list(required), minProperties=least, **others)
    schema |= {"maxProperties": most} if most else {}
    answer, call = model.answer(schema), model.call(schema)
    for keys in (keys for count in range(4) for keys in itertools.product("abcx", repeat=count)):
        known = bool(others) or "x" not in keys
        fits = known and set(required) <= set(keys) and least <= len(set(keys)) == len(keys) <= (most or 9)
        assert model.allows(call, text_of(keys)) == fits, keys
        assert model.allows(answer, text_of(keys)) == (fits and list(keys) == sorted(keys)), keys
    rng = random.Random(0)
    texts = list(filter(None, (model.walk(matcher, rng, limit=150) for matcher in (answer, call) * 5)))
    assert len(texts) >= 5
    for text in texts:
        keys = [key for key, _ in json.loads(text, object_pairs_hook=list)]
        assert least <= len(set(keys)) == len(keys)


def test_an_optional_argument_may_follow_a_later_one_at_any_depth(model):
    read = {"properties": {"limit": {"type": "integer"}, "path": {"type": "string"}}, "required": ["path"]}
    assert model.allows(model.call(read), '{"path": "a", "limit": 3}')
    nested = model.call({"properties": {"files": {"items": read}}})
    assert model.allows(nested, '{"files": [{"path": "a", "limit": 3}, {"limit": 3, "path": "a"}]}')
    assert not model.allows(nested, '{"files": [{"limit": 3}]}')


@pytest.mark.parametrize(("count", "required"), [(64, 64), (65, 2), (70, 70)])
def test_many_arguments_come_in_any_order_and_once(model, count, required):
    names = [f"a{index}" for index in range(count)]
    matcher = model.call(listing(names, required=names[:required]))
    rng = random.Random(0)
    shuffled = rng.sample(names, count)
    assert model.allows(matcher, text_of(shuffled))
    assert not model.allows(matcher, text_of([*names[1:], "a1"]))
    assert not model.allows(matcher, text_of(names[1:]))
    model.write(matcher, text_of(names[:-1])[:-1])
    assert not model.write(matcher, ', "a1')[1]  # which could only become a repeat
    matcher = model.call(listing(names, required=names[:required]))
    keys = [key for key, _ in json.loads(model.walk(matcher, rng, limit=2000), object_pairs_hook=list)]
    assert len(set(keys)) == len(keys)
    assert set(names[:required]) <= set(keys)


def test_text_before_a_call_is_not_taken_for_json(model):
    tools = [{"name": "f", "parameters": {"minProperties": 2}}]
    matcher = model.formatter.prepare([{"role": "user", "content": "Hi"}], tools).grammar.matcher()
    before = '{"a": 1, "a": 1, "b [TOOL_CALLS]f[ARGS]'
    assert model.allows(matcher, before + text_of("ab"))
    assert not model.allows(matcher, before + text_of("aa"))


def test_a_long_key_takes_memory_in_proportion(model):
    matcher = model.answer({"type": "object"})
    start, _ = model.write(matcher, '{"a": 1, ')
    tracemalloc.start()
    try:
        taken, whole = model.write(matcher, '"' + "z" * 3000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert whole
    assert kept < 200 * taken
    matcher.rollback(taken)
    assert (model.allows(matcher, '"z": 1}'), model.allows(matcher, '"a": 1}')) == (True, False)
    matcher.rollback(start)
    assert model.allows(matcher, '{"a": 1}')
