"""Replies pass through the mask, the text stream and the parser together, as they do in the engine."""

import json
import random
import re

import pytest

from support.chat_formats import MODELS, write_formatter
from support.masks import allowed, read, say, walk

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 14}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city"],
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get.météo", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get"}},
]
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 14}},
    "required": ["name"],
    "additionalProperties": False,
}
OSLO = '{"city": "Oslo"}'
HERMES_CALLS = (
    f'<tool_call>\n{{"name": "get.météo", "arguments": {OSLO}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
)
XML_CALL = (
    "<tool_call>\n<function=get.météo>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
)
BOTH = [("get.météo", OSLO), ("get", "{}")]
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    return {model: write_formatter(tmp_path_factory.mktemp(model), model)[0] for model in MODELS}


def assert_fits(call):
    arguments = json.loads(call.arguments)
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
    if call.name == "get":
        assert arguments == {}
    else:
        assert call.name == "get.météo"
        assert arguments.keys() <= {"city", "days"}
        assert len(arguments["city"]) <= 14
        assert arguments.get("days", 1) in range(1, 8)


@pytest.mark.parametrize(
    "model", ["hermes", "opened", "harmony", "llama", "mistral_list", "mistral_args", "xml", "recipients"]
)
@pytest.mark.parametrize("choice", ["auto", "required", "one", "named", "with_schema"])
def test_random_replies_fit(formatters, model, choice):
    keywords = {
        "auto": {},
        "required": {"tool_choice": "required"},
        "one": {"tool_choice": "required", "parallel_tool_calls": False},
        "named": {"tool_choice": {"type": "function", "function": {"name": "get.météo"}}},
        "with_schema": {"constraint": {"json_schema": ANSWER}},
    }[choice]
    turn, rng = formatters[model].prepare(HELLO, TOOLS, **keywords), random.Random(0)
    replies = [walk(turn, rng) for _ in range(40 if model == "llama" else 12)]
    for reply, finish_reason in replies:
        for call in reply.calls:
            assert_fits(call)
        assert finish_reason == ("tool_calls" if reply.calls else "stop")
        if choice == "with_schema" and not reply.calls:
            assert list(json.loads(reply.content)) == ["name"]
        elif choice != "auto":
            assert (reply.content, bool(reply.calls)) == ("", True)
    most = max(len(reply.calls) for reply, _ in replies)
    assert most == 1 if choice in ("one", "named") or model in ("llama", "harmony") else most >= 1
    assert any(not reply.calls for reply, _ in replies) == (choice in ("auto", "with_schema"))
    if choice == "named":
        assert {reply.calls[0].name for reply, _ in replies} == {"get.météo"}


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        ("plain", HERMES_CALLS, ("", "", BOTH)),
        ("hermes", "Let me see.\n" + HERMES_CALLS, ("", "Let me see.", BOTH)),
        ("hermes", " a <tool_cal <think> ", ("", " a <tool_cal <think> ", [])),
        ("hermes", HERMES_CALLS + "\n", ("", "", BOTH)),
        ("hermes", "", ("", "", [])),
        ("hermes", "<tool_call>", None),
        ("hermes", HERMES_CALLS.replace("city", "town"), None),
        ("hermes", HERMES_CALLS.replace('"get"', '"put"'), None),
        ("thinker", "<think>\nA <tool_call>?\n</think>\n\n" + HERMES_CALLS, ("A <tool_call>?", "", BOTH)),
        ("thinker", "Hi", ("", "Hi", [])),
        ("opened", "Hmm.\n</think>\n\nHi", ("Hmm.", "Hi", [])),
        ("closed", "<think>Hi", ("", "<think>Hi", [])),
        (
            "harmony",
            f"{ANALYSIS} to=functions.get<|channel|>commentary json<|message|>{{}}",
            ("Hmm.", "", BOTH[1:]),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.get.météo <|constrain|>json<|message|>{OSLO}",
            ("", "Wait.", BOTH[:1]),
        ),
        ("harmony", "<|channel|>commentary to=functions.put<|message|>{}", None),
        (
            "recipients",
            " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Hi",
            ("Hmm.", "Hi", []),
        ),
        ("xml", f"So\n{XML_CALL}", ("", "So", BOTH[:1])),
        ("xml", "So\n" + XML_CALL.removeprefix("<tool_call>\n"), ("", "So", BOTH[:1])),
        ("xml", f"<think>A <tool_call>?\n{XML_CALL}", ("A <tool_call>?", "", BOTH[:1])),
        ("xml", "#include <functional>", ("", "#include <functional>", [])),
        ("xml", XML_CALL.replace("city", "town"), None),
        ("xml", XML_CALL.replace("Oslo", "Oslo" * 4), None),
        ("pairs", "<tool_call>get\n</tool_call>\n<tool_call>get</tool_call>", ("", "", BOTH[1:] * 2)),
        ("gemma", "<|channel>thought\nHmm.\n<channel|>Hi", ("Hmm.", "Hi", [])),
        ("python", "So<|tool_call_start|>[get.météo(city='Oslo'), get()]<|tool_call_end|>", ("", "So", BOTH)),
        (
            "cued_list",
            '<|tool_call|>[\n  {\n    "name": "get",\n    "arguments": {}\n  }\n]',
            ("", "", BOTH[1:]),
        ),
        ("harmony", FINAL + "Hi", ("", "Hi", [])),
        ("harmony", ANALYSIS + "<|channel|>commentary", None),
        ("llama", f'{{"name": "get.météo", "parameters": {OSLO}}}', ("", "", BOTH[:1])),
        ("llama", '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}', ("", "", BOTH[1:])),
        ("llama", '{\n    "name": "get",\n    "parameters": {}\n}', ("", "", BOTH[1:])),
        ("llama", '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
        ("llama", '\n\n\n{"name": "get", "parameters": {"a": 1}}', None),
        (
            "mistral_list",
            f'[TOOL_CALLS] [{{"name": "get.météo", "arguments": {OSLO}, "id": "abcdefgh1"}}, '
            '{"name": "get", "arguments": {}}]',
            ("", "", BOTH),
        ),
        (
            "mistral_args",
            f"[THINK]Hmm[/THINK]So[TOOL_CALLS]get.météo[ARGS]{OSLO}[TOOL_CALLS]get[CALL_ID]abcdefgh1[ARGS]{{}}",
            ("Hmm", "So", BOTH),
        ),
    ],
)
def test_what_a_model_may_write_unforced(formatters, model, text, expected):
    assert say(formatters[model].prepare(HELLO, TOOLS), text) == expected


@pytest.mark.parametrize(
    ("model", "constraint", "text", "expected"),
    [
        ("thinker", {"json_schema": ANSWER}, '<think>{</think>\n\n{"name": "a"}', ("{", '{"name": "a"}', [])),
        ("thinker", {"json_schema": ANSWER}, '{"name": "<think>"}', ("", '{"name": "<think>"}', [])),
        ("thinker", {"json_schema": ANSWER}, "<think>a</think>b", None),
        ("opened", {"json_schema": ANSWER}, 'a</think>{"name": "a"}', ("a", '{"name": "a"}', [])),
        ("opened", {"json_schema": ANSWER}, '{"name": "a"}', None),
        ("opened", {"choice": ["\n/a", " b"]}, "a</think>\n\n\n/a", ("a", "\n/a", [])),
        ("tokens_only", {"json_schema": ANSWER}, '<think>a</think>{"name": "a"}', None),
        ("thinker", {"regex": " ?[0-9]+ "}, " 12 ", ("", " 12 ", [])),
        ("thinker", {"choice": ["", "a"]}, "<think>a</think>\n\n", ("a", "", [])),
        (
            "harmony",
            {"json_schema": ANSWER},
            ANALYSIS + FINAL + '{"name": "a"}',
            ("Hmm.", '{"name": "a"}', []),
        ),
        ("harmony", {"choice": ["\n a"]}, FINAL + "\n a", ("", "\n a", [])),
        ("harmony", {"json_schema": ANSWER}, '{"name": "a"}', None),
        ("plain", {"json_schema": ANSWER}, '{"name": "a"}', ("", '{"name": "a"}', [])),
        ("closed", {"json_schema": ANSWER}, '<think></think>{"name": "a"}', None),
        ("plain", {"json_schema": ANSWER}, '<think></think>{"name": "a"}', None),
    ],
)
def test_reasoning_may_come_before_a_constrained_answer(formatters, model, constraint, text, expected):
    assert say(formatters[model].prepare(HELLO, constraint=constraint), text) == expected


@pytest.mark.parametrize(
    ("model", "text"), [("hermes", '{"name": "<tool_call>"}'), ("llama", '{"name": "get"}')]
)
def test_a_constrained_answer_may_look_like_a_call(formatters, model, text):
    assert say(formatters[model].prepare(HELLO, TOOLS, constraint={"json_schema": ANSWER}), text) == (
        "",
        text,
        [],
    )


@pytest.mark.parametrize("head", ['{"name": "get", ', '{\n "type" : "function",\n "name":"get", '])
def test_a_bare_call_may_take_the_place_of_a_constrained_answer(formatters, head):
    turn = formatters["llama"].prepare(HELLO, TOOLS, constraint={"json_schema": {"type": "object"}})
    assert say(turn, head + '"parameters": {}}') == ("", "", BOTH[1:])
    assert say(turn, head + '"parameters": {"a": 1}}') is None
    assert say(turn, head + '"parameter": {"a": 1}}') == ("", head + '"parameter": {"a": 1}}', [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (ANALYSIS + FINAL + " Hi\n", "Hmm.", " Hi\n"),
        (ANALYSIS + "<|channel|>final <|constrain|>JSON<|message|>{}", "Hmm.", "{}"),
        (ANALYSIS + "<|channel|>fin", "Hmm.", ""),
        (FINAL + "Hi", "", "Hi"),
        ("<b>No header", "", "<b>No header"),
    ],
)
def test_channels_come_apart_with_no_grammar(formatters, text, reasoning, content):
    turn = formatters["harmony"].prepare(HELLO)
    reply, _ = read(turn, turn.tokenizer.encode(text, add_special_tokens=False))
    assert (turn.grammar, reply.reasoning, reply.content) == (None, reasoning, content)


def test_a_forced_marker_is_the_special_token(formatters):
    turn = formatters["hermes"].prepare(HELLO, TOOLS, tool_choice="required")
    assert list(map(turn.tokenizer.token_bytes, allowed(turn.grammar.matcher()))) == [b"<tool_call>"]


def test_a_generated_schema_with_rules_that_rule_nothing_out(formatters):
    safe = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1, "nullable": False}
    counts = {"type": "array", "items": safe, "uniqueItems": False}
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": counts}
    turn = formatters["mistral_args"].prepare(HELLO, [{"name": "get", "parameters": record}])
    assert say(turn, '[TOOL_CALLS]get[ARGS]{"b": [1, 1]}') == ("", "", [("get", '{"b": [1, 1]}')])
    assert say(turn, '[TOOL_CALLS]get[ARGS]{"b": [null]}') is None


@pytest.mark.parametrize(
    ("parameters", "takes_more"),
    [
        ({}, False),
        ({"type": "object"}, True),
        ({"properties": {}, "required": [], "title": "Nothing"}, False),
        ({"properties": {}, "additionalProperties": {}}, True),
        ({"properties": {}, "allOf": [{"properties": {"b": {}}}]}, True),
        ({"properties": {"a": {}}}, False),
        ({"properties": {"a": {}}, "required": ["b"]}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
    ],
)
def test_unlisted_arguments(formatters, parameters, takes_more):
    turn = formatters["mistral_args"].prepare(HELLO, [{"name": "get", "parameters": parameters}])
    assert (say(turn, '[TOOL_CALLS]get[ARGS]{"b": 1}') is not None) == takes_more
