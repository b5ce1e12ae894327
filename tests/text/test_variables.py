"""`reasoning_effort` and `chat_template_kwargs` reach the template, or are refused."""

import pytest

from corewise import CorewiseError
from support.chat_formats import prompt_of, write_formatter

HELLO = [{"role": "user", "content": "Hello"}]
CLOSED = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    return {
        model: write_formatter(tmp_path_factory.mktemp(model), model)[0]
        for model in ("plain", "opened", "switched", "harmony", "tokens_only", "recipients")
    }


def effort(level):
    return {"reasoning_effort": level}


def variables(**given):
    return {"chat_template_kwargs": given}


@pytest.mark.parametrize(
    ("keywords", "reasons"),
    [
        ({}, True),
        (effort("low"), True),
        (variables(enable_thinking=None), True),
        (effort("none"), False),
        (variables(enable_thinking=False), False),
        (effort("none") | variables(enable_thinking=False), False),
    ],
)
def test_a_switch(formatters, keywords, reasons):
    turn = formatters["switched"].prepare(HELLO, **keywords)
    assert (bool(turn.reply_format.think), prompt_of(turn).endswith(CLOSED)) == (reasons, not reasons)


@pytest.mark.parametrize("keywords", [effort("high"), variables(reasoning_effort="high")])
def test_a_level(formatters, keywords):
    assert prompt_of(formatters["harmony"].prepare(HELLO, **keywords)).startswith("Effort: high\n")


def test_a_level_under_another_name(formatters):
    assert prompt_of(formatters["recipients"].prepare(HELLO, **effort("low"))).startswith("Strength: low<")


def test_high_is_the_top_level_of_a_template_that_has_no_such(tmp_path):
    levels = "{{ reasoning_effort if reasoning_effort in ('low', 'xhigh') }} {{ messages[0].content }}"
    formatter, _ = write_formatter(tmp_path, "plain", levels)
    assert prompt_of(formatter.prepare(HELLO, **effort("high"))) == "xhigh Hello"


@pytest.mark.parametrize(
    "is_on", ["thinking", "'/no_think' not in messages[-1].content"], ids=["a variable", "a command"]
)
def test_other_switches(tmp_path, is_on):
    source = "{{ messages[-1].content.replace('/no_think', '') }}<think>{{ '</think>' if not (@) }}"
    formatter, _ = write_formatter(tmp_path, "plain", source.replace("@", is_on))
    assert prompt_of(formatter.prepare(HELLO, **effort("low"))) == "Hello<think>"
    for off in (effort("none"), variables(enable_thinking=False)):
        assert prompt_of(formatter.prepare(HELLO, **off)) == "Hello<think></think>"


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        ("plain", effort("none")),
        ("plain", variables()),
        ("plain", variables(enable_thinking=False)),
        ("tokens_only", effort("none")),
        ("opened", effort("medium")),
        ("harmony", variables(enable_thinking=True)),
    ],
)
def test_asking_for_what_the_model_does_anyway(formatters, model, keywords):
    assert formatters[model].prepare(HELLO, **keywords).prompt == formatters[model].prepare(HELLO).prompt


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        ("plain", effort("high"), "cannot turn reasoning on. Leave out reasoning_effort"),
        (
            "tokens_only",
            variables(enable_thinking=True),
            "cannot turn reasoning on. Leave out enable_thinking",
        ),
        ("opened", {"reasoning_budget": -1}, "reasoning_budget must be"),
        ("harmony", effort("max"), "one of none, low, medium, high,"),
        ("switched", effort("hard"), "one of none, minimal"),
        ("switched", effort("low") | variables(enable_thinking=False), "contradicts enable_thinking"),
        ("switched", variables(enable_thinking="false"), "must be true or false"),
        ("switched", variables(enable_thinkng=False), "no variable 'enable_thinkng'"),
        ("switched", variables(enable_thinking=print), "only JSON values"),
        ("switched", {"chat_template_kwargs": [1]}, "must be an object"),
        ("plain", variables(messages=[]), "no variable 'messages'"),
        ("plain", variables(add_generation_prompt=False), "no variable 'add_generation_prompt'"),
    ],
)
def test_what_cannot_be_honoured(formatters, model, keywords, message):
    with pytest.raises(CorewiseError, match=message):
        formatters[model].prepare(HELLO, **keywords)


@pytest.mark.parametrize(
    ("model", "given", "kept", "dropped"),
    [
        ("plain", effort("high"), {}, ["reasoning_effort"]),
        ("plain", effort("none"), effort("none"), []),
        ("switched", effort("minimal"), effort("minimal"), []),
        ("switched", effort("default"), {}, ["reasoning_effort"]),
        ("harmony", effort("minimal"), effort("low"), []),
        ("harmony", effort("max"), effort("high"), []),
        ("plain", variables(enable_thinking=True), variables(), ["chat_template_kwargs.enable_thinking"]),
        (
            "switched",
            variables(enable_thinking=False, tone="dry"),
            variables(enable_thinking=False),
            ["chat_template_kwargs.tone"],
        ),
    ],
)
def test_hints_are_fitted_to_the_model(formatters, model, given, kept, dropped):
    assert formatters[model].followable(given) == (dict.fromkeys(effort(0) | variables()) | kept, dropped)
    assert formatters[model].prepare(HELLO, **kept).prompt
