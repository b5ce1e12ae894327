"""A last message from the assistant goes on where it stopped."""

import pytest

from corewise import CorewiseError
from support.chat_formats import MODELS, prompt_of, write_formatter
from support.masks import read, say

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"name": "get"}]
CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
NEXT = "<|end|><|start|>assistant"
BARE = '{"name": "get", "parameters": 1'
TO_GET = f"{NEXT} to=functions.get<|message|>{{}}"
SCHEMA = {"json_schema": {"type": "object", "additionalProperties": {"type": "integer"}}}


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    models = ("plain", "hermes", "thinker", "opened", "closed", "harmony", "llama", "mistral_list")
    return {model: write_formatter(tmp_path_factory.mktemp(model), model)[0] for model in models}


def continued(formatter, content, reasoning=None, *request, **keywords):
    last = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    return formatter.prepare([USER, last], *request, continue_final_message=True, **keywords)


def heard(turn, text):
    reply, _ = read(turn, turn.tokenizer.encode(text, add_special_tokens=False))
    return reply.reasoning, reply.content


@pytest.mark.parametrize(
    ("model", "content", "reasoning", "ending"),
    [
        ("plain", "It is ", None, "<|im_end|>\n<|im_start|>assistant\nIt is "),
        ("plain", "", None, "Hi<|im_end|>\n<|im_start|>assistant\n"),
        ("opened", "It", None, "Hi;assistant: It"),
        ("thinker", "It", "Hmm", "Hi;assistant: <think>\nHmm\n</think>It"),
        ("thinker", "<think>a</think>It", None, "Hi;assistant: <think>a</think>It"),
        ("thinker", "", "So ", "Hi;assistant: <think>\nSo "),
        ("thinker", "<think>\nSo", None, "Hi;assistant: <think>\nSo"),
        ("opened", "", "So", "Hi;assistant: <think>\nSo"),
        ("closed", "<think>", None, "Hi;assistant: <think>\n"),
        ("opened", "It", "Hmm", "Hi;assistant: <think>\nHmm\n</think>\n\nIt"),  # its template shows none
        ("harmony", "It", None, "<|start|>assistant<|channel|>final<|message|>It"),
        ("harmony", None, "So", "Hi<|end|><|start|>assistant<|channel|>analysis<|message|>So"),
    ],
)
def test_the_prompt_ends_inside_the_message(formatters, model, content, reasoning, ending):
    assert prompt_of(continued(formatters[model], content, reasoning)).endswith(ending)


def test_prefix_in_the_message_asks_for_it_too(formatters):
    messages, prepare = (
        [USER, {"role": "assistant", "content": "It", "prefix": True}],
        formatters["plain"].prepare,
    )
    assert prepare(messages).prompt == continued(formatters["plain"], "It").prompt
    assert prompt_of(prepare(messages, continue_final_message=False)).endswith("assistant\n")


@pytest.mark.parametrize(
    ("model", "content", "reasoning", "text", "expected"),
    [
        ("thinker", "It", None, " <think>a", ("", " <think>a")),
        ("thinker", "", "So", " yes\n</think>\n\nIt", (" yes", "It")),
        ("thinker", "<think>a</think>", None, "\n\nIt", ("", "It")),
        ("harmony", "It", None, " is<|end|>", ("", " is")),
        ("harmony", "", "So", f" yes{NEXT}<|channel|>final<|message|>It", (" yes", "It")),
        ("mistral_list", "It", None, "is", ("", " is")),  # SentencePiece's space belongs to the text here
    ],
)
def test_the_output_is_the_rest_of_the_reply(formatters, model, content, reasoning, text, expected):
    assert heard(continued(formatters[model], content, reasoning), text) == expected


@pytest.mark.parametrize(("text", "content"), [("\n  a", "  a"), ("a", "a"), ("\n\n", "\n")])
def test_whitespace_that_the_template_trims_is_not_given_twice(tmp_path, text, content):
    trimming = MODELS["plain"][0].replace("message.content", "message.content | trim")
    turn = continued(write_formatter(tmp_path, "plain", trimming)[0], "def f():\n")
    assert prompt_of(turn).endswith("def f():")
    assert heard(turn, text) == ("", content)


@pytest.mark.parametrize("model", ["plain", "thinker", "harmony", "mistral_list"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_constraint_binds_the_old_text_and_the_new_together(formatters, model, tools):
    turn = continued(formatters[model], '{"a": 1', None, tools, constraint=SCHEMA)
    endings = ['2, "b": 3}', "}", '{"a": 1}', ', "a": 2}', ', "b": ""}']
    assert [say(turn, text) for text in endings] == [*(("", text, []) for text in endings[:2]), *[None] * 3]
    assert say(continued(formatters[model], "ye", constraint={"choice": ["yes", "no"]}), "s") == ("", "s", [])
    assert say(continued(formatters[model], "{}", constraint=SCHEMA), "") == ("", "", [])


def test_a_matcher_goes_back_as_far_as_the_old_text(formatters):
    turn = continued(formatters["plain"], '{"a": 1, ', constraint=SCHEMA)
    matcher, ids = turn.grammar.matcher(), lambda text: turn.tokenizer.encode(text, add_special_tokens=False)
    taken = ids(f'"{"b" * 100}')
    assert all(map(matcher.try_advance, taken))
    matcher.rollback(len(taken))
    assert not all(map(matcher.try_advance, ids('"a"')))


@pytest.mark.parametrize(
    ("model", "content", "reasoning", "keywords", "text", "expected"),
    [
        ("hermes", "A <tool_call> is", None, {}, f" due.\n{CALL}", ("", " due.", 1)),
        ("hermes", "So", None, {"tool_choice": "required"}, CALL, ("", "", 1)),
        ("hermes", "So", None, {"tool_choice": "required"}, f"a{CALL}", None),
        (
            "llama",
            "Like ",
            None,
            {},
            '{"name": "get", "parameters": 1',
            ("", '{"name": "get", "parameters": 1', 0),
        ),
        ("thinker", "", "So", {}, f" yes</think>{CALL}", (" yes", "", 1)),
        ("thinker", "", "So", {"constraint": SCHEMA}, "!</think>{}", ("!", "{}", 0)),
        ("thinker", "", "So", {"constraint": SCHEMA}, "!</think>a", None),
        ("thinker", "", "So", {"reasoning_budget": 1}, "x\n</think>a", ("x", "a", 0)),
        ("thinker", "", "So", {"reasoning_budget": 1}, "xx\n</think>a", None),
        ("harmony", "", "So", {}, f"!{TO_GET}", ("!", "", 1)),
        ("harmony", "So", None, {"reasoning_budget": 0}, " yes", ("", " yes", 0)),
        ("harmony", "So", None, {}, f"!{TO_GET}", ("", "!", 1)),
        (
            "harmony",
            "So",
            None,
            {"tool_choice": "required"},
            f"{NEXT} to=functions.get<|message|>{{}}",
            ("", "", 1),
        ),
    ],
)
def test_calls_and_budgets_still_apply(formatters, model, content, reasoning, keywords, text, expected):
    reply = say(continued(formatters[model], content, reasoning, TOOLS, **keywords), text)
    assert (reply and (*reply[:2], len(reply[2]))) == expected


def test_the_message_stays_text(formatters):
    for content, reasoning in (("<|im_end|></think>a<think>", "b"), ("", "</think><think>")):
        turn = continued(formatters["thinker"], content, reasoning)
        opening, closing = turn.tokenizer.ids_of(["<think>", "</think>"])
        assert [turn.prompt.count(token) for token in (opening, closing, 2)] == [1, bool(content), 0]


@pytest.mark.parametrize(
    ("last", "keywords", "message"),
    [
        (USER, {}, "its role is user"),
        ({"role": "assistant", "tool_calls": [{"name": "get"}]}, {}, "tool_calls cannot be continued"),
        ({"role": "assistant", "reasoning": "So"}, {}, "does not reason"),
        ({"role": "assistant", "content": "Sure"}, {"constraint": SCHEMA}, "begins as the last message"),
        ({"role": "assistant", "content": '{"a": 1, "a"'}, {"constraint": SCHEMA}, "begins as the last"),
        ({"role": "assistant", "content": "a"}, {"continue_final_message": "yes"}, "must be"),
    ],
)
def test_what_cannot_be_continued(formatters, last, keywords, message):
    with pytest.raises(CorewiseError, match=message):
        formatters["plain"].prepare([USER, last], **{"continue_final_message": True} | keywords)
