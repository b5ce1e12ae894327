"""A tool that is not strict fails no request. Its grammar takes every valid call, yet enforces much."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from corewise import CorewiseError
from support.chat_formats import MODELS, prompt_of, write_formatter
from support.masks import Model, say

USER = {"role": "user", "content": "Hi"}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
INTEGERS = {"type": "array", "items": INTEGER}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    models = ("hermes", "xml", "gemma", "python")
    return {model: write_formatter(tmp_path_factory.mktemp(model), model)[0] for model in models}


def holding(**properties):
    return {"type": "object", "properties": properties}


def nested(depth, wrap, innermost):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


# A schema, values that are allowed, and values that what is left of it still rules out.
RELAXED = {
    "uniqueItems": (INTEGERS | {"uniqueItems": True, "maxItems": 2}, [[1, 2]], [["a"], [1, 2, 3]]),
    "contains": (INTEGERS | {"contains": {"const": 1}, "minContains": 1}, [[2, 1]], [["a"]]),
    "propertyNames": (
        {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER},
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "oneOf": ({"oneOf": [INTEGER, {"type": "number", "maximum": 0}]}, [1, -0.5], [0.5, "a"]),
    "not": (STRING | {"not": {"const": "a"}}, ["b"], [1]),
    "look-ahead": (STRING | {"pattern": r"^(?!\.).*$", "format": "email"}, ["a@b.c"], ["a"]),
    "a word boundary": (STRING | {"pattern": r"\ba", "maxLength": 2}, ["a"], ["abc"]),
    "no regex": (STRING | {"pattern": "(", "minLength": 1}, ["a"], [""]),
    "an ambiguous regex": (STRING | {"pattern": r"^(\w{1,30} ?){1,500}$"}, ["a b"], [1]),
    "a pattern of keys": (
        holding(a=INTEGER) | {"patternProperties": {"^(?!a)": STRING}, "additionalProperties": False},
        [{"a": 1, "b": "c"}],
        [{"a": "c"}],
    ),
    "multipleOf": ({"type": "number", "multipleOf": 0.123456789, "minimum": 0}, [0.246913578], [-1]),
    "if": (holding(a=INTEGER) | {"if": True, "then": holding(b=STRING)}, [{"a": 1, "b": ""}], [{"a": ""}]),
    "dependencies": (holding(a=INTEGER) | {"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}], [{"a": ""}]),
    "unevaluatedProperties": (holding(a=INTEGER) | {"unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "a remote $ref": (holding(a=INTEGER) | {"$ref": "https://example.org/a"}, [{"b": 1}], [{"a": ""}]),
    "a missing $ref": ({"$ref": "#/$defs/gone", "type": "array"}, [[1]], [1]),
    "a $ref to itself": ({"$ref": "#/properties/x", "type": "string"}, ["a"], [1]),
    "a bad $id": ({"$id": "http://[#a"}, [1], []),
    "draft 3": (holding(a=INTEGER | {"required": True, "divisibleBy": 2}), [{"a": 2}], [{"a": ""}, {"b": 1}]),
    "an unknown type": ({"type": "str", "maxLength": 1}, ["a"], ["ab"]),
    "a type in capitals": ({"type": "STRING"}, ["a"], [1]),
    "nulls": (INTEGERS | {"maxItems": None, "enum": None, "format": None}, [[1]], [["a"]]),
    "a list of properties": ({"type": "object", "properties": [], "additionalProperties": False}, [{}], [1]),
    "no schema": ({"type": "array", "items": "string"}, [["a"]], [1]),
    "infinity": (INTEGER | {"minimum": 0, "maximum": float("inf"), "default": float("nan")}, [1], [-1]),
    "an enum of another type": ({"type": "array", "enum": ["a"]}, [["a"]], ["a"]),
    "an empty enum": (STRING | {"enum": []}, ["a"], [1]),
    "crossed bounds": (INTEGER | {"minimum": 2, "maximum": 1}, [1], ["a"]),
    "a required key that is ruled out": (
        holding(a=INTEGER) | {"required": ["b"], "additionalProperties": False},
        [{"b": 1}],
        [{"a": "", "b": 1}, {}],
    ),
    "a format against a pattern": (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30"], ["a"]),
    "depth": (nested(80, lambda inner: {"items": inner}, INTEGER), [nested(80, lambda x: [x], 1)], []),
    "too many parts": (
        {
            "type": "object",
            "allOf": [{"anyOf": [holding(a=True), {"required": [f"{n}"]}]} for n in range(30)],
        },
        [{"a": 1}],
        [1],
    ),
    "too many objects": (
        holding(**{f"p{n}": holding(a=INTEGER) for n in range(700)}),
        [{"p0": {"a": 1}, "p699": {"a": 1}}],
        [{"p0": {"a": ""}}, {"p699": 1}, {"q": 1}],
    ),
    "a long enum": (STRING | {"enum": [f"value {n}" for n in range(15_000)]}, ["value 14999"], [1]),
}


@pytest.mark.parametrize("case", RELAXED)
def test_only_what_cannot_be_enforced_is_given_up(model, case):
    schema, allowed, refused = RELAXED[case]
    parameters = holding(x=schema, y={"type": "string", "pattern": "^a$"}) | {"required": ["x"]}
    matcher = model.call(parameters)
    assert [x for x in allowed + refused if model.allows(matcher, json.dumps({"x": x}))] == allowed
    assert [y for y in "ab" if model.allows(matcher, json.dumps({"x": allowed[0], "y": y}))] == ["a"]
    with pytest.raises(CorewiseError, match=r"the tool f: .* strict to false"):
        model.formatter.prepare([USER], [{"name": "f", "parameters": parameters, "strict": True}])


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING | {"markdownDescription": "*a*", "enumNames": [], "errorMessage": {"type": 1}}, ["a"], [1]),
        (STRING | {"format": "path"}, ["a"], [1]),
        (STRING | {"format": "uuid4"}, ["a"], [1]),
        (STRING | {"nullable": True, "enum": ["a"]}, ["a", None], ["b"]),
        ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["a"]),
        ({"$ref": "#/components/schemas/0", "components": {"schemas": [INTEGER]}}, [1], ["a"]),
    ],
)
def test_annotations_are_fine_in_any_schema(model, schema, allowed, refused):
    matcher = model.answer(schema)
    assert [each for each in allowed + refused if model.allows(matcher, json.dumps(each))] == allowed


@pytest.mark.parametrize(
    "parameters",
    [True, [], 1, "{", '{"properties": {"a": {}}}', STRING, {"$ref": "#"}, {"not": {}}, {"enum": [1]}],
)
def test_any_parameters_allow_an_object(model, parameters):
    matcher = model.call(parameters)
    assert (model.allows(matcher, "{}"), model.allows(matcher, "1")) == (True, False)


def test_tools_that_outgrow_the_limits_cost_an_ordinary_one_nothing(model):
    wide = {"allOf": [{"anyOf": [{"required": [f"{i}a"]}, {"required": [f"{i}b"]}]} for i in range(20)]}
    tools = [{"name": f"f{n}", "parameters": wide} for n in range(40)]
    tools.append({"name": "g", "parameters": holding(a={"enum": [1]})})
    matcher = model.formatter.prepare([USER], tools).grammar.matcher()
    assert [a for a in (1, 2) if model.allows(matcher, f'[TOOL_CALLS]g[ARGS]{{"a": {a}}}')] == [1]


def test_a_schema_that_the_template_cannot_walk_is_shown_in_words(tmp_path):
    walking = "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}{{ p.type + ' ' }}"
    source = f"{{% if tools %}}{walking}{{% endfor %}}{{% endfor %}}{{% endif %}}{MODELS['hermes'][0]}"
    odd = holding(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"enum": ["Oslo"]}}}
    tools = [{"name": "f", "parameters": odd}, {"name": "g", "parameters": holding(b=INTEGER)}]
    turn = write_formatter(tmp_path, "hermes", source)[0].prepare([USER], tools)
    assert all(text in prompt_of(turn) for text in ("#/$defs/a", "Oslo", json.dumps(holding(b=INTEGER))))
    call = '<tool_call>{{"name": "f", "arguments": {{"a": "{}"}}}}</tool_call>'
    assert [city for city in ("Oslo", "Rome") if say(turn, call.format(city))] == ["Oslo"]


TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def random_value(rng, depth):
    kind = rng.choice(["scalar"] + ["array", "object"] * (depth > 0))
    if kind == "scalar":
        return rng.choice([None, True, 0, -7, 12, 2.5, "a", "ab c", "Oslo"])
    values = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return values if kind == "array" else dict(zip(rng.sample("abcd", 3), values, strict=False))


def schema_of(value, rng):
    """A random schema that `value` satisfies. An object's keys are all listed, though maybe not plainly."""
    schema = {"type": TYPES.get(type(value), "object")}
    extras = [{"not": {"const": "never"}}, {"enumNames": ["a"]}, {"format": "path"}, {"nullable": True}]
    if isinstance(value, dict):
        members = {key: schema_of(each, rng) for key, each in value.items()}
        apart = dict([members.popitem()]) if members and rng.random() < 0.6 else {}
        schema |= {"properties": members | {"z": INTEGER}, "required": list(members)[:1]}
        extras += [{"propertyNames": {"maxLength": 1}}, {"dependentRequired": {"z": ["y"]}}]
        for key, part in apart.items():
            hidden = {"properties": {key: part}}
            schema |= rng.choice([
                {"if": True, "then": hidden},
                {"dependentSchemas": {key: hidden}},
                {"oneOf": [hidden, {"required": ["z"]}]},
                {"allOf": [hidden], "unevaluatedProperties": False},
                {"unevaluatedProperties": part},
                {"patternProperties": {f"^(?={key})": part}, "additionalProperties": False},
            ])  # fmt: skip
    elif isinstance(value, list) and value:
        parts = [schema_of(each, rng) for each in value]
        schema |= rng.choice([{"prefixItems": parts, "items": False}, {"items": {"anyOf": parts}}])
        extras += [{"uniqueItems": True}, {"contains": True, "minContains": 0}, {"unevaluatedItems": False}]
    elif isinstance(value, str):
        extras += [{"pattern": each} for each in ("^(?!x)", r"\b.", r"^(.)\1?", "^[aO]")] + [
            {"enum": [value]}
        ]
    elif type(value) in (int, float):
        extras += [{"minimum": value}, {"exclusiveMaximum": 13}, {"multipleOf": 0.5}]
    for extra in rng.sample(extras, rng.randint(0, 3)):
        schema |= extra
    return {"oneOf": [schema, {"const": "other"}]} if rng.random() < 0.15 else schema


@pytest.mark.parametrize("notation", ["hermes", "xml", "gemma", "python"])
def test_a_relaxed_grammar_takes_every_valid_call(formatters, notation):
    formatter, rng, checked = formatters[notation], random.Random(notation), 0
    for _ in range(20):
        arguments = {key: random_value(rng, 2) for key in rng.sample("abcd", 2)}
        parameters = schema_of(arguments, rng)
        if not Draft202012Validator(parameters).is_valid(arguments):
            continue
        tools = [{"name": "f", "parameters": parameters}]
        turn = formatter.prepare([USER], tools)
        caller = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        text = prompt_of(formatter.prepare([USER, caller], tools)).removeprefix(prompt_of(turn)).split(";")[0]
        assert say(turn, text) == ("", "", [("f", json.dumps(arguments))]), parameters
        checked += 1
    assert checked > 12


@pytest.mark.parametrize("notation", ["hermes", "xml"])
def test_no_damage_to_a_schema_fails_the_request(formatters, notation):
    rng = random.Random(notation)
    keywords = "type enum const properties required items prefixItems anyOf allOf $ref pattern maxItems"
    junk = [None, True, False, -1, 1.5, "", "#", "(", "object", [], [[]], ["a<b"], {}, {"a": 1}, {'"': {}}]
    for _ in range(60):
        parameters = json.loads(json.dumps(schema_of({"a": random_value(rng, 2)}, rng)))  # shares no part
        parts = [parameters]
        for part in parts:
            members = part.values() if isinstance(part, dict) else part
            parts += (each for each in members if isinstance(each, dict | list))
        for part in rng.choices([each for each in parts if isinstance(each, dict)], k=4):
            part[rng.choice(keywords.split())] = rng.choice(junk)
        assert formatters[notation].prepare([USER], [{"name": "f", "parameters": parameters}]).grammar
