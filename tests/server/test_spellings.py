"""Other servers' names for what the engine has are honoured, and their other samplers are off or refused."""

import math

import pytest

from corewise._engine.api.llm import model_of
from corewise._server.openai.chat import ChatRequest
from corewise._server.openai.completions import CompletionRequest
from support.server import events, refusal

CHAT = [{"role": "user", "content": "Hello"}]
SCHEMA = {"enum": [1, 2]}
LLAMA_CPP_ORDER = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
CUTS = {"top_k": 40, "top_p": 0.9, "min_p": 0.05}


def keywords_of(request):
    return {name: value for name, value in request.keywords().items() if value is not None}


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({"repeat_penalty": 1.1, "rep_pen": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_last_n": 64}, {"penalty_window": 64}),
        ({"repeat_last_n": 0}, {"penalty_window": 0}),
        ({"repeat_last_n": -1}, {}),
        ({"repeat_last_n": 0, "rep_pen_range": 0, "repetition_penalty_range": 0}, {}),
        ({"repeat_last_n": 9, "rep_pen_range": 9}, {"penalty_window": 9}),
        ({"max_tokens": -1}, {}),
        ({"num_predict": -2}, {}),
        ({"max_tokens": -1, "n_predict": 0}, {"max_tokens": 0}),
        ({"max_new_tokens": 7, "max_tokens": 7.0}, {"max_tokens": 7}),
        ({"min_length": 3, "min_tokens": 0}, {"min_tokens": 3}),
        ({"seed": -1}, {}),
        ({"sampler_seed": 0}, {"seed": 0}),
        ({"stop": [], "stopping_strings": ["a", ""]}, {"stop": ["a"]}),
        ({"ban_eos_token": True, "ignore_eos": False}, {"ignore_eos": True}),
        ({"do_sample": False, "temperature": 1}, {"temperature": 0}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -math.inf}}),
        ({"custom_token_bans": "5, 6"}, {"logit_bias": {"5": -math.inf, "6": -math.inf}}),
        ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"json_schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"json_schema": {}, "grammar": ""}, {}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choice": ["a"]}),
        ({"guided_choice": ["a"]}, {"choice": ["a"]}),
        ({"guided_regex": "a"}, {"regex": "a"}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"thinking": {"type": "adaptive"}}, {}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1}},
            {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_budget": 1},
        ),
        ({"add_generation_prompt": False}, {"continue_final_message": True}),
        ({"continue_": True}, {"continue_final_message": True}),
        ({"samplers": LLAMA_CPP_ORDER, **CUTS}, {"temperature_last": True, **CUTS}),
        ({"samplers": LLAMA_CPP_ORDER}, {"temperature_last": True}),
        ({"samplers": ["temperature", "top_p"], **CUTS}, CUTS | {"top_k": 0, "min_p": 0}),
        ({"sampler_order": [6, 0, 1, 3, 4, 2, 5], **CUTS}, {"temperature_last": True, **CUTS}),
        ({"sampler_priority": ["temperature", "top_k", "top_p", "min_p"], **CUTS}, CUTS),
        ({"sampler_priority": ["min_p", "top_p"], "top_p": 1, "min_p": 0.1}, {"top_p": 1, "min_p": 0.1}),
    ],
    ids=lambda value: ",".join(value),
)
def test_a_spelling(fields, keywords):
    assert keywords_of(ChatRequest.model_validate({"messages": CHAT, **fields})) == keywords


def test_a_completion_has_sixteen_tokens_unless_a_limit_is_named():
    requests = [
        CompletionRequest(prompt="Hi", **fields) for fields in ({}, {"max_tokens": None}, {"n_predict": -1})
    ]
    assert [request.keywords()["max_tokens"] for request in requests] == [16, 16, None]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"typical_p": 0.9},
            "typical_p is not supported: corewise does not have typical sampling. Set it to 1.",
        ),
        ({"dry_multiplier": 0.8}, "DRY"),
        ({"xtc_probability": 0.5}, "XTC"),
        ({"dynamic_temperature": True}, "dynamic temperature"),
        ({"adaptive_target": 0.5}, "adaptive-p"),
        ({"grammar": 'root ::= "a"'}, "GBNF"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar is not supported"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"truncate_prompt_tokens": 5}, "truncation"),
        ({"samplers": ["min_p", "top_p"], **CUTS}, "order of samplers"),
        ({"sampler_priority": ["top_p", "temperature", "min_p"], **CUTS}, "order of samplers"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty and repeat_penalty differ"),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, "differ"),
        ({"logit_bias": [[5]]}, "pairs"),
        ({"logit_bias": [["Hello", 1]]}, "A token id in logit_bias"),
        ({"stop_token_ids": [320]}, "stop_token_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_change_the_answer_is_refused(served, fields, cause):
    assert cause in refusal(served.post("/v1/completions", prompt="Hi", **fields))["message"]


def test_spellings_reach_the_engine(served, llm):
    shared = {"seed": 4, "temperature": 3, "min_p": 0.3, "min_tokens": 20, "stop_token_ids": [70]}
    own = {"repetition_penalty": 1.5, "penalty_window": 4, "temperature_last": True, "logit_bias": {70: 100}}
    theirs = {
        "repeat_penalty": 1.5,
        "repeat_last_n": 4,
        "samplers": LLAMA_CPP_ORDER,
        "logit_bias": [[70, 100]],
    }
    answer = served.post("/v1/completions", prompt="Hi", max_tokens=-1, **shared, **theirs).json()
    assert answer["choices"][0]["text"] == llm.generate("Hi", **shared, **own).text
    assert answer["usage"]["completion_tokens"] == 21


def test_a_prompt_without_the_tokenizers_first_token(served, llm, monkeypatch):
    tokenizer, calls = model_of(llm).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: calls.append(options) or encode(text, **options)
    )
    for fields in ({}, {"add_bos_token": False}, {"add_special_tokens": False, "prompt": ["Hi"]}):
        assert served.post("/v1/completions", **{"prompt": "Hi", "max_tokens": 1} | fields).status_code == 200
    assert [options["add_special_tokens"] for options in calls] == [True, False, False]


def test_llama_cpps_completion(served, llm):
    request = {"prompt": "Hi", "n_predict": 6, "seed": 2, "n_probs": 2, "cache_prompt": True}
    expected = llm.generate("Hi", max_tokens=6, seed=2, logprobs=2)
    plain, (*pieces, last) = (
        served.post("/completion", **request).json(),
        events(served.post("/completion", stream=True, **request)),
    )
    assert plain["content"] == "".join(piece["content"] for piece in pieces) == expected.text
    assert [each["id"] for each in plain["completion_probabilities"]] == plain["tokens"] == expected.token_ids
    assert not any(piece["stop"] for piece in pieces)
    for end in (plain, last):
        assert (end["stop"], end["stop_type"], end["tokens_evaluated"], end["tokens_predicted"]) == (
            True,
            "limit",
            2,
            6,
        )

    stopped = served.post("/completion", prompt="Hi", choice=["one, two"], stop=[","], n_cmpl=2).json()
    assert [(each["content"], each["stop_type"], each["stopping_word"]) for each in stopped] == [
        ("one", "word", ",")
    ] * 2
    assert served.post("/tokenize", content="Hi").json()["tokens"] == llm.tokenize("Hi")
