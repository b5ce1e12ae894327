"""Reasoning and tool calls in outputs and pieces."""

import json

import pytest

from corewise import LLM, CorewiseError
from corewise._engine.outputs import joined
from support.models import write_model
from support.replies import REPLY, THINKING_CHATML, THOUGHT, TOOLS, saying, thinker, tokens_of

CHAT = [{"role": "user", "content": "Paint it"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker")) as loaded:
        yield loaded


def parts(output):
    calls = [(call.index, call.name, call.arguments) for call in output.tool_calls]
    return output.reasoning, output.text, calls, output.finish_reason


def test_an_answer_comes_apart(llm):
    with saying(llm, REPLY):
        output = llm.chat(CHAT, TOOLS)
    calls = [(0, "paint", '{"colour": "red"}'), (1, "wait", "{}")]
    assert parts(output) == ("A wall.", "I will.", calls, "tool_calls")
    assert output.stats.reasoning_tokens == len(tokens_of(llm, THOUGHT))
    assert len({call.id for call in output.tool_calls}) == 2


def test_pieces_add_up_to_the_output_wherever_it_is_cut(llm):
    with saying(llm, REPLY):
        for limit in range(1, len(tokens_of(llm, REPLY)), 19):
            output = llm.chat(CHAT, TOOLS, max_tokens=limit)
            assert output.finish_reason == "length"
            assert parts(joined(list(llm.stream(CHAT, TOOLS, max_tokens=limit)))) == parts(output)


def test_a_constraint_binds_the_answer_and_not_the_reasoning(llm):
    with saying(llm, THOUGHT, "\n\n", "yes"):
        assert parts(llm.chat(CHAT, choice=["yes", "no"])) == ("A wall.", "yes", [], "stop")


def test_a_raw_prompt_is_left_as_it_is(llm):
    with saying(llm, REPLY):
        assert parts(llm.generate("Hello")) == ("", REPLY, [], "stop")


def test_a_random_model_is_held_to_the_chosen_tool(llm):
    no_thinking = {tokens_of(llm, "h")[0]: -100}
    choice = {"type": "function", "function": {"name": "paint"}}
    for output in llm.chat(CHAT, TOOLS, tool_choice=choice, n=4, seed=0, logit_bias=no_thinking):
        (call,) = output.tool_calls
        assert (output.finish_reason, call.name) == ("tool_calls", "paint")
        assert json.loads(call.arguments) in ({"colour": "red"}, {"colour": "green"})


@pytest.mark.parametrize(
    "keywords", [{"tools": TOOLS}, {"tool_choice": "auto"}, {"parallel_tool_calls": False}]
)
def test_tools_need_messages(llm, keywords):
    for call in (llm.generate, llm.stream):
        with pytest.raises(CorewiseError, match="needs messages"):
            call("Hello", **keywords)


def test_a_budget_ends_the_reasoning_of_every_sample_with_and_without_drafts(tmp_path):
    opening = THINKING_CHATML + "<think>"
    model = write_model(tmp_path, chat_template=opening, max_position_embeddings=2048)
    outputs = {}
    for speculate in ("off", 4):
        with LLM(model, speculate=speculate) as loaded:
            repeats = {tokens_of(loaded, letter)[0]: 100 for letter in "xy"}  # which makes drafts likely
            keywords = {"reasoning_budget": 20, "choice": ["yes", "no"], "logit_bias": repeats}
            outputs[speculate] = loaded.chat(CHAT, n=3, seed=0, logprobs=1, **keywords)
    assert sum(output.stats.drafted_tokens for output in outputs[4]) > 0
    for plain, drafted in zip(outputs["off"], outputs[4], strict=True):
        assert (len(plain.reasoning), plain.text, plain.finish_reason) == (20, "yes", "stop")
        assert (plain.token_ids, plain.logprobs) == (drafted.token_ids, drafted.logprobs)
