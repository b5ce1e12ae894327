"""What `usage` tells one caller of another's prompt, and what callers still share."""

import pytest

from corewise import LLM
from support.models import write_model
from support.server import serving

SYSTEM = {"role": "system", "content": "Answer briefly"}
RUN_TOGETHER = "{% for message in messages %}{{ message.content + '\n\n' }}{% endfor %}<|im_start|>"
BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello world"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hello world", "max_tokens": 1},
    "/v1/responses": {"input": "Hello world", "max_output_tokens": 1},
}


def user(text):
    return {"role": "user", "content": text}


def cached_tokens(served, path="/v1/chat/completions", **body):
    usage = served.post(path, **body).json()["usage"]
    return usage.get("prompt_tokens_details", usage.get("input_tokens_details"))["cached_tokens"]


def token_count(served, text):
    return served.post("/tokenize", prompt=text).json()["count"]


@pytest.mark.parametrize("known", ["", "4", "48", "482"])
def test_no_count_confirms_the_next_digit_of_a_secret(llm, known):
    with serving(llm) as served:
        cached_tokens(served, messages=[user("My PIN is 4821")], max_tokens=1)
        guesses = [f"My PIN is {known}{digit}~" for digit in range(10)]
        assert len({cached_tokens(served, messages=[user(guess)], max_tokens=1) for guess in guesses}) == 1
        raw = [{"prompt": f"<|im_start|>user\n{guess}", "max_tokens": 1} for guess in guesses]
        assert len({cached_tokens(served, "/v1/completions", **body) for body in raw}) == 1


@pytest.mark.parametrize("field", ["user", "safety_identifier", "cache_salt"])
@pytest.mark.parametrize("path", BODIES)
def test_a_field_separates_caches(served, path, field):
    hits = [cached_tokens(served, path, **BODIES[path], **{field: path + name}) > 0 for name in "aabb"]
    assert hits == [False, True, False, True]


def test_a_second_turn_and_a_repeat_reuse_all_that_came_before(served):
    first = {"messages": [SYSTEM, user("Hello")], "regex": "0123", "user": "second turn"}
    before = served.post("/v1/chat/completions", **first).json()["usage"]
    assert cached_tokens(served, **first) == before["prompt_tokens"] - 1
    second = [*first["messages"], {"role": "assistant", "content": "0123"}, user("Again")]
    assert cached_tokens(served, **first | {"messages": second}) == before["total_tokens"] - 1


def test_a_system_message_is_shared_even_where_no_control_token_ends_it(tmp_path):
    with LLM(write_model(tmp_path, chat_template=RUN_TOGETHER)) as llm, serving(llm) as served:
        counts = [
            cached_tokens(served, messages=[SYSTEM, user(text)], max_tokens=1) for text in ("1 2", "1 3")
        ]
        assert counts == [0, token_count(served, SYSTEM["content"])]
