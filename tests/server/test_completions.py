"""Completions, their log-probabilities, and the routes for tokens."""

import pytest
from openai.types import Completion

from corewise import LLM
from support.models import log_softmax, random_tokens, write_model
from support.server import MODEL, OLD_ROUTE, serving
from support.tokenizer import write_sentencepiece_tokenizer

pytestmark = OLD_ROUTE

SAMPLING = {"seed": 5, "temperature": 2, "max_tokens": 12}


@pytest.mark.parametrize("prompt", ["Hello", [5, 6], ["Hello", "the world"], [[5, 6], [7]]])
def test_every_shape_of_prompt_gives_what_the_python_api_does(client, llm, prompt):
    batch = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    expected = llm.generate(batch, n=2, **SAMPLING)
    answer = client.completions.create(model=MODEL, prompt=prompt, n=2, **SAMPLING)
    Completion.model_validate(answer.to_dict())
    texts = [output.text for samples in expected for output in samples]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    assert answer.usage.prompt_tokens == sum(samples[0].stats.prompt_tokens for samples in expected)

    streamed = [""] * len(texts)
    for chunk in client.completions.create(model=MODEL, prompt=prompt, n=2, stream=True, **SAMPLING):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_the_default_length_is_openais(client):
    answer = client.completions.create(model=MODEL, prompt="Hello", extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_logits_do_also_when_it_is_cached(client, llm, max_tokens):
    prompt = random_tokens(150, seed=40 + max_tokens)
    request = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    cold = client.completions.create(echo=True, logprobs=1, **request).choices[0].logprobs
    assert client.completions.create(**request).usage.prompt_tokens_details.cached_tokens == 149
    assert client.completions.create(echo=True, logprobs=1, **request).choices[0].logprobs == cold

    rows = log_softmax(llm.logits(prompt))
    expected = [*(row[token] for row, token in zip(rows, prompt[1:], strict=False)), rows[-1].max()]
    assert len(cold.tokens) == len(cold.text_offset) == 150 + max_tokens
    assert cold.token_logprobs[0] is cold.top_logprobs[0] is None
    assert cold.token_logprobs[1:] == pytest.approx(expected[: 149 + max_tokens], abs=1e-6)
    best = [max(top.values()) for top in cold.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(axis=1)[: 149 + max_tokens], abs=1e-6)
    assert all(token in top for token, top in zip(cold.tokens[1:], cold.top_logprobs[1:], strict=True))


def test_a_streamed_echo_adds_up_to_the_plain_one(client):
    request = {"model": MODEL, "prompt": "Hello 日本", "echo": True, "logprobs": 2, **SAMPLING}
    plain = client.completions.create(**request).choices[0]
    parts = [chunk.choices[0] for chunk in client.completions.create(stream=True, **request)]
    assert "".join(part.text for part in parts) == plain.text
    for field, values in plain.logprobs.to_dict().items():
        assert [value for part in parts for value in getattr(part.logprobs, field)] == values


def echoed(client, prompt, ending):
    request = {
        "model": MODEL,
        "prompt": prompt,
        "echo": True,
        "logprobs": 0,
        "extra_body": {"choice": [ending]},
    }
    choice = client.completions.create(**request).choices[0]
    assert choice.text == prompt + ending
    return list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))


def test_offsets_count_characters_and_halves_of_one_have_names(client):
    assert echoed(client, "<|im_start|>€ the", " world") == [
        ("<|im_start|>", 0), ("bytes:\\xe2\\x82", 12), ("bytes:\\xac", 12), (" the", 13), (" world", 17),
    ]  # fmt: skip


def test_offsets_skip_what_the_tokenizer_added(tmp_path):
    write_sentencepiece_tokenizer(write_model(tmp_path))
    with LLM(tmp_path) as llm, serving(llm) as served:
        assert echoed(served.openai, "Hello world", "é") == [
            ("<s>", 0),
            (" Hello", 0),
            (" world", 5),
            ("é", 11),
        ]


def test_a_generated_special_token_has_its_text_and_its_offset(client):
    request = {"model": MODEL, "prompt": "Hello", "max_tokens": 2, "logit_bias": {"0": 100}}
    choice = client.completions.create(echo=True, logprobs=0, **request).choices[0]
    assert choice.text == "Hello" + "<|endoftext|>" * 2 == "".join(choice.logprobs.tokens)
    assert choice.logprobs.text_offset == [0, 5, 18]


def test_tokens_and_back(served, llm):
    text = "<|im_start|>Hello wörld 😀" * 200
    answer = served.post("/tokenize", prompt=text).json()
    assert answer["count"] == len(answer["tokens"]) > answer["max_model_len"] == llm.max_context
    assert served.post("/detokenize", tokens=answer["tokens"]).json() == {"prompt": text}
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        served.post("/tokenize", messages=chat).json()["count"]
        == llm.chat(chat, max_tokens=0).stats.prompt_tokens
    )
