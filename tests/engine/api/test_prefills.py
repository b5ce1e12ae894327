"""Filling in the middle, and continuing a message, through `LLM`."""

import json

import pytest

from corewise import LLM, CorewiseError
from support.models import write_model
from support.replies import THINKING_CHATML, saying, tokens_of
from support.tokenizer import add_tokens

TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """The usual tiny model, whose last merges give way to Qwen's tokens."""
    folder = write_model(tmp_path_factory.mktemp("coder"), chat_template=THINKING_CHATML)
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    for _ in TOKENS:
        del spec["model"]["vocab"]["".join(spec["model"]["merges"].pop())]
    (folder / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    add_tokens(folder, TOKENS, special=False)
    with LLM(folder, speculate="off") as loaded:
        yield loaded


def test_a_suffix_gives_the_prompt_that_could_be_written_out(llm):
    written = "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"
    settings = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    assert (
        llm.generate("a = ", suffix="\nb", **settings).token_ids
        == llm.generate(written, **settings).token_ids
    )


@pytest.mark.parametrize("constraint", [{}, {"regex": "(?s).*"}])
def test_the_middle_ends_where_another_file_would_begin(llm, constraint):
    with saying(llm, " 1<|file_sep|>b.py"):
        output = llm.generate("", suffix="", **constraint)
    assert (output.text, output.finish_reason) == (" 1", "stop")
    with saying(llm, " 1<|file_sep|>b.py"):
        assert llm.generate("a").text == " 1<|file_sep|>b.py"


def test_a_suffix_is_refused_where_it_would_be_ignored(llm, tmp_path):
    with pytest.raises(CorewiseError, match="needs a raw prompt"):
        llm.chat([USER], suffix="a")
    with pytest.raises(CorewiseError, match="context_files needs a suffix"):
        llm.generate("a", context_files=[])
    with LLM(write_model(tmp_path)) as other, pytest.raises(CorewiseError, match="no tokens for filling in"):
        other.generate("a", suffix="b")


def test_an_answer_that_was_cut_goes_on_as_it_would_have(llm):
    settings = {"temperature": 0, "regex": "[A-Z]{8}"}
    whole = llm.chat([USER], **settings, logit_bias={tokens_of(llm, "<")[0]: float("-inf")}).text
    begun = [USER, {"role": "assistant", "content": whole[:3]}]
    assert llm.chat(begun, continue_final_message=True, **settings).text == whole[3:]


def test_reasoning_that_was_cut_goes_on(llm):
    with saying(llm, " yes\n</think>\n\nHello"):
        output = llm.chat(
            [USER, {"role": "assistant", "reasoning_content": "So"}], continue_final_message=True
        )
    assert (output.reasoning, output.text) == (" yes", "Hello")
