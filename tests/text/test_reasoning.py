"""Each family's way to reason, and the budget that ends it."""

import pytest

from support.chat_formats import MODELS, write_formatter
from support.masks import allowed, longest, read, say

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "get"}]
NEXT = "<|start|>assistant"
# What opens the reasoning, what a budget closes it with, and what leads on to the answer.
BLOCKS = {
    "thinker": ("<think>", "\n</think>", "\n\n"),
    "opened": ("", "\n</think>", "\n\n"),
    "gemma": ("<|channel>thought", "\n<channel|>", "\n\n"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|>", f"{NEXT}<|channel|>final<|message|>"),
    "recipients": (" to=self<|message|>", "<|eom|>", f"{NEXT} to=user<|message|>"),
}


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    return {model: write_formatter(tmp_path_factory.mktemp(model), model)[0] for model in [*BLOCKS, "xml"]}


def write(turn, matcher, data):
    tokens = []
    while data:
        tokens.append(longest(turn, allowed(matcher), data))
        matcher.advance(tokens[-1])
        data = data[len(turn.tokenizer.token_bytes(tokens[-1])) :]
    return tokens


def forced(turn, matcher):
    """The text up to where the model has a choice again."""
    data = b""
    while len(options := allowed(matcher)) == 1:
        matcher.advance(options[0])
        data += turn.tokenizer.token_bytes(options[0])
    return data.decode()


@pytest.mark.parametrize("model", BLOCKS)
@pytest.mark.parametrize("request_has", [{}, {"tools": TOOLS}, {"constraint": {"choice": ["Hi", "No"]}}])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_spent_budget_closes_the_reasoning(formatters, model, request_has, budget):
    turn = formatters[model].prepare(HELLO, reasoning_budget=budget, **request_has)
    opening, closing, gap = BLOCKS[model]
    assert say(turn, f"{opening}{'x' * budget}{closing}{gap}Hi") == ("x" * budget, "Hi", [])
    assert say(turn, f"{opening}{'x' * (budget + 1)}{closing}{gap}Hi") is None
    matcher = turn.grammar.matcher()
    write(turn, matcher, f"{opening}{'x' * budget}".encode())
    assert forced(turn, matcher).startswith(closing)


@pytest.mark.parametrize("model", ["opened", "harmony"])
def test_reasoning_that_has_no_switch_is_turned_off_by_closing_it_at_once(formatters, model):
    turn, (opening, closing, gap) = formatters[model].prepare(HELLO, reasoning_effort="none"), BLOCKS[model]
    assert say(turn, f"{opening}{closing}{gap}Hi") == ("", "Hi", [])
    assert say(turn, f"{opening}x{closing}{gap}Hi") is None
    assert say(turn, f"{opening}{closing}{NEXT}{opening}x{closing}{gap}Hi") != ("x", "Hi", [])


def test_a_budget_binds_nothing_but_reasoning(formatters):
    turn, long = formatters["xml"].prepare(HELLO, TOOLS, reasoning_budget=25), "x" * 40
    call = "<tool_call>\n<function=get>\n</function>\n</tool_call>"
    assert say(turn, f"{long}<think>{long}") == ("", f"{long}<think>{long}", [])
    assert say(turn, f"<think>x</think>{long}") == ("x", long, [])
    assert say(turn, f"<think>x{call}\n{call}") == ("x", "", [("get", "{}")] * 2)


@pytest.mark.parametrize(("begun", "rest"), [(b"x\n", "</think>"), (b"</", "think>"), (b"x<", "/think>")])
def test_a_tag_that_the_model_has_begun_is_completed(formatters, begun, rest):
    turn = formatters["opened"].prepare(HELLO, reasoning_budget=2)
    matcher = turn.grammar.matcher()
    write(turn, matcher, begun)
    assert forced(turn, matcher) == rest


def test_a_character_is_finished_before_the_tag(formatters):
    turn = formatters["opened"].prepare(HELLO, reasoning_budget=1)
    matcher = turn.grammar.matcher()
    tokens = write(turn, matcher, "€\n</think>".encode())
    assert read(turn, tokens)[0].reasoning == "€"


def test_drafts_that_are_taken_back_cost_no_budget(formatters):
    turn = formatters["thinker"].prepare(HELLO, reasoning_budget=2)
    matcher = turn.grammar.matcher()
    write(turn, matcher, b"<think>x")
    matcher.rollback(len(write(turn, matcher, b"x\n</think>Hi")))
    assert forced(turn, matcher) == ""
    write(turn, matcher, b"x")
    assert forced(turn, matcher) == "\n</think>"


def test_the_template_shows_what_goes_before_the_closing_tag(tmp_path):
    formatter, _ = write_formatter(
        tmp_path, "thinker", MODELS["thinker"][0].replace("\\n</think>", "</think>")
    )
    turn = formatter.prepare(HELLO, reasoning_budget=0)
    matcher = turn.grammar.matcher()
    write(turn, matcher, b"<think>")
    assert forced(turn, matcher) == "</think>"


def test_newlines_after_a_closing_tag_in_the_prompt_are_no_part_of_the_reply(tmp_path):
    formatter, _ = write_formatter(tmp_path, "pairs", MODELS["pairs"][0] + "<think></think>")
    assert say(formatter.prepare(HELLO, TOOLS), "\nHi") == ("", "Hi", [])
    turn = formatter.prepare(HELLO, TOOLS, tool_choice="required")
    assert say(turn, "\n<tool_call>get</tool_call>") == ("", "", [("get", "{}")])


def test_qwen3s_template_without_its_switch_is_of_a_model_that_does_not_reason(tmp_path):
    hybrid = "{% set ns = namespace(last_query_index=0) %}{{ ns.last_query_index }}" + MODELS["thinker"][0]
    endings = {"": False, "<think>\n": True, "{{ '<think></think>' if enable_thinking is false }}": True}
    for ending, reasons in endings.items():
        assert write_formatter(tmp_path, "thinker", hybrid + ending)[0].can_reason == reasons


def test_tags_around_the_answer_are_removed(tmp_path):
    asking = "{{ 'Use <think></think> and <response></response>.' if thinking }}" + MODELS["plain"][0]
    turn = write_formatter(tmp_path, "plain", asking)[0].prepare(HELLO, reasoning_effort="low")
    tokens = turn.tokenizer.encode("<think>a</think><response>b <c></response>", add_special_tokens=False)
    reply, _ = read(turn, tokens)
    assert (reply.reasoning, reply.content) == ("a", "b <c>")


@pytest.mark.parametrize("role", ["assistant", "functions.get to=assistant"])
def test_no_marker_between_messages_leaks(formatters, role):
    turn = formatters["harmony"].prepare(HELLO)
    text = f"<|channel|>final<|message|>a<|end|><|start|>{role}<|channel|>commentary<|message|>b"
    assert read(turn, turn.tokenizer.encode(text, add_special_tokens=False))[0].content == "a\n\nb"


def test_a_newline_may_lead_to_the_opening_tag_only_where_the_template_has_one(tmp_path, formatters):
    leading, _ = write_formatter(tmp_path, "thinker", MODELS["thinker"][0].replace("'<think>", "'\\n<think>"))
    text, constraint = "\n<think>a</think>\n\nHi", {"choice": ["Hi"]}
    assert say(leading.prepare(HELLO, constraint=constraint), text) == ("a", "Hi", [])
    assert say(formatters["thinker"].prepare(HELLO, constraint=constraint), text) is None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_model_with_channels_and_no_format_of_calls_writes_them_as_text(tmp_path, choice):
    formatter, _ = write_formatter(tmp_path, "harmony", MODELS["harmony"][0].replace("to=functions", "?"))
    opening, closing, gap = BLOCKS["harmony"]
    text = f'{opening}a{closing}{gap}<tool_call>{{"name": "get", "arguments": {{}}}}</tool_call>'
    assert say(formatter.prepare(HELLO, TOOLS, tool_choice=choice), text) == ("a", "", [("get", "{}")])
