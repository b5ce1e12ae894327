"""Each format of calls: what its template writes passes the grammar, parses, and replays to the same text."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from corewise import CorewiseError
from corewise._text import ParsedReply
from corewise._text.tools.formats import CALL_FORMATS
from support.chat_formats import MODELS, prompt_of, write_formatter
from support.masks import say, walk

FORMATS = {
    "hermes": "Hermes",
    "cued_hermes": "Hermes",
    "llama": "Llama 3",
    "mistral_list": "Mistral list",
    "mistral_args": "Mistral",
    "json_list": "Nemotron-H",
    "system_field": "Phi-4",
    "cued_list": "Granite 3",
    "fenced": "DeepSeek V3",
    "separated": "DeepSeek V3.1",
    "harmony": "gpt-oss",
    "recipients": "Muse Glimmer",
    "xml": "Qwen XML",
    "pairs": "GLM",
    "gemma": "Gemma 4",
    "python": "LFM2",
    "cued_python": "LFM2",
    "python_lines": "Olmo 3",
}
NOTATIONS = ["xml", "pairs", "gemma", "python"]

USER = {"role": "user", "content": "Hello"}
ARGUMENTS = {
    "text": ' if a < b:\n\tprint("it\'s <b>{é}</b></parameter>", "C:\\new")\n',
    "code": "12",
    "empty": "",
    "count": -3,
    "flag": True,
    "maybe": None,
    "-n x": [{"a": 1.5, "b": ["]", False]}, {}],
}
PROPERTIES = {
    **{name: {"type": "string"} for name in ("text", "code", "empty")},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"type": ["string", "null"]},
    "-n x": {"type": "array", "items": {"type": "object"}},
}
TOOLS = [{"name": "write", "parameters": {"properties": PROPERTIES}}, {"name": "write_all"}]


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    return {model: write_formatter(tmp_path_factory.mktemp(model), model)[0] for model in FORMATS}


def history(*calls, **fields):
    made = [{"id": str(n) * 9, "name": name, "arguments": each} for n, (name, each) in enumerate(calls)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Done {call['id']}"} for call in made]
    return [USER, {"role": "assistant", "tool_calls": made, **fields}, *results]


def written(formatter, *calls):
    """The assistant's turn, as the prompt has it."""
    before, after = (prompt_of(formatter.prepare(chat, TOOLS)) for chat in ([USER], history(*calls)))
    assert after.startswith(before)
    turn = after[len(before) :].replace("]  [", "] [")  # SentencePiece adds a space after a control token
    return turn.split("<|call|>")[0].split(";")[0]


def parsed(turn, pieces):
    parser = turn.parser()
    reply = ParsedReply.of([*(delta for piece in pieces for delta in parser.push(piece)), *parser.flush()])
    return reply.content, [(call.name, call.arguments) for call in reply.calls], parser.finish_reason("stop")


def test_every_format_has_a_template_here():
    assert set(FORMATS.values()) == set(CALL_FORMATS)


@pytest.mark.parametrize("model", FORMATS)
def test_calls_make_the_round_trip(formatters, model):
    formatter, call_format = formatters[model], CALL_FORMATS[FORMATS[model]]
    calls = [("write", ARGUMENTS), ("write_all", {})][: 2 if call_format.link else 1]
    text = written(formatter, *calls)
    for choice in ("auto", "required"):
        turn = formatter.prepare([USER], TOOLS, tool_choice=choice)
        assert turn.reply_format.format == call_format
        assert "write_all" in prompt_of(turn)
        _, content, found = say(turn, text)
        assert (content, found) == (
            "",
            [(name, json.dumps(each, ensure_ascii=False)) for name, each in calls],
        )
    assert written(formatter, *found) == text
    if call_format.link:
        assert say(formatter.prepare([USER], TOOLS, parallel_tool_calls=False), text) is None


@pytest.mark.parametrize("model", [*NOTATIONS, "recipients", "harmony"])
def test_a_call_cut_anywhere_is_the_start_of_its_json(formatters, model):
    turn, text = formatters[model].prepare([USER], TOOLS), written(formatters[model], ("write", ARGUMENTS))
    whole = json.dumps(ARGUMENTS, ensure_ascii=False)
    for end in range(20, len(text), 3):
        content, calls, reason = parsed(turn, [text[:end]])
        assert (content, calls, reason) == parsed(turn, text[:end])
        assert content == ""
        assert all(whole.startswith(arguments) for _, arguments in calls)
        assert (reason == "tool_calls") == (calls == [("write", whole)])


@pytest.mark.parametrize("model", NOTATIONS)
def test_a_long_optional_string_streams(formatters, model):
    text = written(formatters[model], ("write", {"maybe": "Once upon a time"}))
    turn = formatters[model].prepare([USER], TOOLS)
    assert parsed(turn, [text.partition(" time")[0]])[1] == [("write", '{"maybe": "Once upon a')]


def tagged(formatter, schema, text, **tool):
    """The value of `text` between an argument's tags, in a list that is empty if it is refused."""
    turn = formatter.prepare([USER], [{"name": "f", "parameters": {"properties": {"a": schema}}, **tool}])
    reply = say(turn, f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>")
    return [json.loads(arguments)["a"] for _, arguments in reply[2]] if reply else []


INTEGERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, {"12": "12", "null": "null", '"a"': '"a"', "[1]": "[1]", " \n": " \n"}),
        ({"type": "integer", "maximum": 20}, {"12": 12, "21": ..., "a": ..., "": ...}),
        ({"type": ["boolean", "null"]}, {"True": True, "false": False, "None": None, "1": ...}),
        ({"enum": ["1", 2, "a b"]}, {"1": "1", "2": 2, "a b": "a b", " a b": ...}),
        ({"type": ["string", "integer"], "minimum": 5}, {"7": 7, "3": "3", "7 up": "7 up", "07": "07"}),
        ({"anyOf": [{"type": "string"}, INTEGERS]}, {"[1,\n 2]": [1, 2], '["a"]': '["a"]', "[x": "[x"}),
        ({"anyOf": [{"type": "string", "maxLength": 3}, INTEGERS]}, {"[1, 22]": [1, 22], "abcd": ...}),
        ({"type": "string", "format": "date"}, {"2024-02-29": "2024-02-29", "2023-02-29": ...}),
        ({"type": "array"}, {"['</arg_value>', None]": ["</arg_value>", None]}),
        ({}, {"1.5": 1.5, "{'a': True}": {"a": True}, "{a}": "{a}", "a": "a"}),
    ],
)
def test_the_schema_types_the_text_between_tags(formatters, schema, values):
    for text, value in values.items():
        assert repr(tagged(formatters["pairs"], schema, text)) == repr([] if value is ... else [value])


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "(?=1)"}, {"anyOf": [{"type": "string", "not": {"const": "1"}}]}]
)
def test_a_schema_that_is_not_enforced_still_gives_types(formatters, schema):
    assert tagged(formatters["pairs"], schema, "12") == ["12"]


@pytest.mark.parametrize(
    ("model", "properties"),
    [
        ("pairs", {"a<b": {}}),
        ("pairs", {"a": {"const": "</arg_value>"}}),
        ("gemma", {"a": {"const": '<|"|>'}}),
        ("python", {"a": {"type": "string", "pattern": r"^\\$"}}),
    ],
)
def test_what_a_notation_cannot_write_is_refused_in_a_strict_tool(formatters, model, properties):
    tool = {"name": "f", "parameters": {"properties": properties}}
    with pytest.raises(CorewiseError, match=r"the tool f: .* no way to write"):
        formatters[model].prepare([USER], [tool | {"strict": True}])
    assert formatters[model].prepare([USER], [tool]).grammar


SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    {
        "properties": {"a": SHORT, "b": {"enum": ["x'", 1, None]}, "c": {"items": SHORT, "maxItems": 2}},
        "required": ["a", "c"],
    },
    {"patternProperties": {"^s$": SHORT, "^n$": {"type": "integer"}}, "additionalProperties": False},
    {"properties": {"up": {"$ref": "#"}, "id": {"type": "string", "pattern": "^[0-9]{1,2}$"}}},
    {"properties": {f"p{index}": {"type": "boolean"} for index in range(70)}, "required": ["p3", "p68"]},
]


@pytest.mark.parametrize("model", NOTATIONS)
@pytest.mark.parametrize("schema", SCHEMAS, ids=["types", "patterns", "recursive", "wide"])
def test_random_calls_fit_their_schema(formatters, model, schema):
    choice = {"type": "function", "name": "f"}
    turn = formatters[model].prepare([USER], [{"name": "f", "parameters": schema}], tool_choice=choice)
    rng, validator = random.Random(0), Draft202012Validator(schema)
    for _ in range(8):
        reply, finish_reason = walk(turn, rng)
        (call,) = reply.calls
        validator.validate(json.loads(call.arguments))
        assert (reply.content, finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("model", ["harmony", "llama"])
def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result(formatters, model):
    text = prompt_of(formatters[model].prepare(history(*[("write", {"count": n}) for n in range(3)]), TOOLS))
    places = [text.index(part) for n in range(3) for part in (f'"count": {n}', f"Done {n}")]
    assert places == sorted(places)


def test_text_and_reasoning_before_a_call_both_reach_a_template_that_takes_either(formatters):
    chat = history(("write_all", {}), content="Wait.", reasoning_content="Hmm.")
    text = prompt_of(formatters["harmony"].prepare(chat, TOOLS))
    assert "final<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis<|message|>Hmm.<|end|>" in text


def test_text_that_a_template_would_put_after_the_results_stays_before_the_calls(tmp_path):
    late = MODELS["hermes"][0].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    late += "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    formatter, _ = write_formatter(tmp_path, "hermes", late)
    text = prompt_of(formatter.prepare(history(("write_all", {}), content="Wait."), TOOLS))
    assert "assistant: Wait.;assistant: <tool_call>" in text


@pytest.mark.parametrize("model", ["xml", "separated", "cued_python", "system_field"])
def test_earlier_calls_keep_their_form_when_no_tool_is_offered(formatters, model):
    text = written(formatters[model], ("write", {"count": 1}))
    assert text in prompt_of(formatters[model].prepare(history(("write", {"count": 1}))))


@pytest.mark.parametrize("model", ["hermes", "llama", "harmony", "recipients", *NOTATIONS])
def test_a_tool_may_have_any_name(formatters, model):
    names = ['My "files" (v2) <read>', "My_files_v2_read_", "self", "ü" * 200, "twice", "twice"]
    tools = [{"name": name, "description": str(index)} for index, name in enumerate(names)]
    formatter, first = formatters[model], formatters[model].prepare([USER], tools)
    assert len(set(first.reply_format.names)) == len(names)
    for name in names[:5]:
        text = prompt_of(formatter.prepare(history((name, {})), tools)).removeprefix(prompt_of(first))
        assert say(first, text.split("<|call|>")[0].split(";")[0]) == ("", "", [(name, "{}")])
    named = formatter.prepare([USER], tools, tool_choice={"type": "function", "name": names[0]})
    assert named.reply_format.names == ("My_files_v2_read__2",)


def test_strings_are_escaped_for_a_template_that_would_end_them_early(tmp_path):
    raw = MODELS["python"][0].replace("{{ v | tojson }}", """{{ "'" + v + "'" }}""")
    formatter, arguments = write_formatter(tmp_path, "python", raw)[0], {"text": 'it\'s "C:\\new"\n'}
    text = written(formatter, ("write", arguments))
    assert say(formatter.prepare([USER], TOOLS), text)[2] == [("write", json.dumps(arguments))]
