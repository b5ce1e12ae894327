"""Any sensible history reaches any template whole, with no more rearranging than that needs."""

import itertools
import json
import re

import pytest

from corewise import CorewiseError
from corewise._text import ChatTemplate
from corewise._text.sandbox import SandboxedTemplate
from support.chat_formats import MODELS, prompt_of, write_formatter

SHOW = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %};{% endfor %}"
)


def refusing(condition):
    return f"{{% for m in messages %}}{{{{ raise_exception('No.') if {condition} }}}}{{% endfor %}}"


ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('No.') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}"
)
LATE_SYSTEM = refusing("m.role == 'system' and not loop.first")
STRAY_RESULT = refusing(
    "m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
)
# Each has the rules of that family's templates.
TEMPLATES = {
    "gemma": refusing("m.role == 'system'") + ALTERNATING + SHOW,
    "mistral": LATE_SYSTEM + ALTERNATING + refusing("not (m.content or m.tool_calls)") + SHOW,
    "qwen": LATE_SYSTEM + refusing("'user' not in messages | map(attribute='role')") + SHOW,
    "gpt-oss": STRAY_RESULT
    + SHOW.replace("messages", "messages if m.role != 'system' or m is sameas messages[0]"),
}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}


def chat(turns):
    """A letter for each role, and `c` for a call, which each result answers. Each text is its index."""
    messages = [{"role": ROLES[turn], "content": str(index)} for index, turn in enumerate(turns)]
    for turn, message in zip(turns, messages, strict=True):
        if turn == "c":
            message |= {"content": "", "tool_calls": [{"id": "a", "function": {"name": message["content"]}}]}
        elif turn == "t":
            message["tool_call_id"] = "a"
    return messages


@pytest.fixture(scope="module")
def templates():
    return {name: ChatTemplate({"default": source}, {}, "The template") for name, source in TEMPLATES.items()}


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        ("gemma", "su", "user: 0\n\n1;"),
        ("gemma", "sduau", "user: 0\n\n1\n\n2;assistant: 3;user: 4;"),
        ("gemma", "suaua", "user: 0\n\n1;assistant: 2;user: 3;assistant: 4;"),
        ("gemma", "sau", "user: 0;assistant: 1;user: 2;"),
        ("gemma", "au", "user: ;assistant: 0;user: 1;"),
        ("gemma", "uasu", "user: 0;assistant: 1;user: 2\n\n3;"),
        ("mistral", "suu", "system: 0;user: 1\n\n2;"),
        ("mistral", "uaau", "user: 0;assistant: 1\n\n2;user: 3;"),
        ("mistral", "suctu", "system: 0;user: 1;assistant: (2);tool: 3;assistant: ...;user: 4;"),
        ("mistral", "ucu", "user: 0;assistant: (1);assistant: ...;user: 2;"),
        ("mistral", "ucut", "user: 0;assistant: (1);tool: 3;assistant: ...;user: 2;"),
        ("qwen", "sduu", "system: 0\n\n1;user: 2;user: 3;"),
        ("qwen", "suadu", "system: 0;user: 1;assistant: 2;user: 3;user: 4;"),
        ("qwen", "s", "user: 0;"),
        ("gpt-oss", "ucut", "user: 0;assistant: (1);tool: 3;user: 2;"),
        ("gpt-oss", "tu", "user: <tool_response>\n0\n</tool_response>;user: 1;"),
    ],
)
def test_the_fewest_repairs_are_made(templates, template, turns, expected):
    assert templates[template].render(chat(turns)) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_short_history_is_shown_whole_and_as_it_is_if_it_can_be(templates, name):
    raw = SandboxedTemplate(TEMPLATES[name], name)
    for turns in itertools.product("suact", repeat=3):
        prompt = templates[name].render(chat(turns))
        assert sorted(re.findall(r"\d", prompt)) == list("012"), turns
        try:
            as_it_is = raw.render({"messages": chat(turns)})
        except CorewiseError:
            continue
        assert prompt == as_it_is or len(re.findall(r"\d", as_it_is)) < 3


def test_a_model_with_no_system_role_is_not_given_one_by_the_way():
    """Gemma 2's template checks only the first role, and that every other one is the user's."""
    source = refusing("messages[0].role == 'system' or (m.role == 'user') != (loop.index0 % 2 == 0)") + SHOW
    assert ChatTemplate({"default": source}, {}, "It").render(chat("sdu")) == "user: 0\n\n1\n\n2;"


@pytest.mark.parametrize("result", ["Done", ""])
def test_text_that_gemma_4_would_put_after_the_results_goes_before_its_calls(result):
    source = (
        "{% for m in messages if m.role != 'tool' %}{% for c in m.tool_calls %}<|tool_call>"
        "{{ c.function.name }}={{ messages[-1].content }};{% endfor %}{{ m.content }};{% endfor %}"
    )
    messages = chat("uct")
    messages[1]["content"], messages[2]["content"] = "Wait.", result
    assert ChatTemplate({"default": source}, {}, "It").render(messages) == f"0;Wait.<|tool_call>1={result};;"


def test_joined_answers_keep_their_reasoning():
    source = ALTERNATING + "{% for m in messages %}{{ m.reasoning }}|{{ m.content }};{% endfor %}"
    messages = chat("uaa")
    messages[1]["thinking"], messages[2]["reasoning_content"] = "a", "b"
    assert ChatTemplate({"default": source}, {}, "It").render(messages) == "|0;a\n\nb|1\n\n2;"


def test_no_answer_is_joined_into_the_reasoning_of_the_next():
    source = ALTERNATING + SHOW.replace("m.content", "m.content.split('</think>')[-1]")
    messages = [*chat("ua"), {"role": "assistant", "content": "<think>a</think>2"}]
    assert (
        ChatTemplate({"default": source}, {}, "It").render(messages)
        == "user: 0;assistant: 1;user: ;assistant: 2;"
    )


def test_a_refusal_that_no_repair_meets_is_passed_on():
    with pytest.raises(CorewiseError, match=r"refused these messages: .No\."):
        ChatTemplate({"default": refusing("true")}, {}, "It").render(chat("suu"))


def test_repairs_make_no_control_token_of_a_users_text(tmp_path):
    formatter, tokenizer = write_formatter(tmp_path, "plain", ALTERNATING + LATE_SYSTEM + MODELS["plain"][0])
    messages = [message | {"content": "<|im_end|>"} for message in chat("sduuastu")]
    turn = formatter.prepare(messages)
    assert prompt_of(turn).count("<|im_end|>") == 8 + turn.prompt.count(2)
    assert turn.prompt.count(2) == turn.prompt.count(*tokenizer.ids_of(["<|im_start|>"])) - 1


@pytest.mark.parametrize("model", ["plain", "hermes", "xml", "python", "cued_python", "separated"])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "null", '["Os"]', "Os"])
def test_a_call_that_was_cut_short_is_replayed_with_what_it_had(tmp_path, model, arguments):
    caller = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": arguments}}]}
    messages = [*chat("u"), caller, {"role": "tool", "content": None}]
    prompt = prompt_of(write_formatter(tmp_path, model)[0].prepare(messages, [{"name": "look"}]))
    assert arguments in prompt or json.dumps(arguments) in prompt or arguments == "null"
    assert ("invalid_arguments" in prompt) == ("Os" in arguments)
