"""A bad request gets a 4xx in OpenAI's shape that names its cause, and harms no other."""

import math

import openai
import pytest

from support.models import random_tokens
from support.server import MODEL, OLD_ROUTE, events, refusal, serving

pytestmark = OLD_ROUTE

CHAT = [{"role": "user", "content": "Hello"}]
JSON = {"content-type": "application/json"}
NOTHING_ALLOWED = {"choice": ["a"], "logit_bias": {str(3 + ord("a")): -math.inf}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [CHAT]}, "messages[0]"),
        ({"messages": CHAT * 600}, "600 messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "U+D800"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "has no image"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 10**400}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"logit_bias": {"320": 1}}, "logit_bias"),
        ({"logit_bias": {"5": math.nan}}, "logit_bias"),
        ({"n": 0}, "n is not valid"),
        ({"n": 129}, "128"),
        ({"stop": ["a"] * 65}, "64"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "20"),
        ({"chat_template_kwargs": ["tone"]}, "chat_template_kwargs must be"),
        ({"think": True, "thinking": {"type": "disabled"}}, "differ"),
        ({"best_of": 2}, "best_of"),
        ({"functions": [{"name": "f"}], "tools": [{"name": "g"}]}, "not both"),
        ({"function_call": {"name": "f"}}, "'f', which is not in"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "has audio"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        (schema({"type": "string", "not": {"const": "a"}}), "cannot be enforced"),
        (schema({"description": "x" * 100_001}), "100,000"),
        (schema({"type": "object"}) | {"regex": "a"}, "exactly one"),
    ],
)
def test_a_bad_chat(served, fields, cause, stream):
    response = served.post("/v1/chat/completions", **{"messages": CHAT, "stream": stream} | fields)
    assert cause in refusal(response)["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/v1/completions", {"prompt": []}, "empty"),
        ("/v1/completions", {"prompt": [[5], [320]]}, "Item 1"),
        ("/v1/completions", {"prompt": [5, -1]}, "Token id 1"),
        ("/v1/completions", {"prompt": 5}, "text or a list"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "130 samples"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", **NOTHING_ALLOWED}, "rule out every token"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "\ud800"}, "nicode"),
        ("/tokenize", {"prompt": "a", "reasoning_effort": "low"}, "needs messages"),
        ("/detokenize", {"tokens": [5, 320]}, "tokens[1]"),
    ],
)
def test_other_bad_requests(served, path, fields, cause):
    assert cause in refusal(served.post(path, **fields))["message"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'{"prompt": ', JSON, 400, "not JSON"),
        (b"", JSON, 400, "JSON object"),
        (b"[]", JSON, 400, "JSON object"),
        (b"\xff\xff\xff", JSON, 400, "JSON object"),
        (b'{"prompt": "a"}', {"content-type": "text/plain"}, 400, "Content-Type"),
        (b"[" * 5000, JSON, 400, "nested"),
        (b" " * (32 * 2**20 + 1), JSON, 413, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body(served, body, headers, status, cause):
    assert (
        cause
        in refusal(served.http.post("/v1/completions", content=body, headers=headers), status)["message"]
    )


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*512") as caught:
        client.completions.create(model=MODEL, prompt=[5] * 600)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        client.chat.completions.create(model="another", messages=CHAT)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_an_answer_with_too_many_logprobs(served, monkeypatch):
    monkeypatch.setattr("corewise._server.service.MAX_LOGPROBS", 59)
    request = {"prompt": [5] * 7, "max_tokens": 3, "n": 2, "logprobs": 2}
    assert served.post("/v1/completions", **request).status_code == 200
    assert "60 log-probabilities" in refusal(served.post("/v1/completions", echo=True, **request))["message"]


def test_a_fault_after_the_status_ends_the_stream_with_an_error(served):
    *_, last, done = events(
        served.post("/v1/chat/completions", messages=CHAT, stream=True, **NOTHING_ALLOWED)
    )
    assert ("rule out every token" in last["error"]["message"], done) == (True, "[DONE]")
    *_, last = events(served.post("/v1/responses", input=CHAT, stream=True, **NOTHING_ALLOWED))
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")


def test_wrong_paths_and_methods(served):
    assert "/v1" in refusal(served.post("/chat/completions"), 404)["message"]
    refusal(served.http.get("/v1/completions"), 405)


def test_foreign_hosts_and_origins(served):
    refusal(served.http.get("/v1/models", headers={"host": "other.example"}), 403)
    refusal(served.http.get("/v1/models", headers={"origin": "https://other.example"}), 403)


def test_keys_guard_all_but_health_and_the_page_and_share_no_prefixes(llm):
    def cached(key):
        client = served.openai.with_options(api_key=key)
        answer = client.completions.create(model=MODEL, prompt=random_tokens(80, seed=77), max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    with serving(llm, keys=["first", "second"]) as served:
        assert [cached(key) for key in ("first", "second", "first", "second")] == [0, 0, 79, 79]
        paths = served.http.get("/openapi.json").json()["paths"]
        del served.http.headers["authorization"]
        for path in paths.keys() - {"/health"} | {"/openapi.json"}:
            assert served.http.get(path).status_code == served.post(path).status_code == 401
        refusal(served.post("/v1/completions"), 401)
        assert served.http.get("/health").json() == {"status": "ok"}
        assert served.http.get("/").headers["content-type"].startswith("text/html")
