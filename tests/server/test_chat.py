"""Chats through the official client, held against the Python API and the client's own types."""

import enum

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.server import MODEL, events

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
PATH = "/v1/chat/completions"


def test_an_answer_is_that_of_the_python_api(client, llm):
    known = {"seed": 3, "temperature": 1.4, "top_p": 0.95, "presence_penalty": 0.5, "frequency_penalty": -0.5}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True}
    expected = llm.chat(CHAT, n=2, max_tokens=20, logit_bias={70: 3}, **known, **extra)
    answer = client.chat.completions.create(
        model=MODEL,
        messages=CHAT,
        n=2,
        max_completion_tokens=20,
        logit_bias={"70": 3},
        extra_body=extra,
        **known,
    )
    ChatCompletion.model_validate(answer.to_dict())
    assert [(c.index, c.message.content, c.finish_reason) for c in answer.choices] == [
        (index, output.text, "length") for index, output in enumerate(expected)
    ]
    prompt = expected[0].stats.prompt_tokens
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 40, prompt + 40)
    assert usage.prompt_tokens_details.cached_tokens == prompt - 1


@pytest.mark.parametrize("logprobs", [{}, {"logprobs": True, "top_logprobs": 2}])
def test_a_stream_adds_up_to_the_plain_answer(client, logprobs):
    request = {
        "model": MODEL,
        "messages": CHAT,
        "n": 3,
        "seed": 1,
        "temperature": 2,
        "max_tokens": 60,
        **logprobs,
    }
    plain = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(stream=True, **request))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in plain.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        if logprobs:
            streamed = [entry for part in own if part.logprobs for entry in part.logprobs.content]
            assert streamed == choice.logprobs.content


def test_usage_is_a_last_chunk_without_choices_and_only_on_request(served):
    request = {"messages": CHAT, "stream": True, "max_tokens": 5, "ignore_eos": True}
    *chunks, done = events(served.post(PATH, **request))
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    *chunks, last, done = events(served.post(PATH, stream_options={"include_usage": True}, **request))
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"], done) == ([], 5, "[DONE]")


def test_logprobs(client, llm):
    expected = llm.chat(CHAT, seed=2, temperature=2, max_tokens=30, logprobs=3)
    answer = client.chat.completions.create(
        model=MODEL, messages=CHAT, seed=2, temperature=2, max_tokens=30, logprobs=True, top_logprobs=3
    )
    entries = answer.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == [each.logprob for each in expected.logprobs]
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    assert tops == [list(each.top.values()) for each in expected.logprobs]
    data = b"".join(bytes(entry.bytes) for entry in entries if not entry.token.startswith("<|"))
    assert data.decode(errors="replace") == expected.text


def test_no_part_of_a_stop_string_is_streamed(client):
    request = {"model": MODEL, "messages": CHAT, "stop": ["o wo"], "extra_body": {"choice": ["Hello world"]}}
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **request)]
    assert ("".join(part.delta.content or "" for part in parts), parts[-1].finish_reason) == ("Hell", "stop")


def test_other_spellings_of_a_request_mean_the_same(served, llm):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": parts, "name": None},
    ]
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "audio": None, "stop": [], "top_k": -1}
    response = served.post(PATH, messages=messages, max_tokens=8.0, top_p=0, **harmless)
    assert (
        response.json()["choices"][0]["message"]["content"]
        == llm.chat(CHAT, max_tokens=8, temperature=0).text
    )


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Light(pydantic.BaseModel):
    colour: Colour
    blinks: bool


def test_parse(client):
    answer = client.chat.completions.parse(model=MODEL, messages=CHAT, response_format=Light, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Light)
    with client.chat.completions.stream(model=MODEL, messages=CHAT, response_format=Light, seed=1) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == answer.choices[0].message.parsed


def test_json_object(client):
    request = {"model": MODEL, "messages": CHAT, "max_tokens": 4, "logit_bias": {str(3 + ord("}")): 100}}
    answer = client.chat.completions.create(response_format={"type": "json_object"}, **request)
    assert answer.choices[0].message.content == "{}"


def test_models(client, llm):
    (model,) = client.models.list()
    assert (model.id, model.object, model.max_model_len) == (MODEL, "model", llm.max_context)
    assert client.models.retrieve(MODEL) == model
