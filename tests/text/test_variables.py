"""`reasoning_effort` and `chat_template_kwargs` reach the template, or are refused."""

import pytest

from corewise import CorewiseError
from support.chat_formats import write_formatter

HELLO = [{"role": "user", "content": "Hello"}]
CLOSED = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def formatters(tmp_path_factory):
    return {
        model: write_formatter(tmp_path_factory.mktemp(model), model)[0]
        for model in ("plain", "opened", "switched", "harmony")
    }


def prompt(turn):
    return b"".join(map(turn.tokenizer.token_bytes, turn.prompt)).decode()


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
    assert (bool(turn.reply_format.think), prompt(turn).endswith(CLOSED)) == (reasons, not reasons)


@pytest.mark.parametrize("keywords", [effort("high"), variables(reasoning_effort="high")])
def test_a_level(formatters, keywords):
    assert prompt(formatters["harmony"].prepare(HELLO, **keywords)).startswith("Effort: high\n")


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        ("plain", effort("none")),
        ("plain", variables()),
        ("plain", variables(enable_thinking=False)),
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
        ("opened", variables(enable_thinking=False), "cannot turn reasoning off. Leave out enable_thinking"),
        ("harmony", effort("none"), "one of low, medium, high,"),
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
