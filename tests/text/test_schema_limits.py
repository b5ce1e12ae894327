"""Schemas and tool sets in the corners of the stated limits run to their end."""

import json
import random
from string import ascii_lowercase

import pytest

from corewise import CorewiseError
from support.masks import Model

STRING = {"type": "string"}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def nested(depth, wrap, innermost):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


CHAIN = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(497)} | {"497": {}}
CORNERS = {
    "optional strings": (
        {"properties": {f"p{i}": STRING for i in range(950)}},
        {"p0": "a", "p94": "", "p949": "b"},
    ),
    "optional anything": ({"properties": {f"{i}": True for i in range(3000)}}, {"5": [], "2999": 1}),
    "strings of an enum": ({"properties": {"a": {"enum": [f"v{i}" for i in range(10_000)]}}}, {"a": "v9999"}),
    "arrays of an enum": ({"properties": {"a": {"enum": [[i] for i in range(2500)]}}}, {"a": [2499]}),
    "branches": ({"anyOf": [{"properties": {f"p{i}": True}} for i in range(499)]}, {"p498": 1}),
    "exclusive branches": ({"properties": {"a": {"oneOf": [{"const": i} for i in range(990)]}}}, {"a": 989}),
    "depth": (
        nested(62, lambda inner: {"properties": {"a": inner}}, STRING),
        nested(62, lambda inner: {"a": inner}, ""),
    ),
    "references": (
        {"$defs": CHAIN, "properties": {"a": {"$ref": "#/$defs/0"}}},
        {"a": nested(500, lambda x: [x], 1)},
    ),
    "tuple": ({"properties": {"a": {"prefixItems": [True] * 15_000}}}, {"a": [1, 2]}),
    "items": ({"properties": {"a": {"minItems": 500, "maxItems": 10**8}}}, {"a": [1] * 700}),
    "length": ({"properties": {"a": {"minLength": 2000, "maxLength": 2**63}}}, {"a": "a" * 2000}),
    "map": ({"minProperties": 300, "maxProperties": 10**6}, {str(i): 1 for i in range(300)}),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_a_large_schema_runs_to_its_end(model, corner):
    schema, value = CORNERS[corner]
    assert model.allows(model.answer(schema), json.dumps(value))
    assert model.allows(model.call(schema), json.dumps(value))


def test_the_largest_tool_set_runs_to_its_end(model):
    def parameters(tool):
        return {"properties": {f"{tool}.{i}": {"properties": {"a": {"type": "integer"}}} for i in range(34)}}

    tools = [{"name": f"f{tool}", "parameters": parameters(tool)} for tool in range(128)]
    assert 230_000 < len(json.dumps(tools)) < 250_000
    matcher = model.formatter.prepare(CHAT, tools).grammar.matcher()
    assert model.allows(matcher, '[TOOL_CALLS]f127[ARGS]{"127.33": {"a": 1}, "127.0": {}}')


def test_tools_share_the_limit_on_what_they_expand_to(model):
    wide = {"allOf": [{"anyOf": [{"required": [f"{i}a"]}, {"required": [f"{i}b"]}]} for i in range(10)]}
    tools = [{"name": f"f{tool}", "parameters": wide, "strict": True} for tool in range(128)]
    with pytest.raises(CorewiseError, match=r"the tool f\d\d?: json_schema comes to over 200,000 parts"):
        model.formatter.prepare(CHAT, tools)


def test_a_regex_with_very_many_states_runs_to_its_end(model):
    regex = "|".join(f"[a-z]*{letter}[a-z]{{8}}{letter.upper()}?" for letter in ascii_lowercase)
    text = "".join(random.Random(0).choices(ascii_lowercase, k=5000))
    assert model.allows(model.answer(regex=regex), text)
