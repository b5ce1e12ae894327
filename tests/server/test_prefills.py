"""Filling in the middle and continuing a message, through the routes."""

import pytest

from corewise import LLM
from support.models import write_model
from support.server import MODEL, OLD_ROUTE, events, refusal, serving
from support.tokenizer import add_tokens

pytestmark = OLD_ROUTE

SEEDED = {"seed": 1, "temperature": 1, "max_tokens": 8}
CHAT = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One,"}]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("coder"), vocab_size=352)
    add_tokens(
        folder, ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
    )
    with LLM(folder) as llm, serving(llm) as served:
        yield llm, served


@pytest.mark.parametrize("prefix", ["def f(", ""])
def test_a_completions_suffix(coder, prefix):
    llm, served = coder
    expected = llm.generate(prefix, suffix="):", **SEEDED)
    answer = served.openai.completions.create(model=MODEL, prompt=prefix, suffix="):", **SEEDED)
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == (
        expected.text,
        expected.stats.prompt_tokens,
    )
    assert answer.usage.prompt_tokens == len(llm.tokenize(prefix + "):")) + 3


@pytest.mark.parametrize("suffix", ["):", ""])
def test_infill_as_an_editors_plugin_asks_for_it(coder, suffix):
    llm, served = coder
    file = {"filename": "a.py", "text": "import os"}
    request = {
        "input_prefix": "# Sums\n",
        "prompt": "def f(",
        "input_suffix": suffix,
        "input_extra": [file | {"time": 1}],
    }
    request |= {
        "n_indent": 4,
        "t_max_predict_ms": 500,
        "cache_prompt": True,
        "response_fields": ["content"],
        **SEEDED,
    }
    expected = llm.generate("# Sums\ndef f(", suffix=suffix, context_files=[file], **SEEDED)
    plain, chunks = served.post("/infill", **request), events(served.post("/infill", stream=True, **request))
    assert plain.json()["content"] == "".join(chunk["content"] for chunk in chunks) == expected.text
    assert chunks[-1]["tokens_evaluated"] == expected.stats.prompt_tokens
    assert "input_extra[].time" in plain.headers["x-ignored-fields"]


def test_bad_requests_to_fill_in(coder, served):
    for server, path, fields, cause in (
        (served, "/infill", {"input_prefix": "a", "input_suffix": "b"}, "middle"),
        (coder[1], "/infill", {"input_prefix": "a"}, "input_suffix is required"),
        (coder[1], "/infill", {"input_prefix": "a", "input_suffix": "", "input_extra": [5]}, "context_files"),
        (coder[1], "/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
    ):
        assert cause in refusal(server.post(path, **fields))["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"messages": [CHAT[0], CHAT[1] | {"prefix": True}]},
        {"messages": [CHAT[0], CHAT[1] | {"partial": True}]},
    ],
)
def test_a_last_message_is_continued(served, llm, fields):
    request = {"messages": CHAT} | fields
    tokens = served.post("/tokenize", **request).json()["tokens"]
    assert llm.detokenize(tokens).endswith("assistant\nOne,")
    answer = served.post("/v1/chat/completions", **request, **SEEDED).json()
    assert (
        answer["choices"][0]["message"]["content"]
        == llm.chat(CHAT, continue_final_message=True, **SEEDED).text
    )


def test_a_response_continues_a_last_message(served, llm):
    answer = served.post("/v1/responses", input=CHAT, continue_final_message=True, **SEEDED).json()
    assert (
        answer["output"][0]["content"][0]["text"]
        == llm.chat(CHAT, continue_final_message=True, **SEEDED).text
    )
