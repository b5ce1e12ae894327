"""Whatever the token mask lets end satisfies its schema, by the verdict of the jsonschema package."""

import itertools
import json
import math
import random
from datetime import date
from decimal import Decimal, localcontext

import jsonschema
import pytest

from corewise import CorewiseError
from support.masks import Model

FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = [
    *("^a", "b$", "^[ab]$", "^a{1,2}$|^b", "(^a|^b)", r"^\d+$", r"^\D$", r"^\W\S$", r"^[^\w\s]$", r"^\s\w$"),
    *(r'^["\\\n]+$', "^(?i:a).$", "^[a&&b]$", "^[[a]$"),
]
NUMBERS = [
    *(0, 1, -1, 7, -20, 100, 999, 0.1, -0.25, 0.3, 1.5, 99.99, 1e-7, 2.5e-40, 1e22, 1e23, 5e-324),
    *(2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 3.4028234663852886e38, 1.7976931348623157e308),
]
CONSTANTS = [
    *NUMBERS,
    None,
    True,
    False,
    1.0,
    "",
    "a",
    "ab",
    'é"\n',
    "😀",
    [],
    [1, "a"],
    {},
    {"a": 2**63 + 1},
]
NAMES = ["a", "b", "ab", "", 'é"']

pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested set|set intersection):FutureWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def without_repeats(members):
    assert len(dict(members)) == len(members), members
    return dict(members)


def check(schema, text):
    """As most programs read numbers, and then exactly. jsonschema divides doubles, by which 0.3 is no
    multiple of 0.1, so such a divisor is held only to the exact reading."""
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    formats, source = jsonschema.Draft202012Validator.FORMAT_CHECKER, json.dumps(schema)
    if '"multipleOf": 0.0' not in source:
        value = json.loads(text, object_pairs_hook=without_repeats)
        assert validator(schema, format_checker=formats).is_valid(value), (source, text)
        assert not isinstance(value, float) or math.isfinite(value)
    if "multipleOf" in source or "imum" in source:

        def exactly(number):
            return int(Decimal(number)) if Decimal(number) % 1 == 0 else Decimal(number)

        with localcontext(prec=1000):
            exact, value = (json.loads(each, parse_float=exactly) for each in (source, text))
            assert validator(exact).is_valid(value), (source, text)


def check_walks(model, matcher, schema, rng, count):
    texts = [text for _ in range(count) if (text := model.walk(matcher, rng)) is not None]
    for text in texts:
        check(schema, text)
    return len(texts)


def random_schema(rng, depth):
    def some(**choices):
        return {keyword: choose() for keyword, choose in choices.items() if rng.random() < 0.4}

    def child():
        return rng.choice([True, False]) if rng.random() < 0.1 else random_schema(rng, depth - 1)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    def named(names):
        return lambda: {name: child() for name in rng.sample(names, rng.randint(1, 3))}

    def one(*values):
        return lambda: rng.choice(values)

    few, many, number = one(0, 1, 2, 3), one(0, 1, 2, 3, 4, 12), one(*NUMBERS)
    kind = rng.choice(["integer", "number", "string", "enum"] + ["array", "object", "object", "mix"] * depth)
    if kind in ("integer", "number"):
        rules = some(minimum=number, maximum=number, exclusiveMinimum=number, exclusiveMaximum=number)
        rules |= some(multipleOf=one(1, 3, 10, 12, 0.5, 0.25, 2.0, 0.01, 0.07))
    elif kind == "string":
        rules = some(minLength=few, maxLength=many, pattern=one(*PATTERNS))
    elif kind == "enum":
        return {"enum": rng.sample(CONSTANTS, 4)} | some(type=one("string", "integer", ["number", "array"]))
    elif kind == "array":
        rules = some(items=child, prefixItems=children, minItems=few, maxItems=many)
    elif kind == "object":
        rules = some(
            properties=named(NAMES),
            required=lambda: rng.sample(NAMES, rng.randint(1, 2)),
            additionalProperties=child,
            patternProperties=named(PATTERNS),
            minProperties=few,
            maxProperties=many,
        )
    else:
        base = random_schema(rng, depth - 1) if rng.random() < 0.5 else {}
        return base | rng.choice(
            [{key: children()} for key in ("allOf", "anyOf", "oneOf")] + [{"$ref": "#/$defs/a"}]
        )
    return rules | {"type": kind} if rng.random() < 0.9 else rules


def walk_random_schemas(model, seed, count):
    rng, walked = random.Random(seed), 0
    for _ in range(count):
        linked = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}, "b": random_schema(rng, 0)}}
        schema = random_schema(rng, 2) | {"$defs": {"a": linked}}
        try:
            matcher = (
                model.call(schema, strict=True)
                if schema.get("type") == "object" and rng.random() < 0.5
                else model.answer(schema)
            )
        except CorewiseError as error:
            if "allows no value" in str(error) or "has a oneOf" in str(error):
                continue
            raise
        walked += check_walks(model, matcher, schema, rng, 5)
    return walked


@pytest.mark.parametrize("seed", range(3))
def test_random_schemas(model, seed):
    assert walk_random_schemas(model, seed, 60) > 150


@pytest.mark.parametrize("name", FORMATS)
def test_formats(model, name):
    assert name in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    schema = {"type": "string", "format": name}
    assert check_walks(model, model.answer(schema), schema, random.Random(0), 40) > 30


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(model, pattern):
    for schema in (
        {"type": "string", "pattern": pattern},
        {
            "type": "object",
            "patternProperties": {pattern: {"const": 1}},
            "additionalProperties": {"const": 2},
        },
    ):
        assert check_walks(model, model.answer(schema), schema, random.Random(0), 10) > 5


@pytest.mark.parametrize(
    ("rules", "allowed", "refused"),
    [
        ({"enum": [1234567890123456789]}, ["1234567890123456789"], ["1234567890123456768"]),
        ({"const": {"a": [2**64 - 1]}}, [f'{{"a": [{2**64 - 1}]}}'], [f'{{"a": [{2**64}]}}']),
        ({"enum": [1, 1.5, "1", True], "type": "number", "maximum": 1}, ["1"], ["1.5", '"1"', "true"]),
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            [str(-(2**63)), "0", str(2**63 - 1)],
            [str(-(2**63) - 1), str(2**63)],
        ),
        (
            {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "multipleOf": 5},
            ["0", str(2**64 - 1)],
            [str(2**64 - 2), str(2**64 + 4), "-5"],
        ),
        ({"type": "number", "maximum": 2**63 - 1}, [str(2**63 - 1), "9.1e17"], [f"{2**63 - 2}.5"]),
        (
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ["0.5", "0.9999999999999999", "1e-05", "2.5E-300"],
            ["0", "0.0", "1", "1.0", "0.99999999999999999", "0." + "0" * 400 + "1", "1e-400", "1e0"],
        ),
        (
            {"type": "number"},
            ["-0.5", "12", "6.02e+23", "10e3", "1e300"],
            ["1e999", "9" * 400 + ".0", "01", "1."],
        ),
        ({"type": "number", "multipleOf": 0.01}, ["19.99", "0.07", "2.2", "2.20", "-3"], ["0.001"]),
        ({"type": "integer", "multipleOf": 86400}, ["1700006400"], ["1700006401"]),
        ({"pattern": r"\S", "minLength": 50}, [f'"{"a" * 50}"'], [f'"{"a" * 49}"', f'"{" " * 50}"']),
        ({"format": "time"}, ['"23:59:59.5+05:30"'], ['"12:00:60Z"', '"12:00:00"']),
        ({"format": "date-time"}, ['"2024-02-29T00:00:00Z"'], ['"2023-02-29T00:00:00Z"']),
        ({"format": "duration"}, ['"P1Y2M3DT4H5M6S"', '"PT36H"', '"P2W"'], ['"P"', '"PT"']),
        ({"format": "email"}, ['"a.b+c@example.org"'], ['"a..b@example.org"']),
        ({"format": "hostname"}, ['"a-1.example"'], [json.dumps(".".join(["a" * 63] * 4))]),
        ({"format": "ipv6"}, ['"::"', '"fe80::1"', '"1:2:3:4:5:6:7:8"', '"::ffff:1.2.3.4"'], ['"1::2::3"']),
        (
            {"format": "uri", "minLength": 1, "maxLength": 2083},
            ['"https://u@[::1]:80/a%20b?c=d#e"', '"urn:isbn:1"', '"file:///a"'],
            ['"a b:c"', '"/a"'],
        ),
        ({"pattern": r"^\D\W\S$"}, ['"a--"'], ['"٣--"', '"aé-"', r'"a-\u001c"']),
        ({"pattern": r"^[+-\d]$"}, ['"+"', '"-"', '"1"'], ['","', '",]"', '"A]"']),
        ({"pattern": r"^[^--/]$"}, ['"a"'], ['"-"', '"."', '"/"']),
        ({"pattern": r"^[\x41-\x43-z\w-.]$"}, ['"B"', '"-"', '"."'], ['"/"']),
        ({"pattern": "^.$"}, ['"a"', r'"\t"'], [r'"\n"', r'"\r"', '"\u2028"']),
        ({"pattern": "(?s)^.$"}, [r'"\n"', r'"\r"'], ['""']),
        ({"pattern": r"^[\w\W]+$"}, ['"é\\n"'], ['""']),
        ({"enum": ["ab", "ba", "a"], "pattern": "^a", "minLength": 2}, ['"ab"'], ['"ba"', '"a"']),
        (
            {"minLength": 2, "maxLength": 2},
            ['"😀é"', r'"\ud83d\ude00\u00e9"'],
            [r'"\ud83d\ude00"', r'"a\ud83d"'],
        ),
        ({"items": [{"const": 1}], "additionalItems": {"const": 2}}, ["[]", "[1, 2, 2]"], ["[2]", "[1, 1]"]),
        ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, ["2"], ["1"]),
        (
            {"minProperties": 3},
            ['{"a": 1, "b": 1, "ab": 1}'],
            ['{"a": 1, "a": 1, "a": 1}', r'{"a": 1, "b": 1, "\u0061": 1}'],
        ),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": True},
            ['{"a": 1, "b": {"a": 2, "b": [{"b": 1}, {"b": "\\",\\"b"}]}}'],
            [r'{"a": 1, "\u0061": 2}', '{"b": {"c": 1}, "b": 2}'],
        ),
        (
            {"oneOf": [{"properties": {key: {}}, "required": [key], "type": "object"} for key in "ab"]},
            ['{"a": 1}', '{"b": 1}'],
            ['{"a": 1, "b": 1}'],
        ),
    ],
)
def test_edges(model, rules, allowed, refused):
    for matcher, form in (
        (model.answer(rules), "{}"),
        (model.call({"properties": {"x": rules}}), '{{"x": {}}}'),
    ):
        assert [text for text in allowed + refused if model.allows(matcher, form.format(text))] == allowed


def test_29_february_comes_only_in_leap_years(model):
    matcher = model.answer({"format": "date"})
    days = [(year, 2, 29) for year in (*range(0, 2500, 100), *range(1990, 2030))]
    for day in [*days, (0, 1, 1), *itertools.product([2023], range(14), (0, 1, 28, 29, 30, 31, 32))]:
        try:
            exists = bool(date(*day))
        except ValueError:
            exists = False
        assert model.allows(matcher, '"{:04}-{:02}-{:02}"'.format(*day)) == exists, day


@pytest.mark.parametrize("step", [None, 0.25, 0.03, 3])
@pytest.mark.parametrize(("low", "high"), [(-1.5, 2.25), (0.15, 10.5), (-12, -0.3)])
def test_a_range_has_all_its_numbers_and_no_others(model, low, high, step):
    schema = {"type": "number", "exclusiveMinimum": low, "maximum": high}
    matcher = model.answer(schema | {"multipleOf": step} if step else schema)
    for hundredths in (*range(-160, 240), *range(-1250, 1250, 25)):
        number = Decimal(hundredths) / 100
        fits = Decimal(str(low)) < number <= Decimal(str(high)) and not (step and number % Decimal(str(step)))
        assert model.allows(matcher, str(number)) == fits, number


@pytest.mark.parametrize(
    "references",
    [
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}},
        {"$ref": "#one", "definitions": {"a": {"$anchor": "one", "const": 1}}},
        {"$ref": "#/$defs/a/anyOf/0", "$defs": {"a": {"anyOf": [{"const": 1}, {"const": 2}]}}},
        {
            "$id": "https://example.org/root",
            "$ref": "inner",
            "$defs": {
                "a": {"const": 2},
                "b": {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": {"const": 1}}},
            },
        },
    ],
)
def test_references(model, references):
    matcher = model.answer(references)
    assert (model.allows(matcher, "1"), model.allows(matcher, "2")) == (True, False)
    check(references, "1")
