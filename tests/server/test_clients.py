"""Requests in the shapes that other people's programs send."""

import socket

import pytest

from support.engine import held, wait_until
from support.models import log_softmax, random_tokens
from support.server import events, refusal

CHAT = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 6}
NEUTRAL = {
    "n": 1, "best_of": 1, "use_beam_search": False, "top_p": 1, "repetition_penalty": 1.0, "stream": False,
    "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "stop": "", "seed": None, "user": "",
    "suffix": None, "logprobs": None, "response_format": {"type": "text"},
}  # fmt: skip


def test_neutral_values_change_nothing(served, llm):
    answer = served.post("/v1/completions", prompt="Hello", echo=False, **GREEDY, **NEUTRAL).json()
    assert answer["choices"][0]["text"] == llm.generate("Hello", **GREEDY).text

    expected = llm.chat(CHAT, **GREEDY).text
    own = {"tools": [], "tool_choice": "auto", "chat_template_kwargs": {"enable_thinking": False}}
    chat = {"functions": [], "function_call": "none", "verbosity": "medium", "reasoning_effort": "none"}
    answer = served.post("/v1/chat/completions", messages=CHAT, **GREEDY, **NEUTRAL, **own, **chat).json()
    assert answer["choices"][0]["message"]["content"] == expected

    own |= {
        "include": [],
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"verbosity": "medium"},
    }
    answer = served.post("/v1/responses", input=CHAT, temperature=0, max_output_tokens=6, **own).json()
    assert answer["output"][0]["content"][0]["text"] == expected


@pytest.mark.parametrize(
    "said",
    [
        {"content": "No", "refusal": None, "annotations": [], "audio": None, "function_call": None},
        {"content": "No", "tool_calls": [], "parsed": {"a": 1}, "provider_specific_fields": {}},
        {"content": None, "refusal": "No"},
        {"content": [{"type": "refusal", "refusal": "No"}]},
    ],
)
def test_a_replayed_answer(served, said):
    def tokens(fields):
        return served.post("/tokenize", messages=[*CHAT, {"role": "assistant", **fields}, *CHAT]).json()[
            "tokens"
        ]

    assert tokens(said) == tokens({"content": "No"})


def test_instructions_and_a_developer_message_become_one(served, llm):
    said = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    given = [{"role": "developer", "content": "Be kind"}, *CHAT, said, *CHAT]
    answer = served.post("/v1/responses", instructions="Be brief", input=given, max_output_tokens=1).json()
    chat = [{"role": "system", "content": "Be brief\n\nBe kind"}, *CHAT, said | {"content": "No"}, *CHAT]
    assert answer["usage"]["input_tokens"] == llm.chat(chat, max_tokens=0).stats.prompt_tokens


def test_a_harness_scores_a_batch_of_token_ids(served, llm):
    prompts = [random_tokens(length, seed=length) for length in (1, 9, 70)]
    request = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True, "n": 2}
    choices = served.post("/v1/completions", prompt=prompts, **request).json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(6))
    for choice in choices:
        prompt = prompts[choice["index"] // 2]
        expected = [
            row[token] for row, token in zip(log_softmax(llm.logits(prompt)), prompt[1:], strict=False)
        ]
        first, *scores, _ = choice["logprobs"]["token_logprobs"]
        assert (first, scores) == (None, pytest.approx(expected, abs=1e-6))


def test_no_chunk_comes_before_the_first_token(served, llm, monkeypatch):
    """vLLM's benchmark would report the time of that chunk as the time to the first token."""
    monkeypatch.setattr("corewise._server.generation.KEEP_ALIVE_S", 0.01)
    with held(llm):
        connection = served.send("/v1/chat/completions", messages=CHAT, stream=True, **GREEDY)
        wait_until(lambda: b"keep-alive\n\n" in connection.recv(65_536, socket.MSG_PEEK))
        assert b"data:" not in connection.recv(65_536)
    connection.close()


def test_a_stop_may_name_a_special_token(served):
    request = {"prompt": "Hello", "logit_bias": {"1": 100}, "stop": ["<|im_start|>"], "stream": True}
    *chunks, last, _ = events(
        served.post("/v1/completions", stream_options={"include_usage": True}, **request)
    )
    assert (chunks[-1]["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.mark.parametrize("characters", [600, 100_000])
def test_a_long_prompt_has_the_code_and_the_words_that_clients_look_for(served, characters):
    messages = [{"role": "user", "content": "x" * characters}]
    error = refusal(served.post("/v1/chat/completions", messages=messages))
    assert error["code"] == "context_length_exceeded"
    assert "is longer than the model's context length" in error["message"]
