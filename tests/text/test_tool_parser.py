import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corewise._text import ParsedReply, ReplyDelta, ReplyParser
from corewise._text.reasoning import THINK_TAGS
from corewise._text.tools.formats import HERMES, LLAMA_3, MISTRAL_ARGS, MISTRAL_LIST
from corewise._text.tools.reply import ReplyFormat

TRICKY = json.dumps({"a": '}</tool_call>"[TOOL_CALLS]\\', "b": [{"é": {}}]}, ensure_ascii=False)
CALLS = {
    HERMES: '<tool_call>\n{"name": "f", "arguments": @}\n</tool_call>\n'
    '<tool_call>{"name":"fg","arguments":@}</tool_call>',
    LLAMA_3: '{"name": "f", "parameters": @}',
    MISTRAL_LIST: '[TOOL_CALLS][{"name": "f", "arguments": @, "id": "123456789"}, '
    '{"name": "fg", "arguments": @}]',
    MISTRAL_ARGS: "[TOOL_CALLS]f[ARGS]@[TOOL_CALLS]fg[CALL_ID]123456789[ARGS]@",
}
THINKER = ReplyFormat(think=THINK_TAGS[0])
CALLER = replace(THINKER, names=("f", "fg"))
each_format = pytest.mark.parametrize("form", CALLS, ids=["hermes", "llama", "list", "args"])


def parse(reply_format, pieces, reason="stop"):
    parser = ReplyParser(reply_format)
    deltas = [delta for piece in pieces for delta in parser.push(piece)] + parser.flush()
    assert all(delta.text for delta in deltas)
    reply = ParsedReply.of(deltas)
    calls = [(call.name, call.arguments) for call in reply.calls]
    return reply.reasoning, reply.content, calls, parser.finish_reason(reason)


@pytest.mark.parametrize(
    ("reply_format", "text", "reasoning", "content"),
    [
        (ReplyFormat(), " <think>a</think> <tool_call> ", "", " <think>a</think> <tool_call> "),
        (THINKER, "\n<think>\n a \n\nb\n</think>\n\n    c\n", "a \n\nb", "    c\n"),
        (THINKER, "<think>\n\n</think>\n\nc", "", "c"),
        (THINKER, "<think>a<</thin</think><think>b</think>", "a<</thin", "<think>b</think>"),
        (THINKER, "a <think>b</think>", "", "a <think>b</think>"),
        (THINKER, " <thing>", "", " <thing>"),
        (THINKER, "<think>a <", "a <", ""),
        (THINKER, " \n", "", " \n"),
        (replace(THINKER, thinking=True), "\na\n</think>\n\nb", "a", "b"),
        (replace(THINKER, thinking=True), "a", "a", ""),
        (CALLER, " a << <tool_cal \n<", "", " a << <tool_cal \n<"),
        (replace(CALLER, constrained=True), " <tool_call>", "", " <tool_call>"),
        (replace(CALLER, format=LLAMA_3), '{"name": "f"}', "", '{"name": "f"}'),
        (replace(CALLER, format=LLAMA_3), '{"name": "f"', "", '{"name": "f"'),
        (CALLER, "a <tool_call>" + "b" * 2000, "", "a<tool_call>" + "b" * 2000),
    ],
)
def test_replies_without_calls(reply_format, text, reasoning, content):
    assert parse(reply_format, [text]) == parse(reply_format, text) == (reasoning, content, [], "stop")


def test_deltas_come_as_soon_as_they_are_certain():
    parser = ReplyParser(CALLER)
    assert parser.push("<think>So </") == [ReplyDelta("reasoning", "So")]
    assert parser.push("think>\n\nWait.\n<tool") == [ReplyDelta("content", "Wait.")]
    assert parser.push('_call>\n{"name": "f", "arguments": ') == []
    first, arguments = parser.push('{"a"')
    assert (first, arguments) == (ReplyDelta("call", "f", 0, first.id), ReplyDelta("arguments", '{"a"', 0))
    rest, second, arguments = parser.push(': 1}}</tool_call><tool_call>{"name": "fg", "arguments": {}}')
    assert rest == ReplyDelta("arguments", ": 1}", 0)
    assert (second, arguments) == (ReplyDelta("call", "fg", 1, second.id), ReplyDelta("arguments", "{}", 1))
    assert re.fullmatch("[A-Za-z0-9]{18}", first.id + second.id)
    assert first.id != second.id
    assert parser.flush() == []


def test_json_that_cannot_be_a_bare_call_is_not_held():
    parser = ReplyParser(replace(CALLER, format=LLAMA_3))
    assert (parser.push('{"name": "'), parser.push("B")) == ([], [ReplyDelta("content", '{"name": "B')])


@each_format
def test_a_reply_cut_anywhere_leaks_no_syntax(form):
    reply_format, text = replace(CALLER, format=form, required=True), CALLS[form].replace("@", TRICKY)
    whole = [("f", TRICKY), ("fg", TRICKY)][: CALLS[form].count("@")]
    assert parse(reply_format, [text]) == ("", "", whole, "tool_calls")
    for end in range(len(text)):
        reasoning, content, calls, reason = result = parse(reply_format, [text[:end]], "length")
        assert result == parse(reply_format, text[:end], "length")
        assert (reasoning, content, reason) == ("", "", "length")
        assert all(TRICKY.startswith(arguments) for _, arguments in calls)
        assert [name for name, _ in calls] == ["f", "fg"][: len(calls)]
        # A stop string can end a reply inside the arguments too, and then no client should run the call.
        finished = bool(calls) and calls[-1][1] == TRICKY
        assert parse(reply_format, [text[:end]])[3] == ("tool_calls" if finished else "stop")


@each_format
@settings(derandomize=True, max_examples=50, deadline=None)
@given(data=st.data(), thinking=st.booleans(), constrained=st.booleans())
def test_the_result_is_the_same_however_the_text_is_cut(form, data, thinking, constrained):
    call = CALLS[form].replace("@", TRICKY)
    parts = st.sampled_from(
        [call, call[:40], *form.markers, *THINK_TAGS[0].markers, "<", "[", "{", " ", "\n", "a"]
    )
    text = "".join(data.draw(st.lists(parts, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    reply_format = replace(CALLER, format=form, thinking=thinking, constrained=constrained)
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert parse(reply_format, pieces) == parse(reply_format, [text])


@each_format
@settings(derandomize=True, max_examples=50, deadline=None)
@given(text=st.text('<>[]{}" \n:tnT', max_size=20))
def test_text_without_markers_is_unchanged(form, text):
    assert parse(replace(CALLER, format=form), text) == ("", text, [], "stop")


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", '<tool_call>{"name": "f", "arguments": {'])
@pytest.mark.parametrize("filler", ["<tool_cal", " ", "{"])
def test_what_is_reparsed_is_bounded(start, filler):
    parser = ReplyParser(CALLER)
    parser.push(start + filler * 1500)
    assert len(parser._pending) <= 1000
