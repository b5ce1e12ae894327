"""The prompt of a turn, and the checks on its tools."""

import copy
import json
import re

import pytest

from corewise import CorewiseError
from corewise._text import ParsedReply
from corewise._text.tools.formats import HERMES, LLAMA_3, MISTRAL_ARGS, MISTRAL_LIST
from support.chat_formats import MODELS, prompt_of, write_formatter
from support.tokenizer import CHATML

SYSTEM = {"role": "system", "content": "Be kind."}
USER = {"role": "user", "content": "Hello"}
FUNCTION = {"name": "now", "description": "Time & <date>", "parameters": {"properties": {"at": {}}}}
STRICT = FUNCTION | {"strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "call_" + "x" * 24, "function": {"arguments": '{"at": "東京"}', "name": "now"}}
REPLAY = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [CALL, {"name": "now"}]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Noon"},
    {"role": "tool", "content": "Dawn"},
]
AS_TEXT = (
    "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    '<tool_call>\n{"name": "now", "arguments": {"at": "東京"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
    "<tool_response>\nNoon\n</tool_response>\n<tool_response>\nDawn\n</tool_response><|im_end|>\n"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_formatter(tmp_path_factory.mktemp("plain"), "plain")[0]


def prompt(formatter, *request, **keywords):
    return prompt_of(formatter.prepare(*request, **keywords))


def read(turn, tokenizer, text):
    stream, parser = turn.detokenizer(), turn.parser()
    pieces = [*map(stream.push, tokenizer.encode(text, add_special_tokens=False)), stream.flush()]
    reply = ParsedReply.of([*(delta for piece in pieces for delta in parser.push(piece)), *parser.flush()])
    return reply.reasoning, reply.content


@pytest.mark.parametrize(
    ("model", "form"),
    [("hermes", HERMES), ("llama", LLAMA_3), ("mistral_list", MISTRAL_LIST), ("mistral_args", MISTRAL_ARGS)],
)
def test_a_template_that_knows_tools_is_left_to_show_them(tmp_path, model, form):
    formatter, _ = write_formatter(tmp_path, model)
    before = copy.deepcopy((REPLAY, TOOLS))
    assert formatter.prepare([USER], TOOLS).reply_format.format == form
    for tools in (TOOLS, None):
        text = prompt(formatter, REPLAY, tools)
        assert (json.dumps(TOOLS) in text) == bool(tools)
        assert "<tools>" not in text
        assert "<tool_response>" not in text
        assert re.search(r'now[^{]*\{"at": "東京"\}', text)
    assert before == (REPLAY, TOOLS)


def test_foreign_and_missing_ids_become_nine_characters_that_still_pair_up(tmp_path):
    text = prompt(write_formatter(tmp_path, "mistral_list")[0], REPLAY, TOOLS)
    ids = re.findall('"id": "([a-z0-9]{9})"', text)
    assert len(set(ids)) == 2
    assert re.findall("#(.*?);", text) == ids


@pytest.mark.parametrize(
    "template",
    [CHATML, CHATML + "{% for m in messages if tools and m.tool_calls %}<function=?>{% endfor %}"],
    ids=["no tools", "an unknown format"],
)
def test_any_other_template_gets_tools_as_text(tmp_path, template):
    formatter, _ = write_formatter(tmp_path, "plain", template)
    system, rest = prompt(formatter, [SYSTEM, *REPLAY], TOOLS).split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\nBe kind.\n\n")
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in system
    assert rest == prompt(formatter, REPLAY) == AS_TEXT
    assert prompt(formatter, [USER], TOOLS).startswith("<|im_start|>system\nYou can call")


@pytest.mark.parametrize("model", ["plain", "hermes"])
@pytest.mark.parametrize("ids", ["cab", "c--", "-c-", "c?b"])
def test_results_are_shown_in_the_order_of_their_calls(tmp_path, model, ids):
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    calls = {"role": "assistant", "tool_calls": [{"id": id, "name": "now"} for id in "abc"]}
    answered = {"cab": "CAB", "c--": "CAB", "-c-": "ACB", "c?b": "CAB"}[ids]
    results = [
        {"role": "tool", "content": f"Result {call}", "tool_call_id": None if id == "-" else id}
        for id, call in zip(ids, answered, strict=True)
    ]
    text = prompt(write_formatter(tmp_path, model)[0], [USER, calls, *results], TOOLS)
    assert re.findall("Result (.)", text) == ["A", "B", "C"]
    if model == "hermes":
        assert re.findall("#(.);", text) == ["?" if "?" in ids else "a", "b", "c"]


def test_results_with_no_id_go_by_their_tools_names(plain):
    calls = {"role": "assistant", "tool_calls": [{"name": name} for name in "aba"]}
    results = [{"role": "tool", "name": text[0], "content": f"Result {text}"} for text in ("b1", "a1", "a2")]
    assert re.findall("Result (..)", prompt(plain, [USER, calls, *results])) == ["a1", "b1", "a2"]


def test_fields_that_go_leaves_unset_are_no_part_of_a_tool(plain):
    function = {"name": "now", "description": "", "parameters": {"type": "", "properties": None}}
    unset = {"type": "", "function": function}
    assert prompt(plain, [USER], [unset]) == prompt(plain, [USER], [{"name": "now"}] * 2)


def test_tools_go_to_the_user_where_there_is_no_system_role(tmp_path):
    refusing = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + CHATML
    text = prompt(write_formatter(tmp_path, "plain", refusing)[0], [SYSTEM, USER], TOOLS)
    assert re.match(r"<\|im_start\|>user\nBe kind.\n\n.*<tools>.*\n\nHello<\|im_end", text, re.DOTALL)


def test_a_system_message_that_a_result_would_displace_joins_the_last_question(tmp_path):
    skipping = MODELS["mistral_list"][0].replace(
        "m in messages", "m in messages if m.role != 'system' or messages[-1].role == 'user'"
    )
    formatter, _ = write_formatter(tmp_path, "mistral_list", skipping)
    assert "system: Be kind.;user: Hello;" in prompt(formatter, [SYSTEM, USER], TOOLS)
    text = prompt(formatter, [SYSTEM, USER, {"role": "assistant"}, *REPLAY], TOOLS)
    assert "user: Hello;assistant: ;user: Be kind.\n\nHello;" in text


def test_a_chat_without_tools_is_untouched(plain):
    for turn in (
        plain.prepare([USER]),
        plain.prepare([USER], []),
        plain.prepare([USER], TOOLS, tool_choice="none"),
    ):
        assert turn.tokenizer.decode(turn.prompt) == "user\nHello\nassistant\n"
        assert (turn.grammar, turn.reply_format.names, turn.reply_format.think) == (None, (), None)


def test_the_shapes_of_both_apis_mean_the_same(plain):
    nested = plain.prepare([USER], TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})
    flat_tool = {"type": "function", **FUNCTION, "strict": None}
    flat = plain.prepare([USER], [flat_tool], tool_choice={"type": "function", "name": "now"})
    assert (flat.prompt, flat.reply_format) == (nested.prompt, nested.reply_format)


def test_a_tool_needs_only_a_name(plain):
    whole = {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}}
    assert json.dumps(whole) in prompt(plain, [USER], [{"name": "now"}])


def test_a_special_token_that_is_no_marker_of_the_turn_stays_in_the_answer(tmp_path):
    formatter, tokenizer = write_formatter(tmp_path, "mistral_args")
    assert read(formatter.prepare([USER]), tokenizer, "[THINK]a[/THINK]b[ARGS]<|im_start|>") == (
        "a",
        "b[ARGS]<|im_start|>",
    )
    assert formatter.prepare([USER], TOOLS).tokenizer is formatter.prepare(REPLAY, TOOLS).tokenizer


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel|>analysis<|message|>a@<|channel|>final <|constrain|>json<|message|>b", "a", "b"),
        ("<|channel|>final<|message|>a <|end|> b<|end|>", "", "a <|end|> b"),
        (" to=python<|channel|>commentary<|message|>a", "", "a"),
        (
            "<|channel|>commentary<|message|>a@<|channel|>analysis<|message|>b@<|channel|>final<|message|>c",
            "b",
            "a\n\nc",
        ),
    ],
)
def test_no_channel_marker_leaks(tmp_path, tools, text, reasoning, content):
    formatter, tokenizer = write_formatter(tmp_path, "harmony")
    text = text.replace("@", "<|end|><|start|>assistant")
    assert read(formatter.prepare([USER], tools), tokenizer, text) == (reasoning, content)


def test_a_template_that_drops_old_reasoning_belongs_to_a_thinking_model(tmp_path):
    dropping = CHATML.replace("message.content", "message.content.split('</think>')[-1]")
    formatter, _ = write_formatter(tmp_path, "plain", dropping)
    reply_format = formatter.prepare([USER]).reply_format
    assert (reply_format.think.open, reply_format.thinking) == ("<think>", False)
    call = {"name": "now", "arguments": {"at": "</think>"}}
    assert json.dumps(call) in prompt(formatter, [USER, {"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": TOOLS * 513}, "513 tools, over the limit of 512"),
        ({"tools": [FUNCTION | {"description": "a" * 1_000_000}]}, "over the limit of 1,000,000"),
        ({"tools": [FUNCTION | {"description": "\ud800"}]}, "lone surrogate"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be function"),
        ({"tools": [{"function": "now"}]}, "function must be an object"),
        ({"tools": [{}]}, r"name of tools\[0\]"),
        ({"tools": [{"name": ""}]}, "at least one character"),
        ({"tools": [STRICT | {"parameters": []}]}, "of type object"),
        ({"tools": [STRICT | {"parameters": {"type": "string"}}]}, "of type object"),
        ({"tools": [STRICT | {"parameters": {"properties": 1}}]}, "parameters of the tool now"),
        ({"tools": [STRICT | {"parameters": {"properties": {}, "required": [[]]}}]}, "the tool now"),
        ({"tools": [FUNCTION | {"strict": "yes"}]}, "strict in tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "now"}, "tool_choice must be none, auto"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "then"}}, "'then', which is not in"),
        ({"tools": TOOLS, "parallel_tool_calls": 0}, "parallel_tool_calls must be"),
        ({"constraint": {"regex": "(a"}}, "Cannot compile regex"),
    ],
)
def test_bad_requests(plain, keywords, message):
    with pytest.raises(CorewiseError, match=message):
        plain.prepare([USER], **keywords)


@pytest.mark.parametrize("model", ["hermes", "llama"])
@pytest.mark.parametrize("constraint", [None, {"json_schema": {"type": "object"}}])
def test_many_tools_compile(tmp_path, model, constraint):
    tools = [FUNCTION | {"name": f"a/b:c-{index}"} for index in range(128)]
    turn = write_formatter(tmp_path, model)[0].prepare([USER], tools, constraint=constraint)
    call = '{"name": "a/b:c-127", "parameters": {"at": 1}}'
    if model == "hermes":
        call = f"<tool_call>{call.replace('parameters', 'arguments')}</tool_call>"
    matcher = turn.grammar.matcher()
    assert all(map(matcher.try_advance, turn.tokenizer.encode(call, add_special_tokens=False)))
    assert matcher.accepts(2)
